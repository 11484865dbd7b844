"""Nights whose steps find what the test tells them to."""

import json
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from moeverify.errors import UsageError
from moeverify.nightly import night as nights
from moeverify.nightly.settings import read_settings
from moeverify.nightly.steps import Steps
from moeverify.nightly.summary import night_lines
from moeverify.ops import parse_case
from moeverify.records.folder import RunFolder, load_run
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.merging import merged
from moeverify.records.night import load_night

SETTINGS = """
[tool.moeverify]
kernels = ["k.py:mine"]
suites = ["smoke", "standard"]
shrink-seconds = 0
"""
LEDGER = """
format = 1
[[failure]]
kernel = "mine"
status = "mismatch"
cause = "truncation"
where = "T > 1"
reason = "The compiler truncates"
"""


class Project:
    def __init__(self, made):
        self.made, self.machine = made, made.machine()
        # By number of tokens: a status and its causes. By command: what it raises. The times, in turn.
        self.faults, self.troubles, self.times = {}, {}, []
        self.suite, self.commands = [1, 2, 3], []

    def night(self, seed=100, accept=False):
        self.commands.clear()
        night, report = nights.run_night(read_settings(), ["moeverify"], seed, accept)
        assert load_night(report.parent) == night
        self.folder, self.text = report.parent, "\n".join(night_lines(night)).strip()
        return night

    def planner(self, conditions):
        def kernels(spec, ops):
            if not spec.startswith("k.py:"):
                raise UsageError(f"there is no kernel {spec}")
            return {"wgrad": KernelInfo(spec)}

        target = SimpleNamespace(formats="sm_90", is_simulated=False)
        return SimpleNamespace(machine=self.machine, target=target, kernels=kernels, close=lambda: None)

    def call(self, command, log):
        name, pairs = command[1], [word.removeprefix("--").split("=", 1) for word in command[2:]]
        options = {pair[0]: pair[-1] for pair in pairs}
        cases = [parse_case(pair[1]).T for pair in pairs if pair[0] == "case"]
        self.commands.append(name)
        log.parent.mkdir(exist_ok=True)
        log.write_text(self.troubles.get(name, ""))
        if name in self.troubles:
            return 2
        kernel = options["kernel"].partition(":")[2]
        run = self._run(name, cases, options)
        run.results = [replace(result, kernel=kernel) for result in run.results]
        run = replace(
            run, command=" ".join(command), machine=self.machine, kernels={"wgrad": KernelInfo(f"k.py:{kernel}")}
        )
        with closing(RunFolder(Path(options["out"]))) as folder:
            folder.save(run)
        return run.exit_status

    def _run(self, name, cases, options):
        def checked(tokens):
            return self.made.result(tokens, *self.faults.get(tokens, ()))

        if name == "fuzz":
            assert "keep-repeats" in options
            return self.made.run(drawn=[checked(int(options["seed"]))])
        if name == "compile":
            return self.made.run(self.made.result(1, evidence="compiled"))
        if name == "bench":
            return self.made.run(self.made.timed(4096, **(self.times.pop(0) if self.times else {"microseconds": 200})))
        return self.made.run(*map(checked, cases or self.suite))


@pytest.fixture
def project(made, tmp_path, monkeypatch):
    project = Project(made)
    (tmp_path / "pyproject.toml").write_text(SETTINGS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(nights, "Planner", project.planner)
    monkeypatch.setattr(Steps, "_call", lambda steps, command, log: project.call(command, log))
    return project


def taking(*times):
    return [{"microseconds": time} for time in times]


def test_a_quiet_night_runs_every_step_and_becomes_the_baseline(project):
    first = project.night(seed=100)
    assert project.commands == ["run", "run", "fuzz", "compile", "bench"]
    assert (first.headline, first.baseline, first.seed) == ("PASSED: 5 passed", None, 100)
    second = project.night(seed=101)
    assert (second.exit_status, second.baseline) == (0, first.history[-1].name)
    assert second.comparison.headline == "NO REGRESSION: 5 compared, 1 same"
    assert [point.name for point in second.history] == [second.baseline, project.folder.name]
    assert second.history[-1].microseconds == {"mine": pytest.approx(200, rel=0.01)}


def test_what_the_fuzzer_found_is_tried_again_until_it_passes(project, made):
    good = project.night(seed=100).history[-1].name
    project.faults[77] = ("crashed",)
    found = project.night(seed=77).history[-1].name
    project.troubles["run"] = "the disk is full"
    assert project.night(seed=101).exit_status == 2
    project.troubles.clear()
    again = project.night(seed=102)
    assert [(fault.cases, fault.since) for fault in again.faults] == [([made.case(77)], found)]
    assert (again.exit_status, again.baseline) == (1, good)
    project.faults.clear()
    assert [project.night(seed).exit_status for seed in (103, 104)] == [0, 0]
    assert project.commands.count("run") == 2


@pytest.mark.parametrize("interlude", ["a refusal", "a copy of a good night"])
def test_only_a_pass_settles_what_the_fuzzer_found(project, interlude):
    project.night(seed=100)
    if interlude == "a copy of a good night":
        shutil.copytree(project.folder, project.folder.with_name("release"))
    project.faults = {101: ("mismatch",)}
    project.night(seed=101)
    if interlude == "a refusal":
        project.faults = {101: ("unsupported",)}
        project.night(seed=102)
        project.faults = {101: ("mismatch",)}
    assert project.night(seed=103).regressions == ["1 failed"]


def test_a_ledger_cannot_excuse_a_kernel_that_only_raises(project):
    entry = 'format = 1\n[[failure]]\nkernel = "mine"\nstatus = "error"\nwhere = "T > 0"\nreason = "An assertion"'
    Path("moeverify-known-failures.toml").write_text(entry)
    Path("pyproject.toml").write_text(f"{SETTINGS}bench = false")
    project.faults = dict.fromkeys([*project.suite, 100], ("error",))
    assert project.night(seed=100).gaps == ["no output of mine was judged"]


def test_a_failed_step_is_a_gap_of_the_nights_run_too(project):
    project.night()
    project.troubles = {"fuzz": "It broke"}
    assert project.night().gaps.count("1 step failed") == 1
    assert merged([load_run(project.folder)], "").gaps == ["1 step failed"]


def test_a_fresh_fault_is_shown_before_a_larger_old_one(project):
    project.faults = {1: ("crashed",), 2: ("crashed",)}
    project.night()
    project.faults[3] = ("mismatch", "routes lost")
    project.night()
    assert project.text.startswith("New: 1 case of mine: routes lost")
    assert "Failing since" in project.text


def test_the_ledger_excuses_its_symptom_and_no_other(project, made):
    Path("moeverify-known-failures.toml").write_text(LEDGER)
    project.faults[2] = ("mismatch", "truncation")
    assert project.night().headline == "PASSED: 4 passed, 1 known to fail"
    assert "The compiler truncates" in project.text
    project.faults |= {1: ("mismatch", "truncation"), 2: ("mismatch", "routes lost"), 3: ("mismatch", "truncation")}
    night = project.night()
    assert sorted(case for fault in night.faults for case in fault.cases) == [made.case(1), made.case(2)]
    assert sorted(result.case for result in night.comparison.new_failures) == [made.case(1), made.case(2)]
    project.faults.clear()
    night = project.night()
    assert (night.exit_status, night.known[0].is_unexpected_pass) == (0, True)
    assert "Unexpected passes (1)" in project.text


def test_a_fluke_is_neither_a_regression_nor_the_baseline(project):
    project.night()
    project.times = taking(260, 200)
    night = project.night()
    assert (night.exit_status, [timing.change for timing in night.suspected]) == (0, ["slower"])
    assert "1 suspected slowdown measured again, and 0 confirmed." in project.text
    (timing,) = (result.timing for result in load_run(project.folder).results if result.timing)
    assert timing.microseconds == pytest.approx(200, rel=0.01)


def test_a_slowdown_fails_every_night_until_it_is_accepted(project):
    good = project.night().history[-1].name
    project.times = taking(*[212] * 6)
    for _ in range(2):
        night = project.night()
        assert (night.regressions, night.baseline, project.commands.count("bench")) == (["1 slower"], good, 2)
    assert project.night(accept=True).exit_status == 0
    project.times = taking(212)
    assert project.night().comparison.headline.endswith("1 same")


@pytest.mark.parametrize(
    ("how", "gap"), [({"pytorch": 360}, "1 slowdown undecided"), ({"method": "eager"}, "1 time not compared")]
)
def test_a_slowdown_that_cannot_be_judged_does_not_become_the_baseline(project, how, gap):
    project.night()
    project.times = [{"microseconds": 240, **how}] * 2
    night = project.night()
    assert (night.gaps, night.is_good) == ([gap], False)
    assert "--accept" in project.text


def test_accepting_forgives_fewer_cases_but_not_a_failure(project):
    project.night()
    project.suite, project.faults = [1, 2], {2: ("unsupported",)}
    assert project.night().headline == "FAILED: 1 now unsupported, 3 passed, 1 no longer run"
    project.faults[1] = ("error",)
    accepted = project.night(accept=True)
    later = project.night()
    assert later.baseline == accepted.history[-1].name
    assert accepted.headline == later.headline == "FAILED: 1 failed, 2 passed"


def test_unlike_hardware_has_its_own_baseline_and_trend(project, made):
    first = project.night().history[-1].name
    project.machine, project.times = made.machine(compute_units=66), taking(400)
    other = project.night()
    assert (other.exit_status, other.baseline, len(other.history)) == (0, None, 1)
    project.machine = made.machine()
    assert project.night().baseline == first


def test_a_failed_step_or_kernel_costs_the_others_nothing(project):
    Path("pyproject.toml").write_text(SETTINGS.replace('"k.py:mine"', '"gone.py:old", "k.py:mine", "k.py:yours"'))
    project.troubles["compile"] = "Traceback\nthe compiler is missing"
    night = project.night(accept=True)
    assert (night.headline, night.is_good) == ("INCOMPLETE: 10 passed, 3 steps failed", False)
    assert "gone.py:old, load: failed. there is no kernel" in project.text
    assert "yours, compile: failed. It ended with status 2: the compiler is missing" in project.text


def test_a_night_on_which_nothing_ran_still_has_a_report(project):
    Path("pyproject.toml").write_text(SETTINGS.replace("k.py", "gone.py"))
    assert project.night().headline == "INCOMPLETE: 1 step failed, nothing was judged"
    assert "there is no kernel" in (project.folder / "report.md").read_text()


@pytest.mark.parametrize(
    ("name", "text"), [("night.json", "{"), ("night.json", json.dumps({"format_version": 9})), ("run.json", "[]")]
)
def test_a_damaged_night_is_passed_over_and_named(project, name, text):
    first = project.night().history[-1].name
    project.night()
    damaged = project.folder / name
    damaged.write_text(text)
    assert project.night().baseline == first
    assert str(damaged) in project.text
    assert damaged.read_text() == text


def test_an_interruption_ends_the_step_and_skips_the_rest(tmp_path):
    script = "import os, signal, time; time.sleep(0.5); os.kill(os.getppid(), signal.SIGINT); time.sleep(600)"
    steps = Steps(tmp_path, [sys.executable, "-c", script])
    assert [steps.take(name, ["run"]) for name in ("first", "second")] == [None, None]
    assert [(step.outcome, step.message) for step in steps.taken] == [("failed", "The night was interrupted.")] * 2
    assert [log.name for log in (tmp_path / "steps").iterdir()] == ["01-first.log"]
