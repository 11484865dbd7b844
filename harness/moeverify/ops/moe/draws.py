"""The input and the weights of a layer, for each family of data. In A8W4 they are the same for both FP8 flavours."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.formats.operand import Recipe
from moeverify.ops._stages.draws import StageDraws
from moeverify.ops.moe import MoeCase
from moeverify.ops.stage1.problem import SATURATING_EXPONENT
from moeverify.oracle.expectation import rows_per_piece
from moeverify.product import A8W4
from moeverify.product.draws import Factors
from moeverify.routing.routes import Routes
from moeverify_references import E4M3FN, dequantize
from moeverify_references.formats import E8M0_BIAS, FP32, spacing
from moeverify_references.mx import BLOCK

_EXACT_TERMS = 4
# The output goes with the square of a token's factor, and stays normal in fp32.
_TOKEN_EXPONENTS = (0, 0, 12, 30, -12, -30)
# In sixteenths of FP8's last place. Only a value with an even code comes back from a tie.
_TIE = 8
_NUDGES = (0, -2, 4, _TIE)
_FP8_PRECISION = replace(FP32, mantissa_bits=E4M3FN.mantissa_bits)


def draw_layer(case: MoeCase, routes: Routes, draws: Draws, fp8: torch.dtype) -> tuple[dict[str, Tensor], Tensor]:
    """(the operands, for each output of stage 1 a power of two that divides its products, or 0)."""
    operands, quantum = _in_a8w4(case, routes, draws) if case.formats == A8W4 else _by_recipes(case, draws, fp8)
    if case.bias2:
        shape = (case.E, case.D)
        operands["bias2"] = draws.nonzero("bias2", 15, *shape).float() if case.is_exact else draws.bell("bias2", *shape)
    return operands, quantum


def _by_recipes(case: MoeCase, draws: Draws, fp8: torch.dtype) -> tuple[dict[str, Tensor], Tensor]:
    factors, slots = Factors(case.data, draws, fp8), {slot.name: slot for slot in case.slots}
    operands, quantum = factors.operands([slots[name] for name in ("x", "w1", "bias1") if name in slots])
    # Stage 1's output is about 16.
    depth, kept = case.I - case.inter_dim_pad, None
    if case.data == "exact":  # With few terms in each output, the doubt in each is small.
        period = depth // _EXACT_TERMS
        kept = torch.arange(case.I, device=draws.device) % period == draws.integers(
            "w2 terms", 0, period - 1, case.E, case.D, 1
        )
    exponent = -3 - round(math.log2(depth if kept is None else _EXACT_TERMS) / 2)
    if case.is_exact:
        recipe = Recipe("whole", exponent - 2, most=7, spread=(0, 2), kept=kept)
    else:
        recipe = Recipe("any" if case.data == "wide" else "bell", exponent, spread=(-2, 2), has_odd_scales=True)
    return operands | factors.drawn(slots["w2"], recipe), quantum


def _in_a8w4(case: MoeCase, routes: Routes, draws: Draws) -> tuple[dict[str, Tensor], Tensor]:
    saturates = case.is_exact and case.activation == "silu" and not case.swiglu_limit
    first, quantum = StageDraws(case.stage1(), routes, draws, torch.float8_e4m3fn).operands(
        sparse_terms=2,  # With so few, the product of gate and up is nearly always exact in bf16.
        exact_exponent=SATURATING_EXPONENT if saturates else None,
        token_exponents=_TOKEN_EXPONENTS,
        output_exponents=(-1, 0, 1),
    )
    operands = {"x": _input(case, draws, first["a"], first["a_scale"]), "w1": first["w"], "w1_scale": first["w_scale"]}
    # The exponent brings stage 2's products to about the size of its bias.
    exponent = -round(math.log2(case.I - case.inter_dim_pad) / 2) - (2 * SATURATING_EXPONENT + 6 if saturates else 2)
    operands["w2"] = draws.bytes("w2", case.E, case.D, case.I // 2)
    if case.data == "exact":  # Each output of a route has two terms, so that it is mostly exact in bf16 too.
        kept = draws.integers("w2 terms", 0, (case.I - case.inter_dim_pad) // 2 - 1, case.E, case.D)
        operands["w2"] *= kept[..., None] == torch.arange(case.I // 2, device=draws.device)
    operands["w2_scale"] = (
        draws.integers("w2 exponent", -1, 1, case.E, case.D, case.I // BLOCK) + exponent + E8M0_BIAS
    ).byte()
    if case.bias1:
        operands["bias1"] = first["bias"]
    return operands, quantum


def _input(case: MoeCase, draws: Draws, a: Tensor, a_scale: Tensor) -> Tensor:
    """Stage 1's activations, with low bits added. Exact data is rounded back to what it was."""
    if case.is_exact:
        sixteenths = torch.tensor(_NUDGES if case.data == "rounding" else (0,), dtype=torch.int8)
    else:
        sixteenths = torch.arange(16, dtype=torch.int8)
    nudges = draws.choice("low bits", sixteenths, case.T, case.D)
    slabs = (tensor.split(rows_per_piece(case.D)) for tensor in (a.view(torch.uint8), a_scale, nudges))
    return torch.cat([_nudged(codes, scales, low, case.is_exact) for codes, scales, low in zip(*slabs, strict=True)])


def _nudged(codes: Tensor, scales: Tensor, sixteenths: Tensor, must_round_back: bool) -> Tensor:
    values = dequantize(codes, scales, E4M3FN)
    unit = spacing(values, _FP8_PRECISION) * values.sign()
    if must_round_back:
        sixteenths = sixteenths.masked_fill((sixteenths == _TIE) & (values / unit % 2 == 1), 0)
    return (values + unit * sixteenths / 16).bfloat16()
