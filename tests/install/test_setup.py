"""scripts/setup on machines with a torch of their own. Those are stand-ins, and so is pip, which only takes notes."""

import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NEEDED = ("scripts/setup", "scripts/machine_libraries.py", "pyproject.toml", "constraints.txt")
# `python -m` looks in the current folder first.
PIP = """
import sys
words = sys.argv[4:]
if "--requirement" in words:
    words = open(words[-1]).read().split()
print(*words, file=open("installs", "a"))
"""
VENV_WITHOUT_PIP = "import sys; del sys.path[0]; import venv; venv.create(sys.argv[1], symlinks=True)"


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    for name in (*NEEDED, "harness/moeverify/machine/triton_install.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    (folder / "pip.py").write_text(PIP)
    (folder / "venv.py").write_text(VENV_WITHOUT_PIP)
    (folder / "installs").touch()
    return folder


def add(environment, **versions):
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    for name, version in versions.items():
        module, listing = site / name.rpartition("_")[2], site / f"{name}-{version}.dist-info"
        module.mkdir()
        listing.mkdir()
        (module / "__init__.py").touch()
        (listing / "METADATA").write_text(f"Name: {name.replace('_', '-')}\nVersion: {version}\n")


def machine_with(folder, **versions):
    venv.create(folder, symlinks=True)
    add(folder, **versions)
    return folder / "bin" / "python"


def set_up(clone, python=None):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    if python:
        environment["PYTHON"] = str(python)
    done = subprocess.run([clone / "scripts" / "setup"], env=environment, capture_output=True, text=True)
    return done.returncode, done.stderr, (clone / "installs").read_text().splitlines()


def test_pip_hears_nothing_of_a_torch_and_a_triton_that_are_there(clone, tmp_path):
    python = machine_with(tmp_path / "machine", torch="2.9.0a0+git1c57644", amd_triton="3.5.1+rocm7.2.0")
    status, _, (libraries, project) = set_up(clone, python)
    assert (status, project) == (0, "--no-deps --editable .")
    assert [word in libraries for word in ("pytest", "ruff", "torch", "triton")] == [True, True, False, False]
    code = "import torch, triton; print(torch.__file__, triton.__file__)"
    used = subprocess.check_output([clone / ".venv" / "bin" / "python", "-c", code], text=True).split()
    assert [Path(file).is_relative_to(tmp_path / "machine") for file in used] == [True, True]
    assert set_up(clone) == (0, "", [libraries, project])

    add(clone / ".venv", torch="2.13.0")
    status, message, _ = set_up(clone)
    assert (status, ".venv does not use the torch of" in message) == (1, True)


@pytest.mark.parametrize(
    ("versions", "words"),
    [
        ({"torch": "2.8.0+rocm6.4"}, "has torch 2.8.0+rocm6.4, and moeverify needs 2.9 or later"),
        ({"torch": "2.10.0", "pytorch_triton": "3.4.0"}, "has triton 3.4.0, and moeverify needs 3.5 or later"),
    ],
)
def test_it_stops_at_one_that_is_too_old(clone, tmp_path, versions, words):
    status, message, installs = set_up(clone, machine_with(tmp_path / "machine", **versions))
    assert (status, installs, (clone / ".venv").exists()) == (1, [], False)
    assert words in message


def test_a_venv_from_a_python_without_torch_is_not_passed_off_as_the_machines(clone, tmp_path):
    status, _, installs = set_up(clone, machine_with(tmp_path / "plain"))
    assert (status, installs[0].endswith("--editable .[dev]")) == (0, True)
    status, message, later = set_up(clone, machine_with(tmp_path / "machine", torch="2.10.0"))
    assert (status, later, "Delete .venv" in message) == (1, installs, True)
