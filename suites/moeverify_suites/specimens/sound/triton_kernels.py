"""Sound kernels in Triton."""

import triton
from torch import Tensor

import moeverify
from moeverify_suites.specimens.bases.triton_stages import Tiling, TritonStage1, TritonStage2
from moeverify_suites.specimens.bases.triton_wgrad import TritonWgrad, split_by_block, wgrad_tiles

_ANY_IDS = ["large_ids", "duplicate_ids"]
_FP8_BLOCKS = Tiling(block_k=32, scales_after=True)

wgrad_one_program_per_tile = moeverify.kernel(deterministic=True, accepts=_ANY_IDS)(
    TritonWgrad({"BLOCK_K": 128, "ROWS": 32, "ROUNDS_GATE": True})
)
wgrad_autotuned_fp32_atomics = split_by_block(
    kernel=triton.autotune(
        [triton.Config({"BLOCK_N": size, "BLOCK_K": size}) for size in (64, 128)], key=["N", "K"], reset_to_zero=["dw"]
    )(wgrad_tiles)
)
wgrad_declares_narrow_atomics = moeverify.kernel(accumulate="output")(split_by_block(allocate=Tensor.new_zeros))

stage1_bf16_dot_to_mxfp8 = moeverify.kernel(deterministic=True, accepts=_ANY_IDS)(TritonStage1())
stage1_fp8_dot_to_bf16 = TritonStage1(_FP8_BLOCKS, mx_output=False)

stage2_declares_configs = moeverify.kernel(
    deterministic=True, accepts=_ANY_IDS, configs=[Tiling(columns=128), Tiling(rows=32, block_k=256)]
)(TritonStage2())
stage2_fp8_dot_with_fp32_atomics = TritonStage2(_FP8_BLOCKS, atomic=True)
