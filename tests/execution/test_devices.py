"""Finding and sharing GPUs, with the values that the vendors document."""

import threading
from types import SimpleNamespace

import pytest

from moeverify.execution.conditions import Conditions
from moeverify.execution.leases import Lease, pinning, worker_count
from moeverify.execution.survey import describe_gpu, visible_selectors
from moeverify.execution.target import GIB, Target
from moeverify.ops import parse_case
from moeverify.results.machine import Gpu, Machine


def gpu(index, arch="gfx942", memory=192):
    return Gpu("card", arch, memory * GIB, 304, f"id{index}", str(index))


def machine_with(gpus, cores=64, memory=512):
    return Machine("host", cores, memory * GIB, gpus, {})


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEVERIFY_LOCK_DIR", str(tmp_path / "locks"))


@pytest.mark.parametrize(
    ("environment", "is_rocm", "expected"),
    [
        ({}, True, ["0", "1"]),
        ({"ROCR_VISIBLE_DEVICES": "4,5"}, True, ["0", "1"]),
        ({"HIP_VISIBLE_DEVICES": "3, 1", "CUDA_VISIBLE_DEVICES": "0,2"}, True, ["3", "1"]),
        ({"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "0,2"}, True, ["0", "2"]),
        ({"HIP_VISIBLE_DEVICES": "3,1", "CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,-1,2"}, False, ["GPU-a", "GPU-b"]),
    ],
)
def test_a_child_is_pinned_within_the_inherited_list(environment, is_rocm, expected):
    assert visible_selectors(environment, is_rocm, 2) == expected


def test_pinning_leaves_the_first_filter_alone():
    assert pinning(gpu(3)) == {"CUDA_VISIBLE_DEVICES": "3", "HIP_VISIBLE_DEVICES": "3"}
    assert pinning(gpu(3, "sm_90")) == {"CUDA_VISIBLE_DEVICES": "3"}


@pytest.mark.parametrize(("reported", "arch"), [("gfx942:sramecc+:xnack-", "gfx942"), ("NVIDIA H100", "sm_90")])
def test_the_architectures_name(reported, arch):
    properties = SimpleNamespace(
        name="card", gcnArchName=reported, major=9, minor=0, total_memory=1, multi_processor_count=1, uuid="u"
    )
    assert describe_gpu(properties, "0").arch == arch


@pytest.mark.parametrize(
    ("machine", "workers"),
    [
        (machine_with([], cores=2), 2),
        (machine_with([gpu(0)]), 16),
        (machine_with([gpu(0, memory=8), gpu(1, memory=8)]), 4),
        (machine_with([gpu(0)], memory=7), 3),
        (machine_with([gpu(0, memory=1)]), 1),
    ],
)
def test_the_scarcest_resource_sizes_the_workers(machine, workers):
    assert worker_count(machine) == workers


def test_a_replacement_worker_takes_the_seat_that_was_freed():
    gpus = [gpu(0), gpu(1), gpu(2)]
    leases = [Lease(gpus) for _ in range(6)]
    assert [lease.gpu.selector for lease in leases] == list("012012")
    leases[4].release()
    assert Lease(gpus).gpu.selector == "1"


def test_large_cases_take_turns_and_small_ones_do_not():
    first, second = Lease([gpu(0)]), Lease([gpu(0)])
    admitted = threading.Event()

    def enter():
        with second.memory(100 * GIB):
            admitted.set()

    with first.memory(100 * GIB):
        with second.memory(GIB):
            pass
        threading.Thread(target=enter).start()
        assert not admitted.wait(0.3)
    assert admitted.wait(60)


def test_on_a_gpu_arch_selects_only_the_formats():
    h100 = gpu(0, "sm_90")
    target = Target.on(machine_with([h100]), h100, Conditions("gfx942"))
    assert (target.arch, target.formats, target.evidence) == ("sm_90", "gfx942", "device")
    assert target.accumulator.fp8_kept_bits == 13
    assert Target.on(machine_with([h100]), h100, Conditions(emulated=True)).evidence == "emulated"


def test_an_unknown_architecture_runs_on_labelled_assumptions():
    card = gpu(0, "gfx1201")
    remarks = " ".join(Target.on(machine_with([card]), card, Conditions()).remarks)
    assert "model of gfx1201: assumed" in remarks
    assert "FP8 type is assumed" in remarks


def test_a_case_is_skipped_with_a_reason_when_memory_is_short():
    small = gpu(0, memory=8)
    target = Target.on(machine_with([small]), small, Conditions())
    assert target.obstacle(parse_case("wgrad:")) is None
    assert "of 8 GiB here" in target.obstacle(parse_case("wgrad:layout=far,strided=grad"))
