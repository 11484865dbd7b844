"""Starting and pinning children under a stand-in for ROCm's torch, which has its ways of going wrong."""

import os
import subprocess
import sys
from contextlib import closing
from itertools import takewhile
from pathlib import Path

import pytest
from tasks import call

from moeverify.child import fork_safety as forking
from moeverify.child.sandbox import Death, Sandbox
from moeverify.child.target import Conditions
from moeverify.doctor import diagnose, libraries
from moeverify.machine.leases import pinning
from moeverify.machine.unseen_gpus import VISIBILITY_VARIABLES
from moeverify.records.machine import Gpu
from moeverify.runner.checker import discover_machine

TASKS = "moeverify.child.checking"
SLURM = {"CUDA_VISIBLE_DEVICES": "0,1", "GPU_DEVICE_ORDINAL": "0,1"}
SECOND = Gpu("stand-in", "gfx950", 1 << 38, 1, "card1-0-1-0", "1")


@pytest.fixture(autouse=True)
def stand_in(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "subjects" / "rocm_torch")
    monkeypatch.setattr(libraries, "_MODULES", ("torch",))
    monkeypatch.setenv("MOEVERIFY_LOCK_DIR", str(tmp_path))
    for name in (*VISIBILITY_VARIABLES, "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)

    def with_environment(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return with_environment


@pytest.mark.parametrize(("gpu", "seen"), [(SECOND, [SECOND]), (None, [])])
def test_a_pinned_child_survives_the_profiler_under_slurm(stand_in, gpu, seen):
    stand_in(**SLURM)
    with closing(Sandbox(pinning(gpu))) as sandbox:
        machine = discover_machine(sandbox)
    assert (machine.gpus, machine.unused_gpu) == (seen, "")


def test_so_does_the_debuggers_process(stand_in):
    stand_in(**SLURM, PYTHONPATH=os.pathsep.join(filter(None, sys.path)))
    code = "import tasks, moeverify.child.foreground as f; print(f.Foreground(%r).run(tasks.call(%r))['gpus'])"
    done = subprocess.run([sys.executable, "-c", code % (pinning(SECOND), f"{TASKS}:facts")], capture_output=True)
    assert (done.stdout, done.stderr) == (b"1\n", b"")


@pytest.mark.parametrize(
    ("quirks", "is_forked"), [("", True), ("cuda thread", True), ("thread", False), ("cuda started", False)]
)
def test_a_child_is_forked_only_where_that_is_safe(stand_in, quirks, is_forked):
    stand_in(STAND_IN=quirks)
    with closing(Sandbox(pinning(SECOND), call(f"{TASKS}:warm_up", first=1))) as sandbox:
        assert sandbox.run(call(f"{TASKS}:facts")) == {"is_forked": is_forked, "gpus": 1, "warm": [{"first": 1}]}
        assert bool(sandbox.run(forking.AskForkHazard())) is not is_forked


def test_a_child_that_is_not_forked_is_replaced_and_set_up_anew(stand_in):
    stand_in(STAND_IN="thread")
    with closing(Sandbox()) as sandbox:
        with pytest.raises(Death) as death:
            sandbox.run(call(f"{TASKS}:crash"))
        assert (death.value.phase, death.value.exit_code) == ("calling", -6)
        assert sandbox.run(call(f"{TASKS}:facts"))["gpus"] == 2
        sandbox.warm(pinning(None), call(f"{TASKS}:warm_up", second=2))
        assert sandbox.run(call(f"{TASKS}:facts")) == {"is_forked": False, "gpus": 0, "warm": [{"second": 2}]}


def test_an_open_device_is_seen():
    with Path("/dev/zero").open("rb"):
        assert forking._has_open("/dev/zero")
    assert not forking._has_open("/dev/zero")


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({"STAND_IN": "thread", **SLURM}, None),
        ({"TRITON_INTERPRET": "1"}, None),
        ({"STAND_IN": "blind_after_fork"}, "sees 2 GPUs (card0, card1), but moeverify's child process sees no GPU"),
        ({"STAND_IN": "ignores_lists"}, "a worker that is given GPU 1 (card1-0-1-0) sees 1 GPU (card0-0-0-0)"),
        ({"HIP_VISIBLE_DEVICES": "-1"}, "only indices and UUIDs in HIP_VISIBLE_DEVICES. To hide every GPU, make it"),
        ({"HIP_VISIBLE_DEVICES": "1", "GPU_DEVICE_ORDINAL": "0,1"}, "Give GPU_DEVICE_ORDINAL the value of HIP_VISIBLE"),
    ],
)
def test_what_doctor_finds_before_it_tries_a_kernel(stand_in, environment, words):
    stand_in(**environment)
    with closing(diagnose(None, (), Conditions())) as lines:
        found = list(takewhile(lambda line: not line[1].startswith("results will be"), lines))
    problems = [text for is_fine, text in found if not is_fine]
    if words:
        (problem,) = problems
        assert words in problem
    else:
        assert (problems, "torch 2.13.0," in found[0][1]) == ([], True)
