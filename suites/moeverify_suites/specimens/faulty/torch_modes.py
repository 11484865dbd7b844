"""PyTorch kernels with faulty output modes, reduces, row orders or layouts."""

from functools import reduce

import torch
from torch import Tensor

import moeverify
from moeverify_references import E4M3FN, encode
from moeverify_references.formats import BF16
from moeverify_references.mx import scale_codes
from moeverify_references.route_out import decode_route_out, route_scale_codes, split_route_out
from moeverify_suites.specimens.bases.roundings import toward_zero
from moeverify_suites.specimens.bases.torch_modes import TorchModes, TorchReduce, group_maxima
from moeverify_suites.specimens.bases.torch_preshuffled import LAYOUTS, TorchPreshuffled


def _scales_of_blocks_of_32(rows: Tensor) -> Tensor:
    maxima = group_maxima(rows)
    padded = torch.nn.functional.pad(maxima, (0, -maxima.shape[-1] % 4))
    return route_scale_codes(group_maxima(padded, 4).repeat_interleave(4, -1)[:, : maxima.shape[-1]])


def _with_a_scale_for_32(buffer: Tensor) -> Tensor:
    codes, scales = split_route_out(buffer)
    return decode_route_out(torch.cat((codes, scales[..., torch.arange(scales.shape[-1]) // 4]), -1))


stage2_scales_route_out_by_32 = TorchModes(scales=_scales_of_blocks_of_32)
stage2_scales_route_out_by_round_up = TorchModes(scales=lambda rows: scale_codes(group_maxima(rows), E4M3FN))
stage2_truncates_route_out = TorchModes(to_fp8=lambda scaled: encode(toward_zero(scaled, E4M3FN), E4M3FN))
stage2_adds_atomically_to_dirty_memory = TorchModes(start=Tensor.new_empty)
stage2_truncates_atomic_sums = TorchModes(add_atomically=lambda out, y: toward_zero(out.double() + y, BF16).bfloat16())
stage2_takes_sorted_rows_for_routes = TorchModes(row_of=lambda rows, routes: routes.clamp(max=rows.max()))
stage2_reduces_other_ranks_routes = TorchModes(is_held=lambda ids, mask: ids >= 0)
stage2_swaps_halves_of_scale_tiles = moeverify.kernel(layouts=LAYOUTS)(
    TorchPreshuffled(misread=lambda table: table.view(-1, 2).flip(1).view(table.shape))
)

reduce_adds_in_bf16 = TorchReduce(add=lambda rows: reduce(torch.add, rows.bfloat16().unbind(1)))
reduce_reads_a_scale_for_32 = TorchReduce(decode=_with_a_scale_for_32)
reduce_sums_sixteen_slots_at_most = TorchReduce(add=lambda rows: rows[:, :16].sum(1))
