import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from moeverify.child.target import Conditions
from moeverify.runner.checker import Checker

SUBJECTS = Path(__file__).parents[1] / "subjects"


@pytest.fixture(scope="session")
def fake_checker(machine):
    """Its children can import the fake device."""
    with closing(Checker(replace(machine, gpus=[]), Conditions())) as checker, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SUBJECTS)
        checker.describe(f"{SUBJECTS / 'timed.py'}:quick")
        yield checker


@pytest.fixture
def on_fake_device(moeverify, monkeypatch):
    roots = [str(SUBJECTS.parents[1] / root) for root in ("harness", "suites", "references", "kernels")]
    monkeypatch.setenv("PYTHONPATH", ":".join(roots))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    moeverify.program = [sys.executable, str(SUBJECTS / "fake_device.py")]
    return moeverify
