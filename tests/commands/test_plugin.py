import json
import os
import re
import subprocess
import sys

import pytest


def pytest_in(folder, *arguments, plugin="moeverify.plugin"):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", plugin, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_pytest_writes_the_folder_for_the_cases_that_it_selected(tmp_path, subject):
    options = ("--moe-suite=smoke", f"--moe-kernel={subject('plain:raises')}", "--moe-out=out")
    run = pytest_in(tmp_path, "--pyargs", "moeverify_suites", "-n", 2, *options, "-k", "exact")
    results = [json.loads(line) for line in (tmp_path / "out" / "results.jsonl").read_text().splitlines()]
    assert run.returncode == 1
    assert f"1 failed, {len(results) - 1} passed" in run.stdout
    assert f"FAILED: {len(results) - 1} passed, 1 error\n" in run.stdout
    assert all("data=exact" in row["case"] for row in results)


def test_a_run_of_nothing_but_skips_does_not_pass(tmp_path, subject):
    options = ("--moe-case=wgrad:T=1", f"--moe-kernel={subject('plain:refuses')}")
    assert pytest_in(tmp_path, "--pyargs", "moeverify_suites", *options, "--junit-xml=own.xml").returncode == 2
    assert 'errors="1"' in (tmp_path / "own.xml").read_text()


def test_a_kernel_that_no_test_would_check_is_refused(tmp_path):
    (tmp_path / "test_other.py").write_text("def test_other():\n    pass\n")
    run = pytest_in(tmp_path, "--moe-kernel", "k.py:wgrad")
    assert (run.returncode, "no test here would check --moe-kernel" in run.stderr) == (4, True)


def test_a_shard_that_pytest_cut_down_does_not_complete_a_whole_one(moeverify, subject):
    common = ("--pyargs", "moeverify_suites", "--moe-suite=smoke", f"--moe-kernel={subject('plain:sound')}")
    pytest_in(moeverify.folder, *common, "--moe-shard=1/2", "--moe-out=cut", "-k", "exact")
    pytest_in(moeverify.folder, *common, "--moe-shard=2/2", "--moe-out=whole")
    assert "shard 1/2 is missing" in moeverify("merge", "cut", "whole", "--out=out").stdout


def test_a_worker_that_dies_costs_one_case_and_is_not_the_kernels_failure(moeverify, subject):
    killer = subject("enduring:kills_its_worker")
    cases = [f"--case=wgrad:T={tokens},seed={seed}" for seed, tokens in enumerate((0, 1, 0, 0, 0, 0))]
    assert moeverify("run", "--kernel", killer, *cases, "-n", 2, "--out", "out").returncode == 2
    assert [row["status"] for row in moeverify.results()] == ["passed", "invalid", *["passed"] * 4]


UNRELATED = """
import json, os, sys, warnings
import pytest

@pytest.mark.parametrize("text", ["wgrad:T=1"])
def test_kernel(text, record_property):
    record_property("size", 3)
    warnings.warn("old")

def test_fails():
    assert [1] == [2]

def test_skips():
    pytest.skip("not today")

def test_what_it_sees(request):
    config = request.config
    seen = {
        "modules": list(sys.modules),
        "options": {name: repr(value) for name, value in vars(config.option).items() if name != "plugins"},
        "surroundings": [dict(os.environ), sys.path, config.getini("markers"), request.fixturenames],
    }
    json.dump(seen, open("../seen.json", "w"))
"""


def test_an_unrelated_run_is_left_alone(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "test_other.py").write_text(UNRELATED)
    runs = []
    for plugin in ("no:moeverify.plugin", "moeverify.plugin"):
        run = pytest_in(project, "-rA", "-pno:xdist", plugin=plugin)
        output = re.sub(r"plugins: .*\n|=* .* in [\d.]+s.*", "", run.stdout + run.stderr)
        # Other plugins may leave files of their own.
        ending = (run.returncode, output, sorted(project.rglob("*")))
        runs.append({"ending": ending, **json.loads((tmp_path / "seen.json").read_text())})
    without, within = runs
    assert within["ending"] == without["ending"]
    assert "FAILED test_other.py::test_fails" in within["ending"][1]
    assert within["surroundings"] == without["surroundings"]
    assert {name: value for name, value in within["options"].items() if name[:4] != "moe_"} == without["options"]
    added = set(within["modules"]) - set(without["modules"])
    light = {"", ".plugin", ".declaration", ".conventions", ".formats", ".errors", ".api"}
    foreign = {name for name in added if name.partition(".")[0] not in sys.stdlib_module_names}
    assert foreign == {f"moeverify{name}" for name in light}


@pytest.mark.parametrize(
    ("place", "options", "is_planned"),
    [
        ("vendor", [], True),
        ("vendor", ["--ignore=vendor"], False),
        ("vendor", ["-o", "norecursedirs=vend*"], False),
        ("env/src/moeverify", [], False),
    ],
)
def test_suites_inside_a_project_are_planned_only_if_pytest_would_reach_them(tmp_path, place, options, is_planned):
    (suites := tmp_path / place / "moeverify_suites").mkdir(parents=True)
    (suites / "__init__.py").touch()
    (tmp_path / "pytest.ini").write_text(f"[pytest]\npythonpath = {place}\n")
    (tmp_path / "env").mkdir(exist_ok=True)
    (tmp_path / "env" / "pyvenv.cfg").touch()
    # Only planning would find fault with the shard.
    run = pytest_in(tmp_path, "--moe-shard=0/0", *options)
    assert ("--shard must be" in run.stderr, run.returncode) == (is_planned, 4 if is_planned else 5)
