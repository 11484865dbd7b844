"""Every op that multiplies, on grouped rows with int8 weights, and the same with faults planted."""

from functools import partial

import torch

import moeverify
import moeverify_references as ref
from moeverify_references.formats import FORMAT_OF_DTYPE

FOR_STAGES = {"operand_formats": [("mxfp8", "int8.row")]}
FOR_GRADIENTS = {"operand_formats": [("bf16", "int8.row"), ("fp32", "int8.row")]}


def groups(group_sizes, fault):
    ends = group_sizes.cumsum(0).tolist()
    if fault == "late":
        ends = [min(end + 1, ends[-1]) if end else 0 for end in ends]
    return enumerate(map(slice, [0, *ends], ends))


def scaled(values, scales, fault):
    return values.float() * (scales.roll(-1, -2) if fault == "scales" else scales)


def product(rows, weights, group_sizes, fault):
    out = rows.new_empty((len(rows), weights.shape[2]))
    for expert, group in groups(group_sizes, fault):
        out[group] = rows[group] @ weights[expert]
    return out


def decoded(a, a_scale):
    return ref.dequantize(a, a_scale, FORMAT_OF_DTYPE[a.dtype]).float()


def quantized(values, fp8):
    codes, scales = ref.quantize(values.nan_to_num(), FORMAT_OF_DTYPE[fp8])
    return codes.view(fp8), scales


@moeverify.kernel("wgrad", **FOR_GRADIENTS)
def wgrad(grad, input, input_scale, group_sizes, row_weights, fault=None):
    gated, input = grad.float() * row_weights[:, None], input.float() * (1 if fault == "scales" else input_scale)
    return torch.stack([gated[group].T @ input[group] for _, group in groups(group_sizes, fault)]).to(grad.dtype)


@moeverify.kernel("dgrad", **FOR_GRADIENTS)
def dgrad(grad, weight, weight_scale, group_sizes, row_weights, fault=None):
    rows = product(grad.float(), scaled(weight, weight_scale, fault), group_sizes, fault)
    return (rows * row_weights[:, None]).to(grad.dtype)


@moeverify.kernel("stage1", **FOR_STAGES)
def stage1(a, a_scale, w, w_scale, group_sizes, fault=None):
    gate, up = product(decoded(a, a_scale), scaled(w, w_scale, fault).mT, group_sizes, fault).chunk(2, 1)
    return quantized(torch.nn.functional.silu(gate) * up, a.dtype)


@moeverify.kernel("stage2", **FOR_STAGES)
def stage2(a, a_scale, w, w_scale, group_sizes, row_weights, inter_dim_pad=0, fault=None):
    depth = a.shape[1] - inter_dim_pad
    rows = product(decoded(a, a_scale)[:, :depth], scaled(w, w_scale, fault)[..., :depth].mT, group_sizes, fault)
    return (rows * row_weights[:, None]).bfloat16()


@moeverify.kernel("moe", **FOR_STAGES)
def moe(x, w1, w1_scale, w2, w2_scale, group_sizes, row_weights, fnuz, intermediates, fault=None):
    a = quantized(x, torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn)
    h = stage1(*a, w1, w1_scale, group_sizes, fault if fault == "late" else None)
    out = stage2(*h, w2, w2_scale, group_sizes, row_weights, fault=fault)
    return (out, *a, *h) if intermediates else out


@moeverify.kernel("stage2", **FOR_STAGES)
def stage2_on_tokens(a, a_scale, w, w_scale, topk_ids, topk_weights):
    """The new format without the new form, so that it sums a token's routes."""
    routes = torch.einsum("tji,tjdi->tjd", decoded(a, a_scale), scaled(w, w_scale, None)[topk_ids.long()])
    return (routes * topk_weights[..., None]).masked_fill(topk_ids[..., None] < 0, 0).sum(1).bfloat16()


_KEPT = {}


@moeverify.kernel("dgrad", **FOR_GRADIENTS)
def dgrad_reusing_its_output(grad, weight, weight_scale, group_sizes, row_weights):
    result = dgrad(grad, weight, weight_scale, group_sizes, row_weights)
    return _KEPT.setdefault(result.shape, result).copy_(result)


for sound in (wgrad, dgrad, stage1, stage2, moe):
    for planted in ("scales", "late"):
        globals()[f"{sound.__name__}_{planted}"] = partial(sound, fault=planted)
