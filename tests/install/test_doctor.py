"""What `doctor` says of broken machines. Each is a stand-in, made of folders and small modules."""

import os
import sys

import pytest

from moeverify.child.target import Conditions
from moeverify.doctor import diagnose
from moeverify.doctor.gpus import unserved_gpus
from moeverify.doctor.libraries import Libraries, load_libraries, triton_problems
from moeverify.machine import unseen_gpus
from moeverify.machine.triton_install import triton_version
from moeverify.records.machine import Gpu

TORCH = """
from types import SimpleNamespace
import warnings

def refuse():
    raise RuntimeError("No HIP GPUs are available")

def count():
    warnings.warn("the driver is too old")
    return 0

version = SimpleNamespace(cuda=None, hip="7.1")
cuda = SimpleNamespace(is_available=count, device_count=count, init=refuse)
"""
CPU = Libraries(gpu_count=0)
CUDA = Libraries(cuda="13.0", gpu_count=0, gpu_error="The NVIDIA driver on your system is too old")
ROCM = Libraries(hip="7.1", gpu_count=0, gpu_error="No HIP GPUs are available")
AMD, NVIDIA = ("kfd", "dri/renderD128"), ("nvidiactl", "nvidia0")


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def install(site, name, version, module=True, requires=""):
    listing = site / f"{name.replace('-', '_')}-{version}.dist-info" / "METADATA"
    write(listing, f"Name: {name}\nVersion: {version}\n" + f"Requires-Dist: {requires}\n" * bool(requires))
    if module:
        write(site / "triton" / "__init__.py", f"__version__ = '{version}'")


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of packages, in place of all that are installed."""
    standard = [entry for entry in sys.path if entry.startswith(sys.base_prefix) and "-packages" not in entry]
    monkeypatch.setattr(sys, "path", [str(tmp_path / "front"), str(tmp_path / "site"), *standard])
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    for module in ("numpy", "ml_dtypes", "scipy/__init__", "scipy/special", "safetensors", "psutil"):
        write(tmp_path / "site" / f"{module}.py")
    write(tmp_path / "site" / "torch.py", TORCH)
    install(tmp_path / "site", "torch", "2.11.0", False, 'triton-rocm==3.6.0; platform_system == "Linux"')
    return tmp_path / "site"


def test_a_missing_triton_is_to_be_the_one_that_torch_names(site):
    (problem,) = triton_problems()
    assert "Triton is not installed" in problem
    assert "pip install 'triton-rocm==3.6.0'" in problem


def test_a_cpu_build_of_torch_names_no_triton(site):
    install(site.with_name("front"), "torch", "2.13.0+cpu", module=False)
    (problem,) = triton_problems()
    assert problem.endswith("Run `pip install 'triton>=3.5'`")


@pytest.mark.parametrize("other", ["triton-rocm", "pytorch-triton-rocm", "amd-triton"])
def test_two_tritons_in_one_folder_overwrite_each_other(site, other):
    install(site, "triton", "3.8.0")
    install(site, other, "3.6.0")
    (problem,) = triton_problems()
    assert problem.startswith(f"triton 3.8.0 and {other} 3.6.0 overwrite each other")
    assert f"pip uninstall triton {other}" in problem
    assert triton_version() == "3.6.0"


def test_a_triton_in_front_hides_torchs_own(site):
    install(site, "triton", "3.8.0")
    install(site.with_name("front"), "triton-rocm", "3.6.0+git1234")
    (problem,) = triton_problems()
    assert f"the module in {site.with_name('front')} hides" in problem
    assert triton_version() == "3.6.0+git1234"


def test_another_version_in_front_is_no_clash(site):
    install(site, "triton", "3.8.0")
    install(site.with_name("front"), "triton", "3.6.0")
    assert (list(triton_problems()), triton_version()) == ([], "3.6.0")


def test_uninstalling_one_triton_takes_the_others_files(site):
    install(site, "triton-rocm", "3.6.0", module=False)
    write(site / "triton" / "backends" / "left.txt")
    (problem,) = triton_problems()
    assert "triton-rocm 3.6.0 is listed as installed, but the module `triton` is gone" in problem
    assert triton_version() is None


def test_an_old_triton(site):
    install(site, "triton", "3.4.0")
    assert list(triton_problems()) == ["Triton 3.4.0 is too old: moeverify needs 3.5 or later"]


def test_the_oldest_triton_under_amds_name(site):
    install(site, "amd-triton", "3.5.1+rocm7.2.0")
    assert (list(triton_problems()), triton_version()) == ([], "3.5.1+rocm7.2.0")


@pytest.mark.parametrize(
    ("module", "source", "words"),
    [
        ("torch", "import ctypes; ctypes.CDLL('libabsent.so.7')", "has libabsent.so.7, or add its folder"),
        ("torch", "raise ImportError('libtorch_hip.so: undefined symbol: ncclCommSplit')", "second ROCm"),
        ("torch", "import os; os.kill(os.getpid(), 4)", "died of SIGILL. It was built for a newer CPU"),
        ("torch", "import sys; sys.exit('no licence')", "exited with 1, after printing: no licence"),
        ("triton", "import ctypes; ctypes.string_at(0)", "died of SIGSEGV"),
        ("triton", 'raise ImportError("version `GLIBCXX_3.4.30\' not found")', "runtime with GLIBCXX_3.4.30"),
        ("numpy", "raise ImportError('Read this!') from OSError('bad ELF header')", "bad ELF header. Reinstall it"),
    ],
)
def test_a_library_that_fails_to_load(site, module, source, words):
    write(site / "ml_dtypes.py", "import numpy")
    write(site / module / "__init__.py", source)
    ((name, problem),) = load_libraries().failures.items()
    assert name == module
    assert problem.startswith(f"{module} fails to load")
    assert words in problem


def test_torchs_own_reasons_are_kept(site):
    expected = Libraries(hip="7.1", gpu_count=0, gpu_error="the driver is too old No HIP GPUs are available")
    assert load_libraries() == expected


def test_a_runtime_that_aborts_as_it_starts(site):
    write(site / "torch.py", TORCH + "import os; cuda.init = os.abort")
    install(site, "triton-rocm", "3.6.0")
    lines = list(diagnose(None, (), Conditions()))
    assert lines == [(False, "torch.cuda fails to load: the process died of SIGABRT. Check the GPU's driver")]


def test_the_command_explains_a_broken_torch_without_a_traceback(moeverify, tmp_path):
    write(tmp_path / "broken" / "torch" / "__init__.py", "import ctypes; ctypes.CDLL('libabsent.so.7')")
    run = moeverify("doctor", PYTHONPATH=str(tmp_path / "broken"))
    assert (run.returncode, run.stderr) == (2, "")
    assert run.stdout.startswith("PROBLEM torch fails to load: OSError: libabsent.so.7")


@pytest.mark.parametrize(
    ("libraries", "nodes", "settings", "words"),
    [
        (CPU, AMD, {}, "built for the CPU only. Install a ROCm build"),
        (CPU, NVIDIA, {}, "built for the CPU only. Install a CUDA build"),
        (CUDA, AMD, {"HIP_VISIBLE_DEVICES": "0"}, "built for CUDA. Install a ROCm build"),
        (ROCM, NVIDIA, {}, "built for ROCm. Install a CUDA build"),
        (ROCM, (), {}, "Load the amdgpu driver"),
        (ROCM, ("kfd",), {}, "A container needs `--device /dev/kfd --device /dev/dri`"),
        (ROCM, AMD, {"ROCR_VISIBLE_DEVICES": "4", "HIP_VISIBLE_DEVICES": "4"}, "from 0 among the GPUs that ROCR"),
        (ROCM, AMD, {"HIP_VISIBLE_DEVICES": "9", "CUDA_VISIBLE_DEVICES": ""}, "check HIP_VISIBLE_DEVICES='9'"),
        (CUDA, (*NVIDIA, *AMD), {}, "torch says: The NVIDIA driver on your system is too old"),
        (CUDA, NVIDIA, {"HIP_VISIBLE_DEVICES": ""}, "check that the driver"),
        (CPU, (), {}, None),
        (CUDA, (), {}, None),
        (ROCM, AMD, {"HIP_VISIBLE_DEVICES": ""}, None),
        (ROCM, AMD, {"CUDA_VISIBLE_DEVICES": "-1"}, None),
        (CPU, AMD, {"TRITON_INTERPRET": "1"}, None),
    ],
)
def test_a_gpu_that_torch_cannot_see(tmp_path, monkeypatch, libraries, nodes, settings, words):
    for node in nodes:
        write(tmp_path / node)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(unseen_gpus, "DEVICES", tmp_path)
    problems = unseen_gpus.unseen_gpus(libraries.cuda, libraries.hip, libraries.gpu_error)
    assert [words in problem for problem in problems] == ([True] if words else [])


@pytest.mark.parametrize("closed", AMD)
def test_a_node_that_the_user_may_not_open(tmp_path, monkeypatch, closed):
    for node in AMD:
        write(tmp_path / node)
    # No mode keeps root out, and CI is root.
    monkeypatch.setattr(unseen_gpus, "_may_open", lambda node: node != tmp_path / closed)
    monkeypatch.setattr(unseen_gpus, "DEVICES", tmp_path)
    (problem,) = unseen_gpus.unseen_gpus(None, ROCM.hip, ROCM.gpu_error)
    assert f"you may not open {tmp_path / closed}" in problem
    assert f"--group-add {os.getegid()}" in problem


@pytest.mark.parametrize(
    ("built_for", "problems"), [(["gfx90a", "gfx942"], 1), (["gfx950:xnack-"], 0), (["gfx9-4-generic"], 0)]
)
def test_a_torch_without_code_for_the_gpu(built_for, problems):
    cards = [Gpu("AMD Instinct MI355X", "gfx950", 1, 256, "id", str(index)) for index in range(2)]
    assert len(list(unserved_gpus(cards, Libraries(hip="6.4", built_for=built_for)))) == problems
