"""The layers."""

from moeverify.outcome import Cause
from moeverify_suites.specimens.specimen import Specimen

SPECIMENS = [
    Specimen(
        "faulty.torch_layer:moe_truncates_its_input",
        "moe",
        "truncates the input to MXFP8",
        "rounding and range",
        "moe:data=rounding",
        cause=Cause.TRUNCATION,
    ),
    Specimen(
        "faulty.torch_layer:moe_swaps_gate_and_up",
        "moe",
        "takes the first half of W1 for the up projection",
        "gating and epilogue",
        "moe:data=exact",
        cause=Cause.GATE_AND_UP,
    ),
    Specimen(
        "faulty.torch_layer:moe_gates_in_both_stages",
        "moe",
        "applies the gates in stage 2 although stage 1 has",
        "gating and epilogue",
        "moe:doweight_stage1=1",
        cause=Cause.GATES_TWICE,
    ),
    Specimen(
        "faulty.torch_layer:moe_sums_unwritten_padding",
        "moe",
        "sums in stage 2 the padded columns that stage 1 never wrote",
        "sentinels and padding",
        "moe:inter_dim_pad=32",
        cause=Cause.READS_POISON,
    ),
    Specimen(
        "faulty.torch_layer:moe_rounds_scales_down_between_stages",
        "moe",
        "requantises by the OCP rule; hands back its intermediates",
        "rounding and range",
        "moe:",
        cause=Cause.SCALE_RULE,
    ),
    Specimen(
        "faulty.torch_layer:moe_adds_bias_outside_gate",
        "moe",
        "adds stage 2's bias after the gate; hands back its intermediates",
        "gating and epilogue",
        "moe:bias2=1",
        cause=Cause.WRONG_BIAS,
    ),
    Specimen(
        "sound.torch_steps:moe_with_bf16_between_stages",
        "moe",
        "PyTorch; rounds to bf16 before MXFP8 and after each route, and returns only the output",
    ),
]
