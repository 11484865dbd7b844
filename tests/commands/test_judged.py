"""A run is green only if each kernel was judged, on all that was asked for, and on one version of its source."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from moeverify.compare.changes import compared
from moeverify.errors import UsageError
from moeverify.outcome import REFUSING_CONFIG, Status
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Machine
from moeverify.records.merging import merged
from moeverify.records.part import Label, Shard
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.records.sources import Source, hash_of_file, hashes_here
from moeverify.runner.fuzzing import DistinctFailures
from moeverify.runner.recording import Recorder, resumed

LABEL, WHEN = Label("gfx950", "gfx950", "interpreted"), "2026-01-01T00:00:00+00:00"
OUTCOMES = {
    "passed": {"status": Status.PASSED},
    "zero": {"status": Status.PASSED, "answer_is_zero": True},
    "refused": {"status": Status.UNSUPPORTED, "message": "no ragged sizes"},
    "gpu": {"status": Status.UNSUPPORTED, "message": "sequence=stream needs a GPU"},
    "error": {"status": Status.ERROR},
}


def run_of(outcomes, spec="k.py:mine", first=0, sources=(), label=LABEL, **fields):
    kernel = KernelInfo(spec, sources=list(sources))
    results = [
        Result(f"wgrad:T={tokens}", "wgrad", kernel.name, *label, **OUTCOMES[outcome])
        for tokens, outcome in enumerate(outcomes.split(), start=first)
    ]
    planned, machine = [result.case for result in results], Machine("host", 1, 1, [], {})
    return replace(
        Run("run", WHEN, None, machine, {"wgrad": kernel}, planned, [], WHEN, results, labels=[label]), **fields
    )


@pytest.mark.parametrize(
    ("outcomes", "asked", "ending"),
    [
        ("zero passed", {}, "PASSED: 2 passed"),
        ("zero", {}, "INCOMPLETE: 1 passed, nothing was judged but cases whose answer is zero"),
        ("zero gpu", {}, "nothing was judged but cases whose answer is zero"),
        ("passed refused refused gpu", {}, "most cases of mine were refused (3 of 4; main reason: no ragged sizes)"),
        ("passed refused", {}, "PASSED: 1 passed, 1 unsupported"),
        ("passed refused", {"named": ["wgrad:T=1"]}, "mine gave no verdict on the named case wgrad:T=1"),
        ("passed gpu", {"named": ["wgrad:T=1"]}, "PASSED: 1 passed, 1 unsupported"),
        ("passed zero", {"named": ["wgrad:T=1"]}, "PASSED: 2 passed"),
        ("passed refused", {"tables": {"t.csv": ["wgrad:T=1"]}}, "mine was judged on no row of t.csv"),
        ("passed refused", {"tables": {"t.csv": ["wgrad:T=0", "wgrad:T=1"]}}, "PASSED: 1 passed, 1 unsupported"),
    ],
)
def test_the_headline_says_what_went_unjudged(outcomes, asked, ending):
    run = run_of(outcomes, **asked)
    assert run.headline.endswith(ending)
    assert run.exit_status == (0 if "PASSED" in ending or "most cases" in ending else 2)
    assert merged([run], "").exit_status == run.exit_status


def test_one_kernel_does_not_vouch_for_another():
    run = merged([run_of("passed"), run_of("zero refused", "k.py:stub")], "")
    assert run.gaps == ["nothing was judged of stub on gfx950 (interpreted) but cases whose answer is zero"]


def test_shards_judge_a_kernel_together():
    def shards(*outcomes):
        return [run_of(one, first=index, shard=Shard(index, 2, "")) for index, one in enumerate(outcomes, start=1)]

    assert merged(shards("zero", "passed"), "").exit_status == 0
    assert merged(shards("zero", "zero"), "").exit_status == 2
    assert merged(shards("zero", "refused"), "").exit_status == 2


def test_a_kernel_that_did_not_load_is_not_judged_though_a_ledger_excuse_it():
    run = run_of("error", kernels={"wgrad": KernelInfo("k.py:mine", load_failure=["error", "no module"])})
    assert run.gaps == ["nothing was judged"]


def test_an_idle_gpu_is_in_the_headline():
    run = run_of("passed", machine=Machine("mi355", 1, 1, [], {}, unused_gpu="this torch is for the CPU"))
    assert run.headline == "PASSED: 1 passed, interpreted although mi355 has a GPU"


def test_the_fuzzer_keeps_a_failure_of_a_case_that_passed_before(tmp_path):
    recorder = Recorder(run_of("", planned=[]), tmp_path)
    kept = DistinctFailures(recorder)
    for outcome in ("passed", "error"):
        kept.add(run_of(outcome).results[0])
    recorder.finish()
    assert recorder.run.exit_status == 1


@pytest.mark.parametrize("name", ["impl.py", "tiles.json"])
def test_merged_shards_must_be_of_one_source(name):
    runs = [run_of("passed", first=index, shard=Shard(index, 2, "")) for index in (1, 2)]
    for run, digest in zip(runs, "ab", strict=True):
        run.results[0] = replace(run.results[0], sources=[Source(name, f"/{digest}/{name}", digest)])
    run = merged(runs, "")
    assert any(f"different sources of {name}" in remark for remark in run.remarks)
    assert run.gaps == (["mine was checked with different sources of impl.py"] if name == "impl.py" else [])


def test_merged_namesakes_that_differ_only_in_what_they_import_are_told_apart():
    runs = [run_of("passed", f"{home}/api.py:mine", sources=[Source("impl.py", "", home)]) for home in ("v1", "v2")]
    run = merged(runs, "")
    assert ([result.kernel for result in run.results], run.gaps) == (["v1/api.py:mine", "v2/api.py:mine"], [])


def test_namesakes_whose_entry_files_are_equal_are_told_apart():
    runs = [
        run_of(
            outcome, f"{home}:mine", sources=[Source(f"{home}/__init__.py", "", "a"), Source(f"{home}/k.py", "", home)]
        )
        for home, outcome in (("ref", "passed"), ("fast", "refused"))
    ]
    assert merged(runs, "").gaps == ["nothing was judged of fast:mine on gfx950 (interpreted)"]


def test_a_module_that_only_one_import_loaded_is_another_source(tmp_path):
    (path := tmp_path / "k.py").write_text("")
    entry = Source("k.py", str(path), hash_of_file(str(path)))
    earlier, fresh = run_of("passed", sources=[entry]), run_of("passed", sources=[entry, Source("fast.py", "", "b")])
    assert merged([earlier, fresh], "").gaps == ["mine was checked with different sources of fast.py"]
    with pytest.raises(UsageError, match=r"fast\.py changed"):
        resumed(earlier, fresh, hashes_here)


def test_a_config_that_refuses_every_case_is_in_the_headline():
    run = run_of("passed passed")
    run.results[0].notes.extend(f"{REFUSING_CONFIG}{config!r}" for config in ("small", "typo"))
    run.results[1].notes.append(f"{REFUSING_CONFIG}'typo'")
    assert run.headline == "PASSED: 2 passed, mine was never judged under config 'typo'"


def test_a_fuzzer_that_was_killed_stays_incomplete_when_merged():
    assert merged([run_of("passed", planned=[], finished=None), run_of("passed")], "").gaps == ["it did not finish"]


def test_a_fuzzer_that_was_stopped_early_is_incomplete(moeverify, subject):
    command = [*moeverify.program, "fuzz", "--minutes=3", "--kernel", subject("plain:sound"), "-n1", "--out=out"]
    results = moeverify.folder / "out" / "results.jsonl"
    with subprocess.Popen(command, cwd=moeverify.folder, stdout=subprocess.PIPE, text=True) as fuzzer:
        while fuzzer.poll() is None and not (results.exists() and results.read_text().count("\n") > 3):
            time.sleep(0.1)
        fuzzer.terminate()
        assert ("it was stopped early" in fuzzer.communicate(timeout=120)[0], fuzzer.returncode) == (True, 2)


def test_a_signal_whose_exception_is_dropped_still_stops_a_run(moeverify):
    script = """
import contextlib, signal
from moeverify.runner.planning import Conditions, Selection, make_plan
from moeverify.runner.scheduling import carry_out
from moeverify.runner.workers import test_kernel

def listen(item, results):
    print(item, file=open("heard", "a"))
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)  # As `timeout` sends two. This one must not raise.
    print("on", file=open("went", "a"))

plan = make_plan([], Selection(case_ids=["wgrad:T=0", "wgrad:T=1"]), Conditions())
assert not carry_out(plan, test_kernel, 1, listen)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], cwd=moeverify.folder, env=environment, check=True)
    assert len((moeverify.folder / "heard").read_text().split()) == 1
    assert (moeverify.folder / "went").exists()


def test_runs_of_different_ops_are_not_found_alike():
    other = run_of("passed")
    other.results[0] = replace(other.results[0], op="dgrad", case="dgrad:")
    assert "the runs share no case" in compared(run_of("passed", planned=[]), other).gaps


def test_a_run_that_recorded_no_sources_is_resumed_only_if_none_is_newer(tmp_path):
    (path := tmp_path / "impl.py").write_text("")
    fresh = run_of("passed", sources=[Source("impl.py", str(path), hash_of_file(str(path)))])
    assert resumed(run_of("passed", started="2999-01-01T00:00:00+00:00"), fresh, hashes_here).results
    with pytest.raises(UsageError, match=r"impl\.py changed"):
        resumed(run_of("passed"), fresh, hashes_here)


def test_every_kernel_that_is_given_is_checked_and_resumed_until_an_edit(moeverify, subject):
    sound = Path(subject("plain:").removesuffix(":")).read_text()
    for home, kernel in (("old", "sound"), ("new", "ignores_gates")):
        (moeverify.folder / home).mkdir()
        (moeverify.folder / home / "impl.py").write_text(f"{sound}\nkernel = {kernel}\n")
        (moeverify.folder / home / "api.py").write_text(
            "def wgrad(grad, input, topk_ids, topk_weights, weight_shape):\n"
            "    import impl\n"
            "    return impl.kernel(grad, input, topk_ids, topk_weights, weight_shape)\n"
        )
    kernels = ("--kernel=new/api.py:wgrad", "--kernel=old/api.py:wgrad")
    command = ("run", *kernels, "--case=wgrad:T=1", "--case=wgrad:T=2", "-n1", "--out=out")
    assert "3 not run" in moeverify(*command, "-x").stdout
    assert "FAILED: 2 passed, 2 mismatch\n" in moeverify(*command, "--resume").stdout
    assert {(row["kernel"], row["status"]) for row in moeverify.results()} == {
        ("new/api.py:wgrad", "mismatch"),
        ("old/api.py:wgrad", "passed"),
    }
    assert len(json.loads((moeverify.folder / "out" / "run.json").read_text())["parts"]) == 2
    (moeverify.folder / "old" / "impl.py").write_text("")
    again = moeverify(*command, "--resume")
    assert (again.returncode, "impl.py changed since" in again.stderr) == (2, True)


def test_repeated_suites_add_up(moeverify):
    smoke, models, both = (
        set(moeverify("list", "--op=stage2", *(f"--suite={suite}" for suite in suites)).stdout.split())
        for suites in (["smoke"], ["models"], ["smoke", "models"])
    )
    assert both == smoke | models != smoke


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("fuzz --kernel a.py:k --kernel b.py:k", 2, "fuzz takes one --kernel"),
        ("repro wgrad: --kernel a.py:k --kernel b.py:k", 125, "repro takes one --kernel"),
        ("fuzz --kernel=", 2, "unknown built-in kernel ''"),
        ("repro wgrad: --kernel=", 125, "unknown built-in kernel ''"),
        ("run --arch gfx942 --arch=gfx950", 2, "run takes one --arch"),
        ("run --shard 1/2 --shard 2/2", 2, "run takes one --shard"),
        ("run --timeout 5 --timeout 0", 2, "--timeout is given more than once, and the last counts"),
        ("list --case wgrad: --arch gfx942 --arch gfx942", 0, ""),
    ],
)
def test_an_option_with_one_value_drops_no_other_in_silence(moeverify, command, status, words):
    run = moeverify(*command.split())
    assert (run.returncode, words in run.stderr) == (status, True), run.stderr


def test_a_full_standard_output_is_one_line_and_no_pass(moeverify):
    with Path("/dev/full").open("w") as full:
        run = subprocess.run(
            [*moeverify.program, "list", "--case=wgrad:"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (run.returncode, run.stderr) == (2, "moeverify: cannot write to standard output: No space left on device\n")


def test_workers_that_cannot_start_end_the_run_with_the_reason(moeverify):
    (moeverify.folder / "py.py").write_text("raise RuntimeError('shadowed')")
    done = moeverify("fuzz", "--op=wgrad", "--minutes=0.01", "-n2")
    assert (done.returncode, "the workers cannot start" in done.stderr, "shadowed" in done.stderr) == (2, True, True)
