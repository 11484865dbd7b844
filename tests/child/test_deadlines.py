"""A first build may outlast a call's limit, and a hang may not."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from tasks import call

from moeverify.child import deadline
from moeverify.child.deadline import BuildWatch, Deadline, _Usage
from moeverify.child.phases import Phase
from moeverify.child.sandbox import Death, Sandbox

TASKS = "moeverify.child.checking"
STEP = 0.25


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEVERIFY_LOCK_DIR", str(tmp_path / "locks"))


@pytest.fixture
def pretend(monkeypatch):
    """Follows a deadline on a pretended clock. The child and its subprocesses each use a share of a core."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(deadline, "monotonic", lambda: clock.now)

    def follow(limit, seconds, own=0.0, subprocesses=0.0, is_starved=False):
        def usage(child):
            return _Usage(own * clock.now, False), _Usage(subprocesses * clock.now, is_starved)

        monkeypatch.setattr(deadline, "_usage", usage)
        followed = Deadline(limit, BuildWatch(os.getpid()))
        while followed.elapsed < seconds and not followed.has_passed():
            clock.now += STEP
        return followed

    return follow


@pytest.mark.parametrize("usage", [{"subprocesses": 64}, {"subprocesses": 0.02, "is_starved": True}])
def test_a_build_of_minutes_finishes_and_is_not_the_calls_time(pretend, usage):
    followed = pretend(120, 551, **usage)
    assert not followed.has_passed()
    assert (followed.elapsed, followed.own_seconds) == (551, STEP)


@pytest.mark.parametrize(
    ("usage", "another_builds", "ends_after"),
    [
        ({"own": 1}, False, 5),
        ({}, False, 5),
        ({"subprocesses": 0.01}, False, 5),
        ({"subprocesses": 1}, False, 55),
        ({"own": 1}, True, 5),
        ({"own": 0.01}, True, 55),
    ],
)
def test_every_hang_ends(pretend, monkeypatch, usage, another_builds, ends_after):
    monkeypatch.setattr(deadline, "_another_is_building", lambda: another_builds)
    assert pretend(5, 1000, **usage).elapsed == ends_after + STEP


def test_others_hear_only_of_a_long_build_and_only_for_a_while(pretend, monkeypatch):
    pretend(5, 1, subprocesses=1)
    assert not deadline._news().exists()
    pretend(5, 2, subprocesses=1)
    told = deadline._news().stat().st_mtime
    for later, is_heard in ((1, True), (2, False)):
        monkeypatch.setattr(deadline, "time", lambda later=later: told + later)
        assert deadline._another_is_building() is is_heard


def test_a_build_needs_no_lock_folder(pretend, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOEVERIFY_LOCK_DIR", str(tmp_path / "file" / "locks"))
    assert pretend(2, 10, subprocesses=1).elapsed == 10


@pytest.fixture
def new_sandbox(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "subjects" / "rocm_torch")
    hidden = dict.fromkeys(("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"), "")
    with ExitStack() as held:
        yield lambda: held.enter_context(closing(Sandbox(hidden)))


def test_real_builds_finish_and_so_does_a_child_that_waits_for_them(new_sandbox, tmp_path):
    limits, built = dict.fromkeys((Phase.LOADING, Phase.CALLING), 3), tmp_path / "built"
    sandboxes = importer, caller, waiter = [new_sandbox() for _ in range(3)]
    for sandbox in sandboxes:
        sandbox.run(call(f"{TASKS}:facts"))
    with ThreadPoolExecutor() as pool:
        builds = [
            pool.submit(it.run, call(f"{TASKS}:build", phase=phase, seconds=4, pid_file=str(tmp_path / phase)), limits)
            for it, phase in ((importer, "loading"), (caller, "calling"))
        ]
        waiting = pool.submit(waiter.run, call(f"{TASKS}:wait_for", path=str(built)), limits)
        assert [build.result() for build in builds] == ["built", "built"]
        built.touch()
        assert waiting.result() == "waited"
    assert 0 < caller.longest_call < limits[Phase.CALLING]


@pytest.mark.parametrize("task", ["spin", "wait_for_a_sleeper"])
def test_a_real_hang_is_no_build(new_sandbox, task):
    with pytest.raises(Death) as death:
        new_sandbox().run(call(f"{TASKS}:{task}"), {Phase.CALLING: 0.8})
    assert (death.value.phase, death.value.exit_code, death.value.build_seconds) == ("calling", None, 0)


def test_a_subprocess_that_spins_for_ever_is_a_hang_and_is_ended(new_sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(deadline, "BUILD_ALLOWANCE", 0.5)
    pid_file = tmp_path / "pid"
    with pytest.raises(Death) as death:
        new_sandbox().run(
            call(f"{TASKS}:build", phase="calling", seconds=120, pid_file=str(pid_file)), {Phase.CALLING: 1}
        )
    assert (death.value.exit_code, death.value.seconds, death.value.build_seconds > 0) == (None, 1, True)
    with suppress(psutil.NoSuchProcess):  # Then it has been reaped too.
        spinner = psutil.Process(int(pid_file.read_text()))
        psutil.wait_procs([spinner], timeout=0 if spinner.status() == "zombie" else 3)
        assert spinner.status() == "zombie"
