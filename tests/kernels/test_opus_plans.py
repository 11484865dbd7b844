import dataclasses

import pytest

from moeverify_kernels.opus_plans import PLANS_BY_NAME, STAGE1_PLANS, STAGE2_PLANS, Stage1Plan, Stage2Plan, opus_plan

FIRST = "opus_moe1_afp8_wfp4_bf16_"
SECOND = "opus_moe2_afp8_wfp4_"
PAIR = opus_plan(f"{FIRST}t32x384_pair_kw7_m3")
SPLIT = opus_plan(f"{FIRST}t64x384_gs_qgb3_aff64")
ROUTE_OUT = opus_plan(f"{SECOND}fp8_t64x256x256_sbm128_rbn3072")


def test_every_instance_has_one_id_and_two_spellings():
    assert [plan.kernel_id for plan in STAGE2_PLANS] == list(range(2000, 2019))
    assert [plan.kernel_id for plan in STAGE1_PLANS] == sorted({*range(1000, 1023)} - {1006, 1012})
    assert len(PLANS_BY_NAME) == 2 * (19 + 21)
    for plan in STAGE1_PLANS:
        assert opus_plan(plan.name) is opus_plan(f"{plan.name}_fp8") is plan
    for plan in STAGE2_PLANS:
        name = plan.name.replace("moe2_", "moe2_layout_")
        assert opus_plan(name) == dataclasses.replace(plan, name=name, sorted_rows=True) != plan
        assert (plan.reduce_width is None) == (plan.out_mode == "atomic")


def test_the_launch_derives_from_the_name():
    assert Stage2Plan(ROUTE_OUT.name, 2010, "fp8", 64, 256, 256, 128, 3072, False) == ROUTE_OUT
    assert Stage1Plan(PAIR.name, 1004, 32, 384, model_dim_step=1792, inter_dim_step=32) == PAIR
    small = opus_plan(f"{SECOND}bf16_t32x256x256_sbm32_small")
    assert (small.out_mode, small.reduce_width) == ("bf16", 7168)
    with pytest.raises(dataclasses.FrozenInstanceError):
        small.sort_block_m = 64


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        (f"{SECOND}fp8_t64x256x256_sbm32_cache_b3_rbn3072", "_cache_b3_rbn3072', which has sort_block_m 64, not 32$"),
        (f"{SECOND}fp8_t32x256x256_sbm32_small", "which has out_mode bf16, not fp8$"),
        (f"{SECOND}fp8_t32x256x256_sbm32_occ4", "which has reduce_width 2240, not none$"),
        ("opus_moe2_layout_afp8_wfp4_bf16_t32x256x256_sbm32", "'opus_moe2_layout_.* has flags small, not none$"),
        (f"{FIRST}t16x256_gs_qgb2_fp8", r"_gs_qgb2_fp8', which has block_m (64|128), not 16$"),
        (ROUTE_OUT.name.replace("moe2", "moe"), f"The nearest is '{ROUTE_OUT.name}'$"),
        ("", "The nearest is 'opus_"),
    ],
)
def test_an_unknown_name_is_refused_with_the_nearest(name, hint):
    with pytest.raises(ValueError, match=hint):
        opus_plan(name)


@pytest.mark.parametrize(
    ("plan", "dimensions", "objection"),
    [
        (PAIR, (7168, 96), None),
        (PAIR, (4096, 96), "model_dim must be a positive multiple of 1792, not 4096"),
        (SPLIT, (256, 512), "inter_dim must be a positive multiple of 192, not 512"),
        (SPLIT, (256, 512, 128), None),
        (SPLIT, (256, 400, 16), "inter_dim must be a positive multiple of 32, not 400"),
        (SPLIT, (7168, 3072, 0, 384), "the weights must take less than 4 GiB, not 7.9"),
        (ROUTE_OUT, (256, 384), None),
        (ROUTE_OUT, (128, 256), "model_dim must be a positive multiple of 256, not 128"),
        (ROUTE_OUT, (256, 128), "inter_dim must be at least 256, not 128"),
        (ROUTE_OUT, (256, 512, 64), "inter_dim less its padding must be a positive multiple of 128, not 448"),
        (ROUTE_OUT, (256, 512, -128), "inter_dim_pad must not be negative, as -128 is"),
    ],
)
def test_a_plan_says_why_dimensions_are_illegal(plan, dimensions, objection):
    assert plan.objections(*dimensions) == [objection] * bool(objection)
