"""The sound kernels."""

from moeverify_suites.specimens.specimen import Specimen

SPECIMENS = [
    Specimen(
        "sound.torch_kernels:wgrad_gates_in_fp32",
        "wgrad",
        "PyTorch on topk_ids, with no rounding but the last; accepts every harsher input",
    ),
    Specimen(
        "sound.torch_kernels:wgrad_rounds_gate_and_splits_k",
        "wgrad",
        "PyTorch; rounds the gate and the gated operand, and adds three partial sums, last first",
    ),
    Specimen(
        "sound.torch_kernels:wgrad_gates_input_from_packed_ids",
        "wgrad",
        "PyTorch on the packed layout; gates and rounds input, and returns a transposed view",
    ),
    Specimen(
        "sound.triton_kernels:wgrad_one_program_per_tile",
        "wgrad",
        "Triton on the aligned layout; rounds the gate and the gated operand; deterministic",
    ),
    Specimen(
        "sound.triton_kernels:wgrad_autotuned_fp32_atomics",
        "wgrad",
        "Triton; autotuned, with split-K by sort block through fp32 atomics",
    ),
    Specimen(
        "sound.triton_kernels:wgrad_declares_narrow_atomics",
        "wgrad",
        "Triton; adds each sort block atomically in the output dtype, and declares it",
    ),
    Specimen(
        "sound.torch_kernels:stage1_library_functions",
        "stage1",
        "PyTorch on topk_ids; goes from fp32 straight to MXFP8; accepts every harsher input",
    ),
    Specimen(
        "sound.torch_kernels:stage1_bf16_before_mxfp8",
        "stage1",
        "PyTorch; split-K, sigmoid through exp2, tanh through sigmoid, and bf16 before MXFP8",
    ),
    Specimen(
        "sound.torch_kernels:stage1_bf16_from_aligned_ids",
        "stage1",
        "PyTorch on the aligned layout; names few options and returns bf16",
    ),
    Specimen(
        "sound.triton_kernels:stage1_bf16_dot_to_mxfp8",
        "stage1",
        "Triton on the packed layout; scales first, multiplies in bf16 and returns MXFP8",
    ),
    Specimen(
        "sound.triton_kernels:stage1_fp8_dot_to_bf16",
        "stage1",
        "Triton; multiplies FP8 blocks of 32, scales each product and returns bf16",
    ),
    Specimen(
        "sound.torch_kernels:stage2_routes_in_fp32",
        "stage2",
        "PyTorch on topk_ids, with no rounding but the last; accepts every harsher input",
    ),
    Specimen(
        "sound.torch_kernels:stage2_routes_in_bf16_with_split_k",
        "stage2",
        "PyTorch; split-K, gates the bias separately, and rounds each route to bf16",
    ),
    Specimen(
        "sound.torch_kernels:stage2_declares_bf16_sums",
        "stage2",
        "PyTorch; adds a token's routes in bf16, and declares it",
    ),
    Specimen(
        "sound.torch_kernels:stage2_refuses_strided_and_ragged",
        "stage2",
        "PyTorch; refuses views, and sizes that are not multiples of its tiles",
    ),
    Specimen(
        "sound.triton_kernels:stage2_declares_configs",
        "stage2",
        "Triton on the packed layout; bf16 routes and then a reduction, under two declared tilings",
    ),
    Specimen(
        "sound.triton_kernels:stage2_fp8_dot_with_fp32_atomics",
        "stage2",
        "Triton; multiplies FP8 blocks of 32, scales each product and adds routes by fp32 atomics",
    ),
    Specimen(
        "sound.torch_steps:align_in_descending_order",
        "align",
        "PyTorch; puts an expert's routes last first, and leaves the tails unwritten",
    ),
    Specimen(
        "sound.torch_steps:sort_with_unwritten_tails",
        "sort",
        "PyTorch; leaves all three arrays unwritten from the padded total on",
    ),
    Specimen(
        "sound.torch_steps:quantize_by_casting",
        "quantize",
        "PyTorch; finds scales with frexp and casts to FP8, so that overflow may be NaN",
    ),
    Specimen(
        "sound.torch_steps:moe_with_bf16_between_stages",
        "moe",
        "PyTorch; rounds to bf16 before MXFP8 and after each route, and returns only the output",
    ),
    Specimen(
        "sound.torch_modes:stage2_in_every_mode",
        "stage2",
        "PyTorch on the packed layout; every output mode, sorted rows and an expert mask",
    ),
    Specimen(
        "sound.torch_modes:stage2_from_preshuffled_operands",
        "stage2",
        "PyTorch; declares shuffled weights and scales, and tiled activation scales",
    ),
    Specimen(
        "sound.torch_modes:reduce_last_slot_first",
        "reduce",
        "PyTorch; is not told the ids, and adds the last slot first",
    ),
]
