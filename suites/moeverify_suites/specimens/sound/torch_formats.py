"""Sound PyTorch kernels in the operand formats, routing forms and conventions that a kernel may declare."""

from functools import partial

import torch
from torch import Tensor

import moeverify
from moeverify_references import Activation
from moeverify_suites.specimens.bases.torch_formats import FLOATS, Stored, TorchGemm, TorchQuantizer, block_of

_OPT_INS = ["large_ids", "duplicate_ids"]
_EVERY_KIND = [
    *((name, name) for name in (*FLOATS, "fp8.tensor", "int8.row", "nvfp4")),
    ("fp8.1x128", "fp8.128x128"),
    ("e5m2.32x32", "fp8.row"),
    ("mxfp4", "mxfp8"),
    ("bf16", "uint4.1x32.zp"),
    ("fp16", "uint8.1x64"),
]
_OF_STAGES = [("fp16", "uint4.1x32.zp"), ("fp8.1x128", "fp8.128x128"), ("int8.row", "int8.row")]

# Whole results in fp32 would not fit a GPU for the very largest cases.
_kernel = partial(moeverify.kernel, supports=lambda case: case.cost().output_bytes < 1 << 29)

gemm_decodes_to_fp32 = _kernel(
    "gemm", operand_formats=_EVERY_KIND, promises=["one_rounding", "fp32_sums"], accepts=_OPT_INS
)(TorchGemm())


def _scaled_after_each_step(step: int, a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor) -> Tensor:
    total = a.new_zeros((len(a), len(w)))
    for first in range(0, a.shape[1], step):
        sums = a[:, first : first + step] @ w[:, first : first + step].T
        total += sums * a_scales[:, first, None] * w_scales[:, first]
    return total


@_kernel("gemm", operand_formats=[("fp8.1x64", "e5m2.64x64"), ("int8.tensor", "int8.row")], out_holds="addend")
def gemm_adds_grouped_rows(
    a: Tensor,
    a_scale: Tensor,
    a_format: str,
    w: Tensor,
    w_scale: Tensor,
    w_format: str,
    group_sizes: Tensor,
    row_weights: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    doweight: bool = False,
) -> None:
    experts = torch.arange(len(w), device=w.device).repeat_interleave(group_sizes)[:, None]
    gemm, used = TorchGemm(product=partial(_scaled_after_each_step, block_of(a_format)[1])), len(experts)
    rows = Stored(a_format, a[:used], a_scale[: max(1, used)])
    y = gemm.by_route(rows, Stored(w_format, w, w_scale), experts, row_weights[:used] if doweight else None, bias)
    out[:used] += y[:, 0].to(out.dtype)


@_kernel("gemm", operand_formats=[("bf16", "nvfp4"), ("fp16", "uint4.1x64"), ("bf16", "int8.row")], out_dtype="fp32")
def gemm_rounds_weights_for_slabs(
    a: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_global_scale: Tensor | None,
    w_format: str,
    expert_num_tokens: Tensor,
    out: Tensor,
) -> None:
    for expert, count in enumerate(expert_num_tokens.tolist()):
        if count:
            weights = Stored(w_format, w, w_scale, None, w_global_scale).of_expert(expert).decoded().to(a.dtype)
            out[expert, :count] = a[expert, :count].float() @ weights.float().T


def _quantized(x: Tensor, a_format: str, fnuz: bool, quantizer: TorchQuantizer) -> Stored:
    """Its tensors keep the leading axes of x."""
    if a_format in FLOATS:
        return Stored(a_format, x.to(FLOATS[a_format]))
    values, scales = quantizer(x.flatten(0, -2), a_format, fnuz)
    if not a_format.endswith("tensor"):
        scales = scales.view(*x.shape[:-1], scales.shape[1])
    return Stored(a_format, values.view(*x.shape[:-1], values.shape[1]), scales)


@_kernel(
    "stage1",
    operand_formats=_OF_STAGES,
    gate_and_up="alternating",
    bias_at="before_gate",
    gate_at="after_activation",
    rounds_before_activation=True,
)
def stage1_follows_other_conventions(
    a: Tensor,
    a_scale: Tensor | None,
    a_format: str,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor | None,
    w_format: str,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str,
    swiglu_limit: float | None,
    bias: Tensor | None,
    doweight: bool,
    requantize: bool,
) -> Tensor | tuple[Tensor, Tensor | None]:
    dtype = FLOATS.get(a_format, torch.bfloat16)
    z = TorchGemm().by_route(Stored(a_format, a, a_scale), Stored(w_format, w, w_scale, w_zero), topk_ids, None, bias)
    z = z.to(dtype).float()
    h = Activation(activation, swiglu_limit)(z[..., 0::2], z[..., 1::2]) * (topk_weights[..., None] if doweight else 1)
    if not requantize:
        return h.to(dtype)
    stored = _quantized(h, a_format, a.dtype == torch.float8_e4m3fnuz, TorchQuantizer())
    return stored.values, stored.scale


@_kernel("stage1", operand_formats=[("bf16", "bf16")], pinned={"glu": False, "activation": ["relu2", "gelu_tanh"]})
def stage1_has_no_up_rows(a: Tensor, w: Tensor, topk_ids: Tensor, activation: str) -> Tensor:
    z = TorchGemm().by_route(Stored("bf16", a), Stored("bf16", w), topk_ids)
    return (z.relu().square() if activation == "relu2" else torch.nn.functional.gelu(z, approximate="tanh")).to(a.dtype)


@_kernel("stage2", operand_formats=[*_OF_STAGES, ("fp8.tensor", "fp8.tensor")], leaves_unwritten=True)
def stage2_maps_experts_and_skips_idle_tokens(
    a: Tensor,
    a_scale: Tensor | None,
    a_format: str,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor | None,
    w_format: str,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor,
    out: Tensor,
    bias: Tensor | None,
    doweight: bool,
    inter_dim_pad: int,
) -> None:
    ids = torch.where((topk_ids >= 0) & (topk_ids < len(expert_map)), expert_map[topk_ids % len(expert_map)], -1)
    operands = Stored(a_format, a, a_scale), Stored(w_format, w, w_scale, w_zero)
    y = TorchGemm().by_route(*operands, ids, topk_weights if doweight else None, bias, True, inter_dim_pad)
    is_served = (ids >= 0).any(1)
    out[is_served] = y.to(out.dtype).float().sum(1)[is_served].to(out.dtype)


@_kernel(
    "moe",
    operand_formats=[("bf16", "bf16"), *_OF_STAGES, ("fp8.tensor", "fp8.tensor"), ("mxfp4", "mxfp4")],
    rounds_before_activation=True,
)
def layer_in_any_format(
    x: Tensor,
    a_format: str,
    w1: Tensor,
    w1_scale: Tensor | None,
    w1_zero: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor | None,
    w2_zero: Tensor | None,
    w_format: str,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str,
    bias1: Tensor | None,
    bias2: Tensor | None,
    fnuz: bool,
    intermediates: bool,
) -> Tensor | tuple[Tensor | None, ...]:
    gemm, a = TorchGemm(), _quantized(x, a_format, fnuz, TorchQuantizer())
    z = gemm.by_route(a, Stored(w_format, w1, w1_scale, w1_zero), topk_ids, None, bias1).to(x.dtype).float()
    h = _quantized(Activation(activation)(*z.chunk(2, -1)).to(x.dtype), a_format, fnuz, TorchQuantizer())
    y = gemm.by_route(h, Stored(w_format, w2, w2_scale, w2_zero), topk_ids, topk_weights, bias2, True)
    out = y.to(x.dtype).float().sum(1).to(x.dtype)
    return (out, a.values, a.scale, h.values, h.scale) if intermediates else out


quantize_divides = _kernel(
    "quantize",
    operand_formats=[("bf16", "fp8.1x128"), ("fp32", "e5m2.32x32"), ("fp16", "int8.tensor"), ("bf16", "nvfp4")],
)(TorchQuantizer())
quantize_multiplies_above_a_floor = _kernel(
    "quantize", operand_formats=[("bf16", "int8.row"), ("fp32", "fp8.1x64")], scale_floor=1e-10
)(
    TorchQuantizer(
        scale=lambda amax, largest: amax.clamp(min=1e-10) * (1 / largest),
        scaled=lambda x, scales: x * scales.reciprocal(),
    )
)
