"""What a kernel declares changes how it is judged, and what it does not declare is still blamed."""

import pytest

import moeverify
from moeverify.errors import UsageError
from moeverify.records.kernel_info import KernelInfo
from moeverify.suites import suite_cases


def test_an_assertion_refuses_a_case_only_if_that_is_declared(check):
    blamed = check("declaring:asserts_a_limit", "gemm:K=40")
    assert (blamed.status, "declare refuses_with=[AssertionError]" in blamed.message) == ("error", True)
    assert [check("declaring:refuses_by_asserting", f"gemm:K={k}").status for k in (40, 64)] == [
        "unsupported",
        "passed",
    ]
    assert check("declaring:asserts_on_the_device", "gemm:").status == "error"


def test_a_launcher_finds_a_gpu_where_there_is_none(check, cpu_checker):
    assert check("declaring:needs_a_gpu", "gemm:", using=cpu_checker).status == "passed"


def test_an_operand_that_reaches_no_launch_is_remarked_on(check):
    (note,) = check("declaring:copies_its_weights", "gemm:").notes
    assert note.startswith("`w` reached no Triton launch")
    assert check("moe_gemm", "gemm:").notes == []


@pytest.mark.parametrize(
    ("name", "passes"), [("returns_and_leaves_out_alone", False), ("adds_to_junk", False), ("adds_to_zeros", True)]
)
def test_the_callers_buffer_is_what_is_judged(check, name, passes):
    status = check(f"declaring:{name}", "gemm:").status
    assert (status == "passed", status.is_failure) == (passes, not passes)


def test_a_released_kernel_keeps_the_defaults_of_newer_arguments(check):
    assert check("declaring:released_with_an_optional_out", "wgrad:").status == "passed"


def test_a_tile_config_reaches_the_kernel(check):
    results = [check("declaring:floors_its_tiles", f"gemm:K=96,tile_config=BLOCK_SIZE_K:{k}") for k in (32, 64)]
    assert [(result.status, result.cause) for result in results] == [("passed", None), ("mismatch", "K tail dropped")]


@pytest.mark.parametrize("fields", ["data=rounding,order=shuffled", "routing=dropped", "T=0"])
def test_gather_and_scatter_indices_undo_each_other(check, fields):
    assert (
        check("declaring:gathers_and_scatters", f"gemm:a_format=int8.row,w_format=int8.row,{fields}").status == "passed"
    )


def test_dropped_routes_may_lead_only_if_that_is_declared(check):
    blamed = check("declaring:aligns_dropped_routes_first", "align:routing=dropped")
    assert (blamed.status, 'dropped_routes="first"' in blamed.message) == ("mismatch", True)
    assert check("declaring:declares_dropped_routes_first", "align:routing=dropped").status == "passed"


def test_a_pinned_option_keeps_the_suite_and_is_not_called_untested():
    plain = KernelInfo("k", ["a", "a_scale", "w", "w_scale", "topk_ids"])
    pinned = KernelInfo("k", plain.parameters, pinned={"activation": ["swiglu"]})
    smoke = suite_cases("smoke", "stage1")
    assert {case.activation for case in pinned.fitted(smoke)} == {"swiglu"}
    assert len(pinned.fitted(smoke)) == len(plain.fitted(smoke))
    untested = pinned.caveats("stage1")[0]
    assert ("swiglu_limit" in untested, "situ_beta" in untested, "activation" in untested) == (True, False, False)


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"operand_formats": [("fp8", "fp8")]}, "unknown format 'fp8'"),
        ({"operand_formats": [("bf16", "int8.row.zp")]}, "only unsigned elements"),
        ({"operand_formats": ("bf16", "bf16")}, "must be a pair"),
        ({"refuses_with": [Exception]}, "narrower than RuntimeError"),
        ({"out_holds": "zero"}, "Did you mean 'zeros'"),
        ({"scale_floor": -1.0}, "a positive number"),
        ({"promises": ["one_rounding"], "extra_roundings": 1}, "cannot declare more roundings"),
    ],
)
def test_a_bad_declaration_names_its_cause(stated, cause):
    with pytest.raises(UsageError, match=cause):
        moeverify.kernel(**stated)(lambda a, w: None)
