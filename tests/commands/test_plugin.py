import json
import os
import subprocess
import sys


def pytest_in(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", "moeverify.plugin", *map(str, arguments)]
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
    assert pytest_in(tmp_path, "--pyargs", "moeverify_suites", *options).returncode == 2


def test_a_worker_that_dies_costs_one_case_and_is_not_the_kernels_failure(moeverify, subject):
    (moeverify.folder / "killer.py").write_text(
        "import psutil\n"
        "def kernel(grad, weight_shape):\n"
        "    if len(grad):\n"
        "        psutil.Process().parent().parent().kill()\n"
        "    return grad.new_zeros(weight_shape)\n"
    )
    cases = [f"--case=wgrad:T={tokens},seed={seed}" for seed, tokens in enumerate((0, 1, 0, 0, 0, 0))]
    assert moeverify("run", "--kernel", "killer.py:kernel", *cases, "-n", 2, "--out", "out").returncode == 2
    assert [row["status"] for row in moeverify.results()] == ["passed", "invalid", *["passed"] * 4]


def test_an_unrelated_run_is_left_alone(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test_it():\n    assert not {'torch', 'moeverify.runs'} & set(sys.modules)\n"
    )
    assert pytest_in(tmp_path).returncode == 0
    assert not (tmp_path / "reports").exists()
