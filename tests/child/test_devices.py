"""Finding and sharing GPUs, with the values that the vendors document."""

import math
import threading
from types import SimpleNamespace

import pytest
import torch

from moeverify.architectures import architecture
from moeverify.child.exceptions import finding_for_exception
from moeverify.child.requests import DiscoverMachine
from moeverify.child.target import GIB, Conditions, Target
from moeverify.errors import UsageError
from moeverify.machine import leases, unseen_gpus
from moeverify.machine.discovery import describe_gpu, discover, visible_selectors
from moeverify.machine.leases import Lease, pinning, worker_count
from moeverify.ops import parse_case
from moeverify.records.machine import Gpu, Machine
from moeverify.runner.scheduling import workers_for


def gpu(index, arch="gfx942", memory=192):
    return Gpu("card", arch, memory * GIB, 304, f"id{index}", str(index))


def mi300x(**changes):
    """As torch describes one."""
    card = {"name": "AMD Instinct MI300X", "major": 9, "minor": 4, "gcnArchName": "gfx942:sramecc+:xnack-"}
    size = {"total_memory": 196592 << 20, "multi_processor_count": 304}
    place = {"uuid": "65303434-3830-3136-3839-323537666234", "pci_domain_id": 0, "pci_bus_id": 5, "pci_device_id": 0}
    return SimpleNamespace(**card | size | place | changes)


def machine_with(gpus, cores=64, memory=512):
    return Machine("host", cores, memory * GIB, gpus, {})


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEVERIFY_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.delenv("GPU_MAX_HW_QUEUES", raising=False)


@pytest.mark.parametrize(
    ("environment", "is_rocm", "expected"),
    [
        ({}, True, ["0", "1"]),
        ({"ROCR_VISIBLE_DEVICES": "4,5"}, True, ["0", "1"]),
        ({"ROCR_VISIBLE_DEVICES": "0,GPU-DEADBEEFDEADBEEF"}, True, ["0", "1"]),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "2,0"}, True, ["2", "0"]),
        ({"HIP_VISIBLE_DEVICES": "3,1", "CUDA_VISIBLE_DEVICES": "0,2"}, True, ["3", "1"]),
        ({"CUDA_VISIBLE_DEVICES": "0,2"}, True, ["0", "2"]),
        ({"HIP_VISIBLE_DEVICES": "3,3,1"}, True, ["3", "1"]),
        ({"HIP_VISIBLE_DEVICES": "GPU-5ab32c7e97ef5251,1,99,2"}, True, ["GPU-5ab32c7e97ef5251", "1"]),
        ({"CUDA_VISIBLE_DEVICES": "3, 1"}, False, ["3", "1"]),
        ({"HIP_VISIBLE_DEVICES": "3,1", "CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,-1,2"}, False, ["GPU-a", "GPU-b"]),
    ],
)
def test_a_child_is_pinned_within_the_inherited_list(environment, is_rocm, expected):
    assert visible_selectors(environment, is_rocm, 2) == expected


def test_pinning_leaves_the_first_filter_alone():
    assert pinning(gpu(3)) == {"CUDA_VISIBLE_DEVICES": "3", "HIP_VISIBLE_DEVICES": "3", "GPU_DEVICE_ORDINAL": "3"}
    assert pinning(None) == dict.fromkeys(pinning(gpu(3)), "")
    assert pinning(gpu(3, "sm_90")) == {"CUDA_VISIBLE_DEVICES": "3"}


@pytest.mark.parametrize(
    ("reported", "arch"),
    [
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("gfx950:sramecc+:xnack+", "gfx950"),
        ("gfx90a:sramecc+:xnack-", "gfx90a"),
        ("gfx1250", "gfx1250"),
        ("NVIDIA H100", "sm_90"),
    ],
)
def test_the_architectures_name(reported, arch):
    found = describe_gpu(mi300x(gcnArchName=reported, minor=0), "0")
    assert architecture(found.arch).name == arch


def test_a_card_that_the_driver_cannot_name_goes_by_its_architecture():
    assert describe_gpu(mi300x(name=""), "0").name == "gfx942"


@pytest.mark.parametrize(
    ("arch", "name", "units", "product"),
    [
        ("gfx942", "AMD Instinct MI300X", 304, "MI300X"),
        ("gfx942", "AMD Instinct MI300X VF", 304, "MI300X"),
        ("gfx942", "AMD Instinct MI300X OAM", 304, "MI300X"),
        ("gfx950", "AMD Instinct MI355X VF", 256, "MI355X"),
        ("gfx942", "AMD Instinct MI300X", 152, None),
        ("gfx942", "AMD Instinct MI308X", 80, None),
        ("gfx942", "AMD Instinct MI300A", 228, None),
        ("sm_90", "NVIDIA H200 NVL", 132, None),
    ],
)
def test_only_a_whole_listed_card_has_its_makers_peaks(arch, name, units, product):
    assert getattr(architecture(arch).product(name, units), "name", None) == product


@pytest.fixture
def rocm(monkeypatch):
    """ROCR leaves four cards and CUDA's list picks two. torch reads only the first list until the runtime starts."""
    cards, started = [mi300x(pci_bus_id=bus) for bus in (5, 38)], []
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: started.append(True))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards) if started else 4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    for name in ("HIP_VISIBLE_DEVICES", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)


def test_a_rocm_machine_is_discovered(rocm):
    first, second = discover(DiscoverMachine()).gpus
    assert (first.arch, first.compute_units, first.memory) == ("gfx942", 304, 196592 << 20)
    assert (first.selector, second.selector) == ("3", "1")
    assert first.identity != second.identity


def test_the_runtime_says_how_many_gpus_there_are(rocm, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,9,0")
    assert [card.selector for card in discover(DiscoverMachine()).gpus] == ["3", "1"]


@pytest.mark.parametrize("value", ["1", "true", "ON", "y"])
def test_no_result_is_the_devices_when_triton_would_interpret(rocm, monkeypatch, value):
    monkeypatch.setenv("TRITON_INTERPRET", value)
    assert discover(DiscoverMachine()).gpus == []


@pytest.fixture
def cpu_torch_beside_an_amd_gpu(tmp_path, monkeypatch):
    (tmp_path / "kfd").touch()
    monkeypatch.setattr(unseen_gpus, "DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    for runtime in ("cuda", "hip"):
        monkeypatch.setattr(torch.version, runtime, None)
    for name in (*unseen_gpus.VISIBILITY_VARIABLES, "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)


def test_a_run_says_that_it_leaves_a_gpu_unused(cpu_torch_beside_an_amd_gpu):
    machine = discover(DiscoverMachine())
    assert machine.unused_gpu.startswith("NO GPU IS USED, and kernels are interpreted: there is an AMD driver")
    assert "built for the CPU only. Install a ROCm build" in machine.unused_gpu
    assert Target.on(machine, None, Conditions()).remarks[0] == machine.unused_gpu
    assert machine.unused_gpu not in Target.on(machine, None, Conditions(interpret=True)).remarks


@pytest.mark.parametrize("settings", [{"TRITON_INTERPRET": "1"}, {"HIP_VISIBLE_DEVICES": "-1"}, pinning(None)])
def test_it_says_nothing_if_the_user_asked_for_that(cpu_torch_beside_an_amd_gpu, monkeypatch, settings):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert discover(DiscoverMachine()).unused_gpu == ""


def test_it_says_nothing_on_a_machine_without_a_gpu(cpu_torch_beside_an_amd_gpu, tmp_path):
    (tmp_path / "kfd").unlink()
    assert discover(DiscoverMachine()).unused_gpu == ""


def test_workers_spread_over_partitions_that_torch_cannot_tell_apart():
    partitions = [describe_gpu(mi300x(multi_processor_count=38, pci_bus_id=i // 2), str(i)) for i in range(4)]
    assert partitions[0].identity == partitions[1].identity
    leases = [Lease(partitions) for _ in range(8)]
    assert [lease.gpu.selector for lease in leases] == list("01230123")


def test_a_lock_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOEVERIFY_LOCK_DIR", str(tmp_path / "file" / "locks"))
    with pytest.raises(UsageError, match=r"file/locks.*MOEVERIFY_LOCK_DIR"):
        Lease([gpu(0)])


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (torch.OutOfMemoryError("HIP out of memory. Tried to allocate 2.00 MiB."), "invalid"),
        (RuntimeError("HIP error: out of memory"), "invalid"),
        (RuntimeError("CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`"), "invalid"),
        (RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 65536"), "error"),
        (RuntimeError("No HIP GPUs are available"), "unsupported"),
        (RuntimeError("CUDA error: no CUDA-capable device is detected"), "unsupported"),
        (RuntimeError("HIP error: no ROCm-capable device is detected"), "unsupported"),
        (RuntimeError("CUDA error: CUDA driver version is insufficient for CUDA runtime version"), "unsupported"),
    ],
)
def test_what_rocms_errors_mean(error, status):
    assert finding_for_exception(error, interpreted=True).status == status


@pytest.mark.parametrize(
    ("machine", "workers"),
    [
        (machine_with([], cores=2), 2),
        (machine_with([gpu(0, "sm_90")]), 16),
        (machine_with([gpu(0)]), 5),
        (machine_with([gpu(index) for index in range(8)]), 40),
        (machine_with([gpu(0, memory=8), gpu(1, memory=8)]), 4),
        (machine_with([gpu(0)], memory=7), 3),
        (machine_with([gpu(0, memory=1)]), 1),
    ],
)
def test_the_scarcest_resource_sizes_the_workers(machine, workers):
    assert worker_count(machine) == workers


@pytest.mark.parametrize(("queues", "workers"), [("1", 10), ("2", 10), ("8", 2), ("32", 1), ("0", 5), ("many", 5)])
def test_an_amd_gpu_gets_no_more_processes_and_queues_than_it_can_schedule(monkeypatch, queues, workers):
    monkeypatch.setenv("GPU_MAX_HW_QUEUES", queues)
    assert worker_count(machine_with([gpu(0)])) == workers
    assert worker_count(machine_with([gpu(0, "sm_90")])) == 16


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


def test_small_cases_pass_a_large_one_that_waits_for_a_hang(monkeypatch, tmp_path):
    monkeypatch.setenv("MOEVERIFY_LOCK_DIR", str(tmp_path))
    monkeypatch.setattr(leases, "_FIRST_PATIENCE", 0.2)
    card, admitted = gpu(0), {"large": threading.Event(), "small": threading.Event()}

    def enter(name, size):
        with Lease([card]).memory(size):
            admitted[name].set()

    with Lease([card]).memory(GIB):
        threading.Thread(target=enter, args=("large", math.inf), daemon=True).start()
        assert not admitted["large"].wait(0.1)
        threading.Thread(target=enter, args=("small", GIB), daemon=True).start()
        assert admitted["small"].wait(60)
        assert not admitted["large"].is_set()
    assert admitted["large"].wait(60)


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


@pytest.mark.parametrize(
    ("gpus", "cases", "asked", "workers"), [(1, 32, None, 9), (1, 400, None, 16), (1, 32, 16, 16), (0, 32, None, 32)]
)
def test_few_cases_start_few_workers_on_a_gpu(gpus, cases, asked, workers):
    plan = SimpleNamespace(machine=machine_with([gpu(0, "sm_90")] * gpus), items=range(cases))
    assert workers_for(plan, asked) == workers
