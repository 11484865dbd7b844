"""Sound PyTorch kernels for training: grouped and quantised gradients, whole layers, and what surrounds them."""

from functools import partial

import torch
from torch import Tensor

import moeverify
from moeverify_references import Activation
from moeverify_suites.specimens.bases.groups import groups_of_ids
from moeverify_suites.specimens.bases.torch_formats import FLOATS, Stored, TorchQuantizer
from moeverify_suites.specimens.bases.torch_layouts import TorchSort
from moeverify_suites.specimens.bases.torch_router import TorchRouter
from moeverify_suites.specimens.bases.torch_training import (
    GroupedWgrad,
    PaddedWgrad,
    TrainingLayer,
    eager_activation,
    summed_down,
)

# Whole tensors in fp32 would not fit a GPU for the very largest cases.
_kernel = partial(
    moeverify.kernel, supports=lambda case: case.cost().output_bytes + case.cost().scratch_bytes < 1 << 30
)
_MIXED = [("e5m2.row", "fp8.1x128"), ("mxe5m2", "mxfp8"), ("bf16", "fp8.tensor"), ("int8.32x32", "int8.column")]

wgrad_sums_padded_groups = _kernel(
    "wgrad", operand_formats=[("fp8.128x1", "e5m2.128x1"), ("mxfp8", "mxe5m2"), ("fp8.column", "fp8.tensor")]
)(PaddedWgrad())
wgrad_gathers_only_its_input = _kernel("wgrad", sorted_operands=["grad"], index_dtype="int64")(GroupedWgrad())


@_kernel("wgrad", operand_formats=_MIXED, accepts=["large_ids", "duplicate_ids"])
def wgrad_decodes_to_bf16(
    grad: Tensor,
    grad_scale: Tensor | None,
    a_format: str,
    input: Tensor,
    input_scale: Tensor,
    w_format: str,
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    bias_grad: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    left = Stored(summed_down(a_format), grad, grad_scale).decoded()
    right = Stored(summed_down(w_format), input, input_scale).decoded()
    # Without gates, most of these formats could go straight into a matrix instruction, so they may not be rounded.
    is_gated = bool((topk_weights != 1).any())
    narrow = (lambda rows: rows.bfloat16().float()) if is_gated else Tensor.float
    dw = left.new_zeros((num_experts, left.shape[1], right.shape[1]))
    db = dw.new_zeros(dw.shape[:2])
    for expert, routes in groups_of_ids(topk_ids, num_experts):
        tokens = routes // topk_ids.shape[1]
        gated = narrow(narrow(left[tokens]) * topk_weights.flatten()[routes, None])
        dw[expert], db[expert] = gated.T @ narrow(right[tokens]), gated.sum(0)
    return (dw.bfloat16(), db.bfloat16()) if bias_grad else dw.bfloat16()


@_kernel("dgrad", operand_formats=[*_MIXED[1:], ("e5m2.1x128", "fp8.128x128")], out_holds="addend", out_dtype="fp32")
def dgrad_adds_in_any_format(
    grad: Tensor,
    grad_scale: Tensor | None,
    a_format: str,
    weight: Tensor,
    weight_scale: Tensor,
    w_format: str,
    topk_ids: Tensor,
    topk_weights: Tensor,
    out: Tensor,
) -> None:
    rows, weights = Stored(a_format, grad, grad_scale).decoded(), Stored(summed_down(w_format), weight, weight_scale)
    for expert, routes in groups_of_ids(topk_ids, len(weight)):
        tokens = routes // topk_ids.shape[1]
        out[tokens] += rows[tokens] @ weights.of_expert(expert).decoded() * topk_weights.flatten()[routes, None]


_layer = partial(_kernel, "backward", accepts=["large_ids", "duplicate_ids"])
layer_stores_each_intermediate = _layer()(TrainingLayer())
layer_is_eager_and_rounds_its_gates = _layer(pinned={"activation": ["silu", "gelu"]})(
    TrainingLayer(activate=eager_activation, gate=lambda y, gates: y * gates.to(y.dtype))
)
layer_rounds_inside_its_swiglu = _layer(pinned={"activation": "swiglu"}, extra_roundings=1)(
    TrainingLayer(activate=eager_activation)
)

router_lists_its_best_expert_last = _kernel("router")(
    TorchRouter(
        sigmoid=lambda logits: 0.5 * torch.tanh(0.5 * logits) + 0.5,
        # Of equal experts it takes the highest id.
        choose=lambda choice, top_k: choice.argsort(dim=1, stable=True)[:, choice.shape[1] - top_k :],
    )
)


@_kernel("router", out_dtype="input", rounds_scores=True)
def router_works_in_the_logits_dtype(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    gates, ids = logits.softmax(1).topk(top_k)
    return gates, ids.short()


@_kernel("gate_grad", out_dtype="input")
def gate_grad_takes_sorted_rows(grad: Tensor, route_out: Tensor, group_ends: Tensor) -> Tensor:
    return (grad.float() * route_out.float()).sum(1).to(grad.dtype)


@_kernel("reduce", pinned={"out_mode": "bf16"})
def reduce_rounds_each_gated_route(
    route_out: Tensor, topk_weights: Tensor, scatter_index: Tensor, num_local_tokens: Tensor | None
) -> Tensor:
    out = route_out.new_empty((len(topk_weights), route_out.shape[1]))
    used = len(out) if num_local_tokens is None else int(num_local_tokens)
    rows = scatter_index.view(topk_weights.shape)[:used]
    gated = (route_out[rows] * topk_weights[:used, :, None]).bfloat16()
    out[:used] = gated.masked_fill(rows[..., None] < 0, 0).float().sum(1)
    return out


@_kernel(
    "activation", operand_formats=[("bf16", "mxfp8"), ("fp16", "fp8.1x128"), ("fp32", "int8.row"), ("bf16", "bf16")]
)
def activation_quantizes_its_result(
    z: Tensor, a_format: str, fnuz: bool, activation: str, swiglu_limit: float | None
) -> Tensor | tuple[Tensor, Tensor]:
    h = Activation(activation, swiglu_limit)(*z.float().tensor_split(2, 1)).to(z.dtype)
    return h if a_format in FLOATS else TorchQuantizer()(h, a_format, fnuz)


def sort_stops_at_its_local_tokens(
    topk_ids: Tensor, topk_weights: Tensor, num_experts: int, num_local_tokens: Tensor | None
) -> tuple[Tensor, ...]:
    used = len(topk_ids) if num_local_tokens is None else int(num_local_tokens)
    *arrays, counts = TorchSort()(topk_ids[:used], topk_weights[:used], num_experts)
    spare = (len(topk_ids) - used) * topk_ids.shape[1]
    return *(torch.nn.functional.pad(array, (0, spare)) for array in arrays), counts
