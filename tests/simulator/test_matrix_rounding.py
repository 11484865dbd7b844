"""gfx942's MFMA results, bit for bit against MMA-Sim (arXiv 2511.10909), which is only called and never read."""

import os
import re
import sys

import isa
import numpy as np
import pytest
import torch

from moeverify.simulator import matrix

TYPES = {
    "f32": torch.float32,
    "xf32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fnuz,
    "bf8": torch.float8_e5m2fnuz,
}
NOT_ON_GFX942 = r".*(f8f6f4|(16x16x32|32x32x16)_b?f16)"
OPCODES = [name for name in matrix.DECODERS if name.startswith("v_mfma_f32") and not re.fullmatch(NOT_ON_GFX942, name)]
KINDS = ["normal", "spread", "cancelling", "denormal", "large accumulator", "small accumulator", "sparse"]
# For each opcode and kind of data.
OUTPUTS = 1024


@pytest.fixture(scope="module")
def mmasim():
    ninja = pytest.importorskip("ninja")
    with pytest.MonkeyPatch.context() as patch:
        # It builds an extension with ninja, which is not on the path unless the environment has been activated.
        patch.setenv("PATH", ninja.BIN_DIR, prepend=os.pathsep)
        if sys.version_info < (3, 12):  # Once any test has looked for pip, setuptools cannot bring its own.
            patch.setenv("SETUPTOOLS_USE_DISTUTILS", "stdlib")
        yield pytest.importorskip("mmasim.amd", exc_type=ImportError)


def operands(rng, kind, types, size, depth):
    """A and B as [wave, row, k], and C."""
    waves = OUTPUTS // size**2
    a, b = rng.standard_normal((2, waves, size, depth))
    c = rng.standard_normal((waves, size, size))
    for values, limits in zip((a, b), map(torch.finfo, types), strict=True):
        if kind in ("spread", "sparse"):
            reach = min(int(np.log2(limits.max)), 24)
            values *= np.exp2(rng.integers(-reach, reach, values.shape))
        if kind == "sparse":
            values *= rng.random(values.shape) < 0.4
        # B is left alone where the products would otherwise all be far below fp32's range.
        if kind == "denormal" and (values is a or limits.tiny > 1e-30):
            values *= limits.tiny * np.exp2(rng.integers(-3, 3, values.shape))
        values.clip(limits.min, limits.max, out=values)
    if kind == "cancelling":
        a[..., 1::2], b[..., 1::2] = -a[..., ::2], b[..., ::2] * (1 + rng.standard_normal(b[..., ::2].shape) / 64)
    a, b = (torch.tensor(values).float().to(dtype) for values, dtype in zip((a, b), types, strict=True))
    products = (a.double() @ b.double().mT).numpy()
    c = {
        "cancelling": -products * (1 + c / 2**20),
        "denormal": c * np.abs(products).mean(),
        "spread": c * np.exp2(rng.integers(-24, 24, c.shape)),
        "large accumulator": c * np.exp2(rng.integers(8, 28, c.shape)),
        "small accumulator": c * np.exp2(-rng.integers(8, 36, c.shape)),
        "sparse": c * (rng.random(c.shape) < 0.5),
    }.get(kind, c)
    return a, b, torch.tensor(c).float()


def simulated(opcode, a, b, c):
    """D's bits."""
    waves, size, depth = a.shape
    v, width = {}, a.element_size()
    for first, values in (0, a), (4, b):
        held = np.zeros((waves, 64, size * depth // 64), f"u{width}")
        lane, item = isa.input_place("gfx942", size, depth, 8 * width, False, *np.indices((size, depth)))
        held[:, lane, item] = values.view(torch.uint8).numpy().view(held.dtype)
        v |= dict(enumerate(np.moveaxis(held.view(np.uint32), 2, 0), first))
    count, sums = len(v) // 2, np.zeros((size**2 // 64, 64, waves), np.uint32)
    lane, register = isa.output_place("gfx942", size, *np.indices((size, size)))
    sums[register, lane] = np.moveaxis(c.numpy().view(np.uint32), 0, 2)
    v |= dict(enumerate(sums.swapaxes(1, 2), 16))
    d = isa.span(16, len(sums))
    ended = isa.run("gfx942", f"{opcode} {d}, {isa.span(0, count)}, {isa.span(4, count)}, {d}", v=v, groups=waves)
    return np.stack([ended.v(16 + n) for n in range(len(sums))], axis=1)[:, register, lane]


@pytest.mark.parametrize("opcode", OPCODES)
def test_gfx942_rounds_as_mmasim_does(mmasim, opcode):
    size, depth, *names = re.fullmatch(r"v_mfma_f32_(\d+)x\d+x(\d+)_([^_]+)_?(.+)?", opcode).groups()
    types, reference = [TYPES[name or names[0]] for name in names], mmasim.MFMA("CDNA3", opcode.removeprefix("v_mfma_"))
    rng, missed_by_float64 = np.random.default_rng(0), 0
    for kind in KINDS:
        a, b, c = operands(rng, kind, types, int(size), int(depth))
        expected = torch.stack([reference(*wave) for wave in zip(a, b.mT.contiguous(), c, strict=True)])
        np.testing.assert_array_equal(simulated(opcode, a, b, c), expected.numpy().view(np.uint32), kind)
        if names[0] == "xf32":
            a, b = ((values.view(torch.int32) & -(2**13)).view(torch.float32) for values in (a, b))
        missed_by_float64 += int(((a.double() @ b.double().mT + c).float() != expected).sum())
    # These data can tell the chip's rounding from that of an exact sum.
    assert missed_by_float64 > 100
