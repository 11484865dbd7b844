"""The input and the weights of a layer, for each family of data. They are the same for both FP8 flavours."""

import math

import torch
from torch import Tensor

from moeverify.operands.draws import Draws
from moeverify.operands.routes import Routes
from moeverify.ops._a8w4.operands import Recipe, draw_operands
from moeverify.ops.moe import MoeCase
from moeverify.verdict.expectation import rows_per_piece
from moeverify_references import E4M3FN, dequantize
from moeverify_references.formats import E8M0_BIAS, spacing
from moeverify_references.mx import BLOCK

# Even under the least gate, a pre-activation is then 0 or beyond 40, where silu is exact.
_SATURATING_EXPONENT = 8
# The output goes with the square of a token's factor, and stays normal in fp32.
_TOKEN_EXPONENTS = (0, 0, 12, 30, -12, -30)
# In units of the last place of FP8, and then how far a value with an even code may go.
_NUDGES = (0.0, -0.125, 0.25, 0.5)


def draw_layer(case: MoeCase, routes: Routes, draws: Draws) -> tuple[dict[str, Tensor], Tensor]:
    """(the operands, for each output of stage 1 a power of two that divides its products, or 0)."""
    saturates = case.is_exact and case.activation == "silu" and not case.swiglu_limit
    recipe = Recipe(
        rows=(case.T,),
        outputs=2 * case.I,
        depth=case.D,
        used_depth=case.D,
        # With so few terms, the product of gate and up is nearly always exact in bf16.
        sparse_terms=2,
        exact_exponent=_SATURATING_EXPONENT if saturates else None,
        token_exponents=_TOKEN_EXPONENTS,
        output_exponents=(-1, 0, 1),
    )
    first, quantum = draw_operands(case.stage1(), recipe, routes, draws, torch.float8_e4m3fn)
    operands = {"x": _input(case, draws, first["a"], first["a_scale"]), "w1": first["w"], "w1_scale": first["w_scale"]}
    # The exponent brings stage 2's products to about the size of its bias.
    exponent = -round(math.log2(case.I - case.inter_dim_pad) / 2) - (2 * _SATURATING_EXPONENT + 6 if saturates else 2)
    operands["w2"] = draws.bytes("w2", case.E, case.D, case.I // 2)
    operands["w2_scale"] = (
        draws.integers("w2 exponent", -1, 1, case.E, case.D, case.I // BLOCK) + exponent + E8M0_BIAS
    ).byte()
    if case.bias1:
        operands["bias1"] = first["bias"]
    if case.bias2:
        shape = (case.E, case.D)
        operands["bias2"] = draws.nonzero("bias2", 15, *shape).float() if case.is_exact else draws.bell("bias2", *shape)
    return operands, quantum


def _input(case: MoeCase, draws: Draws, a: Tensor, a_scale: Tensor) -> Tensor:
    """Stage 1's activations, with the low bits of bf16 added. Exact data is rounded back to what it was."""
    step = rows_per_piece(case.D)
    parts = []
    for index, (codes, scales) in enumerate(zip(a.view(torch.uint8).split(step), a_scale.split(step), strict=True)):
        values = dequantize(codes, scales, E4M3FN)
        # The last place of a normal FP8 number, whatever the scale.
        unit = spacing(values * 2.0**200, E4M3FN) * 2.0**-200 * values.sign()
        if case.data == "rounding":
            nudges = draws.choice(f"nudge {index}", _NUDGES, *values.shape)
            is_odd = values / unit % 2 == 1
            values = values + unit * nudges.masked_fill(is_odd & (nudges == _NUDGES[-1]), 0)
        elif not case.is_exact:
            values = values + unit * draws.integers(f"low bits {index}", 0, 15, *values.shape) / 16
        parts.append(values.bfloat16())
    return torch.cat(parts)
