"""Whatever happens to a run, what it has found is kept, and it leaves nothing behind."""

import os
import random
import resource
import signal
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import contextmanager, suppress
from xml.etree import ElementTree

import psutil
import pytest
from filelock import FileLock

from moeverify.ops import parse_case
from moeverify.records.folder import load_run
from moeverify.runner import checker as checker_module

# Other seeds give other moments.
SEED = os.environ.get("MOEVERIFY_TEST_SEED", "0")


@pytest.fixture
def on_cpu(monkeypatch):
    """On a GPU, starting so many processes or cases would take minutes."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def options(cases):
    return [f"--case={case}" for case in cases]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def stored_count(moeverify):
    path = moeverify.folder / "out" / "results.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


@contextmanager
def running(moeverify, *arguments):
    """In a session of its own, as under a terminal. Afterwards no process of it is left, and no lock is held."""
    mark, locks = uuid.uuid4().hex, moeverify.folder / "locks"
    environment = {**os.environ, "MARK": mark, "MOEVERIFY_LOCK_DIR": str(locks)}

    def left():
        return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("MARK") == mark]

    with (moeverify.folder / "log").open("w") as log:
        command = [*moeverify.program, *arguments]
        run = subprocess.Popen(
            command, cwd=moeverify.folder, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield run
        run.wait(120)
        until(lambda: not left(), 30)
    finally:
        for process in left():
            with suppress(psutil.Error):
                process.kill()
    for path in [*locks.glob("*.lock"), moeverify.folder / "out" / ".lock"]:
        with FileLock(path, timeout=0):
            pass


def kill_child(run, child, worker):
    child.kill()


def kill_worker(run, child, worker):
    worker.kill()


def kill_controller(run, child, worker):
    run.kill()


def press_ctrl_c(run, child, worker):
    os.killpg(run.pid, signal.SIGINT)


def terminate(run, child, worker):
    run.terminate()


@pytest.mark.parametrize(
    "blows",
    [(kill_child, kill_worker, kill_controller), (press_ctrl_c,), pytest.param((terminate,), marks=pytest.mark.long)],
    ids=lambda blows: blows[-1].__name__,
)
def test_a_run_that_is_ended_at_any_moment_says_so_and_resumes(moeverify, subject, blows):
    cases = [parse_case(f"wgrad:T=2,N=8,K=8,seed={seed}").id for seed in range(40)]
    arguments = ["run", "--kernel", subject("enduring:slow"), *options(cases), "--out=out"]
    luck, out = random.Random(f"{SEED} {blows[-1].__name__}"), moeverify.folder / "out"
    with running(moeverify, *arguments, "-n", "2") as run:
        for blow in blows:
            goal = stored_count(moeverify) + luck.randint(3, 6)
            until(lambda goal=goal: stored_count(moeverify) >= goal)
            time.sleep(luck.uniform(0, 0.1))
            seen = stored_count(moeverify)
            blow(run, *(psutil.Process(int(pid)) for pid in (moeverify.folder / "calling").read_text().split()))
    assert run.returncode == (-signal.SIGKILL if blow is kill_controller else 2)
    assert "Traceback" not in (moeverify.folder / "log").read_text()
    kept = load_run(out).results
    assert seen <= len(kept) < len(cases)
    assert Counter(result.status for result in kept if result.status != "passed") <= Counter(
        invalid=blows.count(kill_worker)
    )
    assert all("INCOMPLETE" in (out / name).read_text() for name in ("report.html", "report.md"))
    assert ElementTree.parse(out / "junit.xml").findall(".//error")

    resumed = moeverify(*arguments, "-n", "1", "--resume")
    assert resumed.returncode == 0, resumed.stdout + resumed.stderr
    results = load_run(out).results
    assert [result.case for result in results] == cases
    assert all(result in results for result in kept if result.status == "passed")
    assert "INCOMPLETE" not in (out / "report.md").read_text()


def test_a_second_run_cannot_share_a_folder_and_a_hung_kernel_dies_with_its_run(moeverify, subject):
    arguments = ["run", "--kernel", subject("enduring:waits_to_be_released"), "--case=wgrad:", "--out=out"]
    with running(moeverify, *arguments) as run:
        until((moeverify.folder / "calling").exists)
        second = moeverify(*arguments, "--resume")
        assert (second.returncode, "another run is writing to out" in second.stderr) == (2, True)
        for process in (*psutil.Process(run.pid).children(), run):
            process.kill()
    assert "had not finished" in (moeverify.folder / "out" / "report.md").read_text()


def test_a_killed_fuzzer_has_not_passed(moeverify, subject):
    with running(moeverify, "fuzz", "--kernel", subject("plain:sound"), "-n", "1", "--seed=1", "--out=out") as run:
        until(lambda: stored_count(moeverify))
        run.kill()
    assert load_run(moeverify.folder / "out").headline.endswith("it did not finish")


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.long)])
def test_each_crash_in_a_row_is_a_result(moeverify, subject, on_cpu, count):
    cases = [f"wgrad:T=1,N=1,K=1,gated=0,seed={seed}" for seed in range(count)]
    run = moeverify("run", "--kernel", subject("enduring:always_segfaults"), *options(cases), "-n", 1, "--out=out")
    assert (run.returncode, f"FAILED: {count} crashed" in run.stdout, "in 1 group" in run.stdout) == (1, True, True)
    assert len({row["case"] for row in moeverify.results()}) == count


@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.long)])
def test_memory_does_not_grow_with_the_cases(moeverify, subject, on_cpu, count):
    """pytest keeps a report of each test, and the run each result: a few kB, and no tensor."""
    # A report in mid-run imports pandas, and borrows as much again as the results hold. Neither is a leak.
    start = "import runpy, moeverify.runner.recording as r; r._SECONDS_BETWEEN_REPORTS = 1e9"
    moeverify.program = [sys.executable, "-c", f"{start}; runpy.run_module('moeverify', None, '__main__')"]
    cases = [f"wgrad:T=0,E=1,top_k=1,N=64,K=64,gated=0,seed={seed}" for seed in range(count)]
    arguments = ("--kernel", subject("enduring:logs_memory"), *options(cases), "-n", 1, "--out=out")
    run = moeverify("run", *arguments, PYTHONPATH=os.pathsep.join(sys.path))
    assert f": {count} passed" in run.stdout
    log = [list(map(int, line.split())) for line in (moeverify.folder / "memory").read_text().splitlines()]
    (pid, child, worker), (last_pid, last_child, last_worker) = log[len(log) // 10], log[-1]
    assert pid == last_pid
    assert last_child - child < 4 << 20
    assert last_worker - worker < count * 8_000 + (2 << 20)


def test_a_full_disk_ends_the_run_clearly_and_loses_nothing(moeverify, subject, on_cpu):
    cases = [parse_case(f"wgrad:T=2,N=8,K=8,seed={seed}").id for seed in range(300)]
    arguments = ["run", "--kernel", subject("plain:sound"), *options(cases), "-n", "1", "--out=out"]
    # The reports of the run as it begins still fit, but not all its results.
    most = 170_000

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))

    command = [*moeverify.program, *arguments]
    full = subprocess.run(command, cwd=moeverify.folder, preexec_fn=limit_files, capture_output=True, text=True)
    assert (full.returncode, full.stderr.splitlines()[-1]) == (2, "moeverify: cannot write to out: File too large")
    kept = load_run(moeverify.folder / "out").results
    assert 0 < len(kept) < len(cases)
    assert f"INCOMPLETE: {len(kept) + 1} passed" in full.stdout
    assert not list((moeverify.folder / "out").glob(".*"))
    assert moeverify(*arguments, "--resume").returncode == 0
    assert load_run(moeverify.folder / "out").results[: len(kept)] == kept


def test_a_folder_that_cannot_be_written_is_named(moeverify, subject):
    run = moeverify("run", "--kernel", subject("plain:sound"), "--case=wgrad:", "--out=/proc/moeverify")
    assert (run.returncode, run.stderr.startswith("moeverify: cannot write to /proc/moeverify: ")) == (2, True)


def test_a_compilers_full_disk_is_not_the_kernels_failure(check):
    result = check("enduring:cannot_be_cached", "wgrad:gated=0")
    assert (result.status, result.message.startswith("a disk is full")) == ("invalid", True)


@pytest.mark.parametrize(("kills", "status", "cause"), [([3, 3], "crashed", "SIGKILL"), ([3, 4], "invalid", "memory")])
def test_a_kernel_that_is_killed_twice_has_crashed_unless_memory_ran_out(check, monkeypatch, kills, status, cause):
    counts = iter(kills)
    monkeypatch.setattr(checker_module, "kills_for_memory", lambda: next(counts, 4))
    result = check("enduring:is_always_killed", "wgrad:gated=0")
    assert (result.status, cause in result.message) == (status, True)
