"""MXFP8 activations and MXFP4 weights, for each family of data. The stages' other formats are drawn by recipes.

Each family gives elements and the exponents of their scales. Scales should vary along every axis, so that a misread one
shows, but a sum has few bits to spare. So most of the variation cancels: what a block of the activations gains, the
block of weights that it meets loses. Every draw here is part of generator 1, and must not change.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from moeverify.cases.draws import BELL_LEVELS, Draws
from moeverify.formats import MX_BLOCK
from moeverify.ops._stages import StageCase
from moeverify.product import A8W4
from moeverify.product.draws import Factors
from moeverify.routing.routes import Routes
from moeverify_references import encode
from moeverify_references.formats import E8M0_BIAS, E8M0_NAN, FORMAT_OF_DTYPE, power_of_two

_DENSE_MOST = 15
# An integer up to 15 is exact in both FP8 flavours after any of these shifts, the lowest as a subnormal.
_LEAST_SHIFT, _MOST_SHIFT = -9, 4
_FP4_ONES, _FP4_WITHOUT_SIGNS = 0x22, 0x77


@dataclass(frozen=True)
class _Unscaled:
    """Elements as codes, and scales still as exponents. The bias is about as large as the products."""

    a: Tensor
    a_exponent: Tensor
    w: Tensor
    w_exponent: Tensor
    bias: Tensor
    quantum: Tensor


class StageDraws:
    """`a` is [*rows, depth] and `w` is [E, outputs, depth]. Each row of either has `blocks` scales."""

    def __init__(self, case: StageCase, routes: Routes, draws: Draws, fp8: torch.dtype) -> None:
        self.case, self.routes, self.draws, self.fp8, self.fmt = case, routes, draws, fp8, FORMAT_OF_DTYPE[fp8]
        a, w, *_ = case.slots
        self.rows, self.outputs, self.depth, self.used_depth = a.shape[:-1], w.shape[1], a.shape[-1], a.used_width
        self.blocks = self.depth // MX_BLOCK

    def operands(
        self,
        sparse_terms: int,
        exact_exponent: int | None,
        token_exponents: tuple[int, ...],
        output_exponents: tuple[int, ...],
    ) -> tuple[dict[str, Tensor], Tensor]:
        """(the operands, for each output a power of two that divides its products, or 0).

        sparse_terms: how many activations of a sparse row are not zero.
        exact_exponent: exact products are whole multiples of 2**this. None scales them so that results are about 4.
        token_exponents, output_exponents: for wide data, a token and a block of outputs each take one of these.
        """
        case = self.case
        if case.formats != A8W4:
            # Such an exponent would overflow fp16, or what stage 1 makes of it.
            exponent = exact_exponent if case.plain_format != "fp16" and case.is_exact else None
            return Factors(case.data, self.draws, self.fp8, exponent).operands(case.slots[:-1])
        if case.data == "constant":
            drawn = self._constant()
        elif case.is_exact:
            drawn = self._exact(sparse_terms, exact_exponent)
        elif case.data == "fine":
            drawn = replace(self._exact(sparse_terms, None), bias=self.draws.bell("bias", case.E, self.outputs))
        else:
            drawn = self._realistic()
        if case.data == "wide":
            self._spread_over_binades(drawn, token_exponents, output_exponents)
        a_scale, w_scale = ((exponent + E8M0_BIAS).byte() for exponent in (drawn.a_exponent, drawn.w_exponent))
        if case.extra == "scale_extremes" and case.data == "normal":
            a_scale[..., 0], w_scale[..., 0] = 0, 2 * E8M0_BIAS - 12
            a_scale[-1:, ..., 0] = E8M0_NAN
        operands = {"a": drawn.a.view(self.fp8), "a_scale": a_scale, "w": drawn.w, "w_scale": w_scale}
        if case.bias:
            operands["bias"] = drawn.bias.float()
        return operands, drawn.quantum

    def _constant(self) -> _Unscaled:
        """All ones, so that the answer is a count."""
        full = partial(torch.full, device=self.draws.device)
        return _Unscaled(
            a=full((*self.rows, self.depth), int(encode(torch.ones(1), self.fmt)), dtype=torch.uint8),
            a_exponent=full((*self.rows, self.blocks), 0, dtype=torch.int16),
            w=full((self.case.E, self.outputs, self.depth // 2), _FP4_ONES, dtype=torch.uint8),
            w_exponent=full((self.case.E, self.outputs, self.blocks), 0, dtype=torch.int16),
            bias=full((self.case.E, self.outputs), 1, dtype=torch.float32),
            quantum=full((self.outputs,), 1, dtype=torch.float64),
        )

    def _exact(self, sparse_terms: int, exponent: int | None) -> _Unscaled:
        """Activations are small integers, and weights any FP4 values."""
        case, draws = self.case, self.draws
        period = self.used_depth // sparse_terms
        phase = draws.integers("phase", 0, period - 1, *self.rows)[..., None]
        kept = torch.arange(self.depth, device=draws.device) % period == phase
        integers, typical_bits = draws.nonzero("a", 2, *self.rows, self.depth) * kept, 5
        if case.data == "rounding":
            # Sparse tokens stay among the dense ones: their routes are exact, and only their sum needs rounding.
            integers[::2] = draws.nonzero("dense a", _DENSE_MOST, *self.rows, self.depth)[::2]
            typical_bits = 6 + self.used_depth.bit_length() // 2
        unit = 2 - typical_bits + case.doweight if exponent is None else exponent

        # Each block's codes are shifted to a binade of their own, and its scale shifts them back.
        shift = draws.integers("a shift", _LEAST_SHIFT, _MOST_SHIFT, *self.rows, self.blocks)
        values = torch.arange(-_DENSE_MOST, _DENSE_MOST + 1)
        codes = encode(power_of_two(torch.arange(_LEAST_SHIFT, _MOST_SHIFT + 1))[:, None] * values, self.fmt)
        index = (shift - _LEAST_SHIFT).repeat_interleave(MX_BLOCK, dim=-1) * len(values) + integers + _DENSE_MOST
        cancelling = self._cancelling_exponents(6)
        output = draws.integers("output exponent", 0, 1, self.outputs)
        jitter = draws.integers("w exponent", 0, 1, case.E, self.outputs, self.blocks)
        quantum = power_of_two(unit + output)
        return _Unscaled(
            a=codes.to(draws.device).flatten()[index.int()],
            a_exponent=unit + 1 - cancelling - shift,  # One more, since FP4 values are multiples of a half.
            w=draws.bytes("w", case.E, self.outputs, self.depth // 2),
            w_exponent=cancelling + output[:, None] + jitter,
            bias=draws.nonzero("bias", 15, case.E, self.outputs) * quantum,
            quantum=quantum,
        )

    def _realistic(self) -> _Unscaled:
        """Bell-shaped activations that reach the format's largest value, and products of about 4."""
        case, draws, top = self.case, self.draws, self.fmt.largest_exponent
        bell = (torch.arange(BELL_LEVELS) - BELL_LEVELS // 2).double() * 2.0 ** (top - 8) * 1.125
        w = draws.bytes("w", case.E, self.outputs, self.depth // 2)
        w_exponent = draws.integers("w exponent", -1, 1, case.E, self.outputs, self.blocks)
        if case.data == "positive":
            bell, w = bell.abs(), w & _FP4_WITHOUT_SIGNS
            # Sums of one sign are all much alike, so the outputs are spread to either side of any clamp.
            w_exponent += draws.integers("output exponent", -1, 4, self.outputs)[:, None] - self.used_depth.bit_length()
        else:
            w_exponent += 1 - round(math.log2(self.used_depth) / 2)
        return _Unscaled(
            a=draws.bell_choice("a", encode(bell, self.fmt).to(draws.device), *self.rows, self.depth),
            a_exponent=draws.integers("a exponent", -1, 1, *self.rows, self.blocks) - top,
            w=w,
            w_exponent=w_exponent,
            bias=draws.bell("bias", case.E, self.outputs),
            quantum=torch.zeros(self.outputs, dtype=torch.float64, device=draws.device),
        )

    def _spread_over_binades(
        self, drawn: _Unscaled, token_exponents: tuple[int, ...], output_exponents: tuple[int, ...]
    ) -> None:
        """Huge, tiny and all-zero blocks in both operands and in the output, and every finite FP8 code."""
        case, draws = self.case, self.draws
        every_code = torch.tensor([code for code in range(256) if code not in self.fmt.nan_codes], dtype=torch.uint8)
        drawn.a[::2] = draws.choice("any a", every_code, *self.rows, self.depth)[::2]
        is_anchor = self.routes.anchors.reshape(-1, *[1] * len(self.rows))
        token = draws.choice("token exponent", token_exponents, case.T).reshape(is_anchor.shape)
        cancelling = self._cancelling_exponents(40)
        drawn.a_exponent.add_(cancelling + token * ~is_anchor)
        output = draws.choice("output exponent", output_exponents, math.ceil(self.outputs / MX_BLOCK))
        drawn.w_exponent.add_(output.repeat_interleave(MX_BLOCK)[: self.outputs, None] - cancelling)

        zero = draws.one_in("zero block", 6, *self.rows, self.blocks)
        zero |= draws.one_in("zero token", 10, case.T).reshape(is_anchor.shape)
        drawn.a.masked_fill_((zero & ~is_anchor).repeat_interleave(MX_BLOCK, dim=-1), 0)
        zero = draws.one_in("zero weights", 8, case.E, self.outputs, self.blocks)
        drawn.w.masked_fill_(zero.repeat_interleave(MX_BLOCK // 2, dim=-1), 0)

    def _cancelling_exponents(self, reach: int) -> Tensor:
        """One for each block."""
        return self.draws.integers("group exponent", -reach, reach, self.blocks)
