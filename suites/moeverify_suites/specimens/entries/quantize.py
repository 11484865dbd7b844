"""The quantisers."""

from moeverify.outcome import Cause
from moeverify_suites.specimens.specimen import Specimen

SPECIMENS = [
    Specimen(
        "faulty.torch_quantize:quantize_rounds_fp4_ties_away",
        "quantize",
        "rounds MXFP4 ties away from zero",
        "rounding and range",
        "quantize:mx_format=mxfp4",
        cause=Cause.TIES_AWAY,
    ),
    Specimen(
        "faulty.torch_quantize:quantize_takes_maximum_in_bf16",
        "quantize",
        "rounds a block's maximum to bf16 before it takes the exponent",
        "rounding and range",
        "quantize:T=48,K=256,dtype=fp32,data=boundary",
        cause=Cause.NARROW_INTERMEDIATE,
    ),
    Specimen(
        "faulty.torch_quantize:quantize_floors_the_maximum",
        "quantize",
        "takes a block's maximum to be at least 1e-10, so that tiny blocks vanish",
        "rounding and range",
        "quantize:data=wide",
        cause=Cause.SCALE_RULE,
    ),
    Specimen(
        "faulty.torch_quantize:quantize_scales_fn_for_240",
        "quantize",
        "uses FNUZ's largest value for FN",
        "number formats",
        "quantize:",
        cause=Cause.SCALE_RULE,
        arch="gfx950",
    ),
    Specimen(
        "faulty.torch_quantize:quantize_writes_negative_zero_in_fnuz",
        "quantize",
        "keeps the sign of a zero in FNUZ, where that code is NaN",
        "number formats",
        "quantize:data=wide",
        cause=Cause.SPECIAL_VALUES,
        arch="gfx942",
    ),
    Specimen(
        "faulty.torch_quantize:quantize_steps_up_at_the_largest_value",
        "quantize",
        "doubles the scale of a block whose maximum would just fit",
        "rounding and range",
        "quantize:T=48,K=256,dtype=fp32,data=boundary",
        cause=Cause.SCALE_RULE,
    ),
    Specimen(
        "sound.torch_steps:quantize_by_casting",
        "quantize",
        "PyTorch; finds scales with frexp and casts to FP8, so that overflow may be NaN",
    ),
]
