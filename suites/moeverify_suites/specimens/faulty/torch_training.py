"""PyTorch kernels for training, each with one fault."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

import moeverify
from moeverify_references import Activation
from moeverify_suites.specimens.bases.groups import groups_of_ids
from moeverify_suites.specimens.bases.torch_formats import TorchQuantizer
from moeverify_suites.specimens.bases.torch_layouts import TorchSort
from moeverify_suites.specimens.bases.torch_training import (
    GroupedWgrad,
    PaddedWgrad,
    TrainingLayer,
    fused_activation,
    with_gradient_of,
)

_in_blocks = moeverify.kernel("wgrad", operand_formats=[("fp8.128x1", "fp8.128x1")], pinned={"block_size_m": 128})
_in_mx = moeverify.kernel("wgrad", operand_formats=[("mxe5m2", "mxfp8")], pinned={"block_size_m": 128})
_gathering = moeverify.kernel("wgrad", sorted_operands=["grad"])
_layer = moeverify.kernel("backward")

wgrad_finds_scales_without_the_groups_start = _in_blocks(PaddedWgrad(scale_rows=lambda start, rows: rows - start))
wgrad_keeps_one_mx_scale_for_a_tile = _in_mx(PaddedWgrad(scale_rows=lambda start, rows: rows // 128 * 128))
wgrad_rounds_token_block_scales = _in_blocks(PaddedWgrad(scales=lambda scales: scales.bfloat16().float()))
wgrad_ends_its_last_group_with_the_buffer = _in_blocks(
    PaddedWgrad(spans=lambda starts, rows: list(pairwise([*starts[:-1], rows])))
)
wgrad_skips_idle_groups = _gathering(GroupedWgrad(allocate=Tensor.new_empty))
wgrad_leaves_its_bias_gradient_ungated = _gathering(GroupedWgrad(bias_sum=lambda rows, gates: rows.sum(0)))


def _with_constant_sigmoid(activation: Activation, g: Tensor, u: Tensor) -> Tensor:
    wide = g.float()
    return (activation.ramp(wide) * activation.switch(wide).detach() * activation.up(u.float())).to(g.dtype)


def _through_the_clamps(activation: Activation, g: Tensor, u: Tensor) -> Tensor:
    g = with_gradient_of(g.clamp(max=activation.limit), g)
    u = with_gradient_of(u.clamp(-activation.limit, activation.limit), u)
    return fused_activation(activation, g, u)


def _low_dw2(x: Tensor, w1: Tensor, w2: Tensor, gates: Tensor) -> tuple[Tensor, ...]:
    return x, w1, with_gradient_of(w2, 0.98 * w2.float()).to(w2.dtype), gates


layer_omits_the_sigmoids_derivative = _layer(TrainingLayer(activate=_with_constant_sigmoid))
layer_passes_gradients_through_its_clamps = _layer(TrainingLayer(activate=_through_the_clamps))
layer_gates_only_its_forward_pass = _layer(
    TrainingLayer(gate=lambda y, gates: with_gradient_of(y * gates, y + y.detach() * gates))
)
layer_takes_dgates_from_gated_routes = _layer(
    TrainingLayer(gate=lambda y, gates: with_gradient_of(y * gates, y * gates.detach() + (y * gates).detach() * gates))
)
layer_detaches_its_gates = _layer(TrainingLayer(gate=lambda y, gates: y * gates.detach()))
layer_has_dw2_two_percent_low = _layer(TrainingLayer(read=_low_dw2))
layer_trains_expert_0_on_dropped_routes = _layer(
    TrainingLayer(groups=lambda topk_ids, experts: groups_of_ids(topk_ids.clamp(min=0), experts))
)


def _gate_grad(grad: Tensor, route_out: Tensor, topk_ids: Tensor, terms: int = 1, is_narrow: bool = False) -> Tensor:
    used = grad.shape[1] // terms * terms
    products = grad[:, None, :used].float() * route_out[..., :used].float()
    return (products.to(grad.dtype).float() if is_narrow else products).sum(2).masked_fill(topk_ids < 0, 0)


gate_grad_floors_its_tiles = partial(_gate_grad, terms=32)
gate_grad_rounds_each_product = partial(_gate_grad, is_narrow=True)


def gate_grad_multiplies_dropped_rows_by_zero(grad: Tensor, route_out: Tensor, topk_ids: Tensor) -> Tensor:
    return (grad[:, None].float() * route_out.float()).sum(2) * (topk_ids >= 0)


def reduce_gates_by_the_first_slot(route_out: Tensor, topk_weights: Tensor) -> Tensor:
    return (route_out * topk_weights[:, :1, None]).sum(1).bfloat16()


def activation_swaps_gate_and_up(z: Tensor) -> Tensor:
    up, gate = z.float().tensor_split(2, 1)
    return (torch.nn.functional.silu(gate) * up).to(z.dtype)


def activation_rounds_before_its_product(z: Tensor) -> Tensor:
    gate, up = z.tensor_split(2, 1)
    return torch.nn.functional.silu(gate) * up


@moeverify.kernel("activation", operand_formats=[("bf16", "fp8.1x128")])
def activation_scales_for_the_other_fp8(z: Tensor, a_format: str, fnuz: bool) -> tuple[Tensor, Tensor]:
    quantizer = TorchQuantizer(scale=lambda amax, largest: amax / (448 if fnuz else 240))
    return quantizer(Activation()(*z.float().tensor_split(2, 1)), a_format, fnuz)


def sort_ignores_num_local_tokens(
    topk_ids: Tensor, topk_weights: Tensor, num_experts: int, num_local_tokens: Tensor | None
) -> tuple[Tensor, ...]:
    return TorchSort()(topk_ids, topk_weights, num_experts)
