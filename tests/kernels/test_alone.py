"""Importing one file of a package whose other parts cannot be imported."""

import sys
from contextlib import closing
from pathlib import Path

import pytest

from moeverify.child.target import Conditions
from moeverify.runner.checker import Checker
from moeverify_kernels.alone import import_alone

FILES = {
    "__init__.py": "import missing_extension",
    "helpers/__init__.py": "",
    "helpers/sizes.py": "TILE = 64",
    "kernel.py": """
import half_built.envs as envs
from half_built.logs import Base, make_logger
from .helpers import sizes

logger = make_logger(__name__)

class Layer(Base): ...

def tile(base: Base | None = None):
    return sizes.TILE // 2 if envs.SMALL else sizes.TILE

def is_fast():
    return envs.MODE == "fast"

def log():
    logger.info("called")
""",
}


@pytest.fixture(autouse=True)
def _package(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "half_built" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "half_built" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)


def test_it_runs_with_its_helpers_and_the_answers():
    tiles = [
        import_alone("half_built.kernel", ["half_built.helpers"], {"half_built.envs.SMALL": small}).tile()
        for small in (False, True)
    ]
    assert tiles == [64, 32]
    assert "half_built" not in sys.modules


@pytest.mark.parametrize(("function", "name"), [("tile", "envs.SMALL"), ("is_fast", "envs.MODE"), ("log", "info")])
def test_what_is_absent_is_never_guessed(function, name):
    with pytest.raises(NotImplementedError, match=f"{name} is not loaded"):
        getattr(import_alone("half_built.kernel", ["half_built.helpers"]), function)()


@pytest.mark.parametrize(("module", "cause"), [("no_such.kernel", "no package no_such"), ("half_built.x", "has no")])
def test_a_missing_file_is_named(module, cause):
    with pytest.raises(ImportError, match=cause):
        import_alone(module)


def test_a_result_points_at_the_packages_line_and_lists_no_branch_of_the_importer(tmp_path, machine, check):
    (tmp_path / "adapter.py").write_text(
        "from moeverify_kernels.alone import import_alone\n"
        "def wgrad(grad, weight_shape):\n    import_alone('half_built.kernel', ['half_built.helpers']).tile()\n"
    )
    with closing(Checker(machine, Conditions())) as checker:
        result = check(f"{tmp_path}/adapter.py:wgrad", "wgrad:gated=0", using=checker)
    assert (result.status, result.message.rpartition(" (at ")[2]) == ("unsupported", "kernel.py:11 in tile)")
    assert {Path(branch.file).name for branch in result.branches} - {"adapter.py"} == {"kernel.py"}
