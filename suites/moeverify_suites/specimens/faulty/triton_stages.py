"""Faulty kernels of both stages in Triton."""

from contextlib import AbstractContextManager, nullcontext

import torch

import moeverify
from moeverify_suites.specimens.bases.triton_stages import Tiling, TritonStage1, TritonStage2

stage1_weights_wrap_at_4_gib = TritonStage1(Tiling(fault="weights wrap at 4 GiB"))
stage1_32_bit_output_offsets = TritonStage1(Tiling(fault="32-bit output offsets"))
stage1_stores_padding_rows = TritonStage1(Tiling(fault="stores padding rows"))
stage1_finds_up_rows_by_unpadded_width = TritonStage1(Tiling(fault="up follows width"))
stage1_bounds_scale_stores_in_elements = TritonStage1(Tiling(fault="bounds scales in elements"))
stage1_loads_scale_tail_unmasked = TritonStage1(Tiling(fault="unmasked scale tail"))
stage1_assumes_two_k_tiles = TritonStage1(Tiling(block_k=64, fault="assumes two K tiles"))
stage1_swaps_nibbles = TritonStage1(Tiling(fault="swaps nibbles"))
stage1_decodes_to_fp16 = TritonStage1(Tiling(fault="decodes to fp16"))

stage2_32_bit_scale_offsets = TritonStage2(Tiling(fault="32-bit scale offsets"))
stage2_32_bit_workspace_offsets = TritonStage2(Tiling(fault="32-bit workspace offsets"))
stage2_puts_blocks_on_grid_axis_y = TritonStage2(Tiling(fault="rows on grid axis y"))
stage2_sums_padded_columns = TritonStage2(Tiling(fault="sums padded columns"))
stage2_sums_dropped_slots = TritonStage2(Tiling(fault="sums dropped slots"))
stage2_sums_eight_slots_at_most = TritonStage2(Tiling(fault="eight slots"))
stage2_drops_k_tail = TritonStage2(Tiling(fault="drops the K tail"))
stage2_reads_fnuz_as_fn = TritonStage2(Tiling(fault="reads FNUZ as FN"))

stage2_has_one_bad_declared_config = moeverify.kernel(
    configs=[Tiling(), Tiling(block_k=256, fault="drops the K tail"), Tiling(rows=32)]
)(TritonStage2())


def _default_stream() -> AbstractContextManager[object]:
    return torch.cuda.stream(torch.cuda.default_stream()) if torch.cuda.is_available() else nullcontext()


stage2_reduces_on_default_stream = TritonStage2(reduce_stream=_default_stream)
