"""MXFP8 activations and MXFP4 weights, for each family of data."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeverify.operands.draws import BELL_LEVELS, Draws
from moeverify.operands.routes import Routes
from moeverify.ops._a8w4 import StageCase
from moeverify_references import encode
from moeverify_references.formats import E8M0_BIAS, E8M0_NAN, FORMAT_OF_DTYPE, FloatFormat, power_of_two
from moeverify_references.mx import BLOCK

_DENSE_MOST = 15
# An integer up to 15 is exact in both FP8 flavours after any of these shifts, the lowest as a subnormal.
_LEAST_SHIFT, _MOST_SHIFT = -9, 4
_FP4_ONES, _FP4_WITHOUT_SIGNS = 0x22, 0x77


@dataclass(frozen=True)
class Recipe:
    """How one stage wants its operands."""

    rows: tuple[int, ...]
    outputs: int
    depth: int
    # How much of the depth the sum covers.
    used_depth: int
    # Sparse rows have this many non-zero activations.
    sparse_terms: int
    # Exact products are whole multiples of 2**this; None scales them so that results are about 4.
    exact_exponent: int | None
    # For wide data, the binades from which a token and a block of outputs each take one.
    token_exponents: tuple[int, ...]
    output_exponents: tuple[int, ...]

    @property
    def groups(self) -> int:
        return self.depth // BLOCK


@dataclass(frozen=True)
class _Drawn:
    """Scales are still exponents. Bias is about as large as the products."""

    a: Tensor
    a_exponent: Tensor
    w: Tensor
    w_exponent: Tensor
    bias: Tensor
    quantum: Tensor


def draw_operands(
    case: StageCase, recipe: Recipe, routes: Routes, draws: Draws, fp8: torch.dtype
) -> tuple[dict[str, Tensor], Tensor]:
    """(the operands, for each output a power of two that divides its products, or 0)."""
    fmt = FORMAT_OF_DTYPE[fp8]
    if case.data == "constant":
        drawn = _constant(case, recipe, draws, fmt)
    elif case.is_exact:
        drawn = _exact(case, recipe, draws, fmt)
    elif case.data == "fine":
        exact = _exact(case, replace(recipe, exact_exponent=None), draws, fmt)
        drawn = replace(exact, bias=draws.bell("bias", case.E, recipe.outputs))
    else:
        drawn = _realistic(case, recipe, draws, fmt)
    if case.data == "wide":
        _spread_over_binades(case, recipe, routes, draws, fmt, drawn)
    a_scale, w_scale = ((exponent + E8M0_BIAS).byte() for exponent in (drawn.a_exponent, drawn.w_exponent))
    if case.extra == "scale_extremes" and case.data == "normal":
        a_scale[..., 0], w_scale[..., 0] = 0, 2 * E8M0_BIAS - 12
        a_scale[-1:, ..., 0] = E8M0_NAN
    operands = {"a": drawn.a.view(fp8), "a_scale": a_scale, "w": drawn.w, "w_scale": w_scale}
    if case.bias:
        operands["bias"] = drawn.bias.float()
    return operands, drawn.quantum


def _constant(case: StageCase, recipe: Recipe, draws: Draws, fmt: FloatFormat) -> _Drawn:
    def filled(value: int, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.full(shape, value, dtype=dtype, device=draws.device)

    return _Drawn(
        filled(int(encode(torch.ones(1), fmt)), torch.uint8, *recipe.rows, recipe.depth),
        filled(0, torch.int16, *recipe.rows, recipe.groups),
        filled(_FP4_ONES, torch.uint8, case.E, recipe.outputs, recipe.depth // 2),
        filled(0, torch.int16, case.E, recipe.outputs, recipe.groups),
        filled(1, torch.float32, case.E, recipe.outputs),
        filled(1, torch.float64, recipe.outputs),
    )


def _exact(case: StageCase, recipe: Recipe, draws: Draws, fmt: FloatFormat) -> _Drawn:
    """Scales vary along every axis, but mostly in ways that cancel, so that they cost the sum few bits."""
    period = recipe.used_depth // recipe.sparse_terms
    phase = draws.integers("phase", 0, period - 1, *recipe.rows)[..., None]
    kept = torch.arange(recipe.depth, device=draws.device) % period == phase
    integers = draws.nonzero("a", 2, *recipe.rows, recipe.depth) * kept
    typical_bits = 5
    if case.data == "rounding":
        # Sparse tokens stay among the dense ones: their routes are exact, and only their sum needs rounding.
        integers[::2] = draws.nonzero("dense a", _DENSE_MOST, *recipe.rows, recipe.depth)[::2]
        typical_bits = 6 + recipe.used_depth.bit_length() // 2
    unit = 2 - typical_bits + case.doweight if recipe.exact_exponent is None else recipe.exact_exponent

    shift = draws.integers("a shift", _LEAST_SHIFT, _MOST_SHIFT, *recipe.rows, recipe.groups)
    values = torch.arange(-_DENSE_MOST, _DENSE_MOST + 1)
    codes = encode(power_of_two(torch.arange(_LEAST_SHIFT, _MOST_SHIFT + 1))[:, None] * values, fmt)
    index = (shift - _LEAST_SHIFT).repeat_interleave(BLOCK, dim=-1) * len(values) + integers + _DENSE_MOST
    group = draws.integers("group exponent", -6, 6, recipe.groups)
    output = draws.integers("output exponent", 0, 1, recipe.outputs)
    jitter = draws.integers("w exponent", 0, 1, case.E, recipe.outputs, recipe.groups)
    quantum = power_of_two(unit + output)
    return _Drawn(
        codes.to(draws.device).flatten()[index.int()],
        # FP4 values are multiples of a half.
        unit + 1 - group - shift,
        draws.bytes("w", case.E, recipe.outputs, recipe.depth // 2),
        group + output[:, None] + jitter,
        draws.nonzero("bias", 15, case.E, recipe.outputs) * quantum,
        quantum,
    )


def _realistic(case: StageCase, recipe: Recipe, draws: Draws, fmt: FloatFormat) -> _Drawn:
    """Bell-shaped activations that reach the format's largest value, and products of about 4."""
    bell = (torch.arange(BELL_LEVELS) - BELL_LEVELS // 2).double() * 2.0 ** (fmt.largest_exponent - 8) * 1.125
    w = draws.bytes("w", case.E, recipe.outputs, recipe.depth // 2)
    w_exponent = draws.integers("w exponent", -1, 1, case.E, recipe.outputs, recipe.groups)
    if case.data == "positive":
        bell, w = bell.abs(), w & _FP4_WITHOUT_SIGNS
        # Sums of one sign are all much alike, so the outputs are spread to either side of any clamp.
        w_exponent += draws.integers("output exponent", -1, 4, recipe.outputs)[:, None] - recipe.used_depth.bit_length()
    else:
        w_exponent += 1 - round(math.log2(recipe.used_depth) / 2)
    return _Drawn(
        draws.bell_choice("a", encode(bell, fmt).to(draws.device), *recipe.rows, recipe.depth),
        draws.integers("a exponent", -1, 1, *recipe.rows, recipe.groups) - fmt.largest_exponent,
        w,
        w_exponent,
        draws.bell("bias", case.E, recipe.outputs),
        torch.zeros(recipe.outputs, dtype=torch.float64, device=draws.device),
    )


def _spread_over_binades(
    case: StageCase, recipe: Recipe, routes: Routes, draws: Draws, fmt: FloatFormat, drawn: _Drawn
) -> None:
    """Huge, tiny and all-zero blocks in both operands and in the output, and every finite FP8 code."""
    every_code = torch.tensor([code for code in range(256) if code not in fmt.nan_codes], dtype=torch.uint8)
    drawn.a[::2] = draws.choice("any a", every_code, *recipe.rows, recipe.depth)[::2]
    ordinary = routes.anchors.reshape(-1, *[1] * len(recipe.rows))
    token = draws.choice("token exponent", recipe.token_exponents, case.T).reshape(ordinary.shape)
    group = draws.integers("group exponent", -40, 40, recipe.groups)
    drawn.a_exponent.add_(group + token * ~ordinary)
    output_blocks = math.ceil(recipe.outputs / BLOCK)
    output = draws.choice("output exponent", recipe.output_exponents, output_blocks)
    drawn.w_exponent.add_(output.repeat_interleave(BLOCK)[: recipe.outputs, None] - group)

    zero = draws.one_in("zero block", 6, *recipe.rows, recipe.groups)
    zero |= draws.one_in("zero token", 10, case.T).reshape(ordinary.shape)
    drawn.a.masked_fill_((zero & ~ordinary).repeat_interleave(BLOCK, dim=-1), 0)
    zero = draws.one_in("zero weights", 8, case.E, recipe.outputs, recipe.groups)
    drawn.w.masked_fill_(zero.repeat_interleave(BLOCK // 2, dim=-1), 0)
