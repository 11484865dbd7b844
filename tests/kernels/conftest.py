import sys
from pathlib import Path

import pytest

from moeverify.architectures import IEEE
from moeverify.child.loading import load_kernel
from moeverify.child.target import Target
from moeverify.child.trial import Trial
from moeverify.ops import parse_case

STAND_IN = Path(__file__).parents[1] / "subjects" / "stand_in"


@pytest.fixture
def stand_in(monkeypatch):
    """The folder of a stand-in for aiter, which this process can import meanwhile."""
    monkeypatch.syspath_prepend(STAND_IN)
    yield STAND_IN
    for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
        del sys.modules[name]


@pytest.fixture
def trial_of(stand_in):
    """In this process and on the CPU, since the stand-in is plain PyTorch."""
    target = Target("gfx950", "gfx950", "interpreted", 1 << 32, IEEE)
    return lambda spec, case_id: Trial(load_kernel(spec), parse_case(case_id), target)
