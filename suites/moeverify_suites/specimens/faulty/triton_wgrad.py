"""Faulty wgrad kernels in Triton."""

import torch
import triton
from torch import Tensor

from moeverify_suites.specimens.bases.triton_wgrad import TritonWgrad, span_per_block, split_by_block, wgrad_tiles

wgrad_32_bit_row_offsets = TritonWgrad({"FAULT": "32-bit row offsets"})
wgrad_32_bit_output_offsets = TritonWgrad({"FAULT": "32-bit output offsets"})
wgrad_multiplies_padding_by_zero = TritonWgrad({"FAULT": "loads padding"})
wgrad_knows_one_sentinel = TritonWgrad({"FAULT": "one sentinel"})
wgrad_reads_into_next_block = TritonWgrad({"FAULT": "whole row tiles"})
wgrad_skips_empty_experts = TritonWgrad({"FAULT": "skips empty experts"})
wgrad_ignores_column_stride = TritonWgrad({"FAULT": "unit column stride"})
wgrad_misses_tiles_of_last_group = TritonWgrad({"FAULT": "full last group"})
wgrad_stores_one_row_too_many = TritonWgrad({"FAULT": "one row too many"})

wgrad_assumes_no_spare_blocks = split_by_block(constants={"FAULT": "assumes an expert"})
wgrad_adds_without_atomics = split_by_block(constants={"FAULT": "plain read-modify-write"})
wgrad_adds_to_dirty_memory = split_by_block(allocate=lambda like, shape: like.new_empty(shape, dtype=torch.float32))


def _one_block_more(block_experts: Tensor, total: Tensor, block: int, num_experts: int) -> Tensor:
    return span_per_block(block_experts, total + 1, block, num_experts)


def _off_rank_as_first(block_experts: Tensor, total: Tensor, block: int, num_experts: int) -> Tensor:
    return span_per_block(block_experts.clamp(min=0), total, block, num_experts)


wgrad_runs_block_past_total = split_by_block(spans=_one_block_more)
wgrad_gives_off_rank_blocks_to_first = split_by_block(spans=_off_rank_as_first)

_CONFIGS = [triton.Config({"BLOCK_N": n, "BLOCK_K": k}) for n in (64, 128) for k in (64, 128)]
# Its row tile is right for every sort block but the smallest.
_BAD_CONFIG = triton.Config({"BLOCK_N": 64, "BLOCK_K": 64, "ROWS": 32, "FAULT": "whole row tiles"})

wgrad_autotunes_without_reset = split_by_block(kernel=triton.autotune(_CONFIGS, key=["N", "K"])(wgrad_tiles))
wgrad_has_one_bad_autotune_config = TritonWgrad(
    kernel=triton.autotune([*_CONFIGS, _BAD_CONFIG], key=["N", "K"])(wgrad_tiles)
)
