from itertools import product

import pytest
from triton_release import RELEASE

from moeverify.architectures import ARCHITECTURES
from moeverify.compile.planning import telling_cases
from moeverify.ops import case_type, op_names
from moeverify.outcome import Status
from moeverify.suites import built_in_kernel

pytestmark = pytest.mark.skipif(RELEASE < (3, 8), reason="registers and LDS are held to Triton 3.8 and later")


# Each architecture, and each kernel that multiplies, is built once in the quick tests.
QUICK = {("gfx942", "dgrad"), ("gfx950", "stage1"), ("gfx950", "stage2"), ("gfx1250", "quantize"), ("sm_90", "wgrad")}


@pytest.mark.parametrize(
    ("arch", "op"),
    [
        pytest.param(*pair, marks=[] if pair in QUICK else pytest.mark.long)
        for pair in product(ARCHITECTURES, op_names())
    ],
)
def test_a_built_in_kernel_builds_within_lds_without_spills_and_on_matrix_cores(builder, arch, op):
    is_a_product = len(case_type(op).dimensions()) > 1
    kernel = builder.describe(built_in_kernel(op), [arch])
    results = [builder.build(kernel, case, arch) for case in telling_cases({op: kernel})]
    assert {(result.status, result.message) for result in results} == {(Status.PASSED, "")}
    assert [(result.case, build) for result in results for build in result.builds if build.flags] == []
    for result in results:
        instructions = {name for build in result.builds for name in build.matrix_instructions}
        assert bool(instructions) == is_a_product
        if arch == "gfx950" and "mxfp8" in case_type(op)().formats:
            assert all(name.startswith("v_mfma_scale_") for name in instructions)
