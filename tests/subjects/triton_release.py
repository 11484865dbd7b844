"""What tests cannot ask of the older Tritons that a GPU machine may bring."""

import re

import pytest

from moeverify.machine.triton_install import triton_version

RELEASE = tuple(map(int, re.findall(r"\d+", triton_version() or "")[:2]))

simulates_gfx1250 = pytest.mark.skipif(RELEASE < (3, 7), reason="Triton uses gfx1250's matrix cores from 3.7 on")
GFX1250 = pytest.param("gfx1250", marks=simulates_gfx1250)
