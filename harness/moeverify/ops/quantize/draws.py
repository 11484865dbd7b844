"""A quantiser's input, for each family of data. Stored ids rest on every draw here."""

import math

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.formats import format_named
from moeverify.formats.operand import FLOAT_DTYPES
from moeverify.memory import as_bits
from moeverify.ops.quantize import QuantizeCase
from moeverify_references import E2M1, E4M3FN, decode
from moeverify_references.formats import FORMAT_OF_DTYPE, FP32, power_of_two, round_to
from moeverify_references.mx import BLOCK

# Rows repeat after so many. It is prime, so an offset that wraps at a power of two lands on another row.
_PERIOD = 4099
# Where some rule steps up: at a power of two, at each format's largest value, and at `even`'s two midpoints.
_STEPS = (1.0, 1.5, 1.75, 1.875, 1.9375)
# No rule gives this maximum another scale than it gives 1, apart from `ceil`.
_PLAIN_MAXIMUM = 1.5
# The binades of the blocks' maxima, for bf16 and fp32 and then for fp16.
_BINADES = {"wide": ((-110, 126), (-14, 14)), "tiny": ((-126, -116), (-22, -12))}
_USUAL_BINADES = (-2, 8)
# Here NVFP4's block scales underflow, with a global scale of about a quarter.
_LEAST_NVFP4_BINADE = -11


def draw_input(case: QuantizeCase, draws: Draws) -> Tensor:
    """The same for both FP8 flavours. Every element is zero or normal in fp32, unless the kernel opts in to more."""
    dtype, shape = FLOAT_DTYPES[case.dtype], (min(case.T, _PERIOD), case.K // BLOCK)
    values, nudges = _relative_to_the_binade(case, draws, shape)
    least, most = _BINADES[case.data][dtype == torch.float16] if case.data in _BINADES else _USUAL_BINADES
    fmt = format_named(case.result_format)
    if fmt.has_global_scale:
        least, most = max(least, _LEAST_NVFP4_BINADE), _USUAL_BINADES[1]
    binades = draws.integers("binade", least, most, *shape)
    values = values * power_of_two(_by_block(case, binades) if case.data == "wide" else binades)[..., None]
    x = round_to(values, FORMAT_OF_DTYPE[dtype]).to(dtype)
    as_bits(x).add_(nudges * (x != 0))
    x = torch.where(x.abs().float() < FP32.least_normal, 0, x)
    if case.data == "wide":
        zero = (
            draws.one_in("zero", 8, *shape, BLOCK) | _by_block(case, draws.one_in("zero block", 6, *shape))[..., None]
        )
        zero[-1:, -1] = False
        x = x.masked_fill(zero, 0)
    if case.extra == "scale_extremes":
        spoilt = draws.one_in("spoilt block", 4, *shape)[..., None] & _one_lane("spoilt lane", draws, shape)
        # Made on the host, because devices' casts give NaN different bits.
        not_finite = torch.tensor([math.inf, math.nan], dtype=dtype)
        x = torch.where(spoilt, draws.choice("not finite", not_finite, *shape)[..., None], x)
    # Signs come last, so that zeros have them too.
    negative = draws.one_in("negative", 2, *shape, BLOCK).to(as_bits(x).dtype) << (8 * dtype.itemsize - 1)
    rows = (as_bits(x) | negative).flatten(1)
    return rows[torch.arange(case.T, device=draws.device) % _PERIOD].view(dtype)


def _by_block(case: QuantizeCase, drawn: Tensor) -> Tensor:
    """Of what is drawn for each 32 elements, one for each block of the result, so whole blocks are tiny or zero."""
    height, width = format_named(case.result_format).block
    row, column = (torch.arange(size, device=drawn.device) for size in drawn.shape)
    span = max(1, (width or case.K) // BLOCK)
    return drawn[row - row % (height or _PERIOD)][:, column - column % span]


def _relative_to_the_binade(case: QuantizeCase, draws: Draws, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """(magnitudes, by how many units in the input's last place to move each)."""
    lanes = (*shape, BLOCK)
    bell, nudges = draws.bell("x", *lanes).abs().double(), draws.integers("nudge", -1, 1, *lanes)
    largest = _one_lane("largest", draws, shape)
    if case.data == "normal":
        return bell, nudges * 0
    if case.data == "wide":
        return bell / 4 * power_of_two(-draws.integers("depth", 0, 22, *lanes) * ~largest), nudges * 0
    if case.data in ("boundary", "tiny"):
        return torch.where(largest, draws.choice("step", _STEPS, *shape)[..., None], bell / 4), nudges * largest
    # Divided by its top binade, FN has the values that FNUZ has.
    fmt = E2M1 if format_named(case.result_format).packing == 2 else E4M3FN
    grid = decode(torch.arange(fmt.sign_bit, dtype=torch.uint8), fmt) / 2**fmt.largest_exponent
    grid = grid[grid <= _PLAIN_MAXIMUM]
    table = grid if case.data == "exact" else (grid[1:] + grid[:-1]) / 2
    values = torch.where(largest, _PLAIN_MAXIMUM, draws.choice("x", table, *lanes))
    return values, nudges * (~largest & (case.data == "rounding"))


def _one_lane(name: str, draws: Draws, shape: tuple[int, int]) -> Tensor:
    return draws.integers(name, 0, BLOCK - 1, *shape)[..., None] == torch.arange(BLOCK, device=draws.device)
