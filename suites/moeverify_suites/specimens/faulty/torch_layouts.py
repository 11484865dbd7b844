"""PyTorch kernels that make a faulty routing layout."""

from torch import Tensor

from moeverify_suites.specimens.bases.groups import Groups, groups_of_ids
from moeverify_suites.specimens.bases.torch_layouts import TorchAlign, TorchSort


def _wrapping_negative_ids(topk_ids: Tensor, num_experts: int) -> Groups:
    return groups_of_ids(topk_ids % num_experts, num_experts)


def _read_as_contiguous(topk_ids: Tensor, num_experts: int) -> Groups:
    return groups_of_ids(topk_ids.as_strided(topk_ids.shape, (topk_ids.shape[1], 1)), num_experts)


def _cursor_lost_every_256(routes: Tensor) -> Tensor:
    """Two routes take the same rank, as when a cursor is read before another wave has stored it."""
    routes = routes.clone()
    routes[256::256] = routes[255:-1:256].clone()
    return routes


align_scans_512_experts = TorchAlign(groups=lambda topk_ids, experts: groups_of_ids(topk_ids, min(experts, 512)))
align_sends_dropped_routes_to_last_expert = TorchAlign(groups=_wrapping_negative_ids)
align_leaves_padding_unwritten = TorchAlign(writes_sentinels=False)
align_pads_full_blocks = TorchAlign(padded=lambda count, block: (count // block + 1) * block)
align_ignores_row_stride = TorchAlign(groups=_read_as_contiguous)
align_repeats_a_route_between_chunks = TorchAlign(order=_cursor_lost_every_256)

sort_gives_global_expert_ids = TorchSort(local_ids=lambda mask: mask.new_ones(len(mask)).cumsum(0) - 1)
sort_keeps_16_bits_of_a_token = TorchSort(pack=lambda token, slot: slot << 24 | token & 0xFFFF)
sort_leaves_padding_weights_unwritten = TorchSort(zeroes_padding=False)
sort_rounds_gates_to_bf16 = TorchSort(gates=lambda weights, token, slot: weights[token, slot].bfloat16())
sort_places_routes_in_any_order = TorchSort(order=lambda routes: routes.roll(len(routes) // 64))
