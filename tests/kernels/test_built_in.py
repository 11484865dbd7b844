"""What the suites, which check the built-in kernels' results, do not show of them."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from moeverify.child.requests import Extras
from moeverify.child.target import Conditions
from moeverify.ops import op_names, parse_case
from moeverify.runner.checker import Checker
from moeverify.suites import built_in_kernel
from moeverify_kernels import plans

STAGE_CASES = [
    (op, f"{op}:T=70,D=160,I=160,data={data}") for op in ("stage1", "stage2") for data in ("rounding", "wide")
]


@pytest.mark.parametrize(("arch", "path"), [("gfx950", "PATH=scaled"), ("gfx942", "FNUZ=True, PATH=decoded")])
def test_each_fp8_flavour_takes_its_own_path(machine, check, arch, path):
    with closing(Checker(replace(machine, gpus=[]), Conditions(arch))) as checker:
        for op, case_id in STAGE_CASES:
            result = check(f"moe_{op}", case_id, using=checker)
            assert (result.status, result.formats, path in result.launches[0]) == ("passed", arch, True)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["gfx950", "gfx942"])
def test_a_gpu_takes_either_fp8_flavour(machine, check, arch):
    with closing(Checker(machine, Conditions(arch))) as checker:
        for op, case_id in STAGE_CASES:
            result = check(f"moe_{op}", case_id, using=checker)
            assert (result.status, result.formats) == ("passed", arch)


@pytest.mark.parametrize("routing", ["uniform", "skewed", "dropped", "offrank", "empty"])
def test_a_tile_of_two_sort_blocks_tells_their_experts_apart(checker, routing):
    case = parse_case(f"dgrad:T=70,E=5,N=40,K=72,routing={routing},data=exact,block_size_m=16,tail=wild")
    result = checker.replay(checker.describe("moe_dgrad"), case, extras=Extras(config='{"block_m": 32}'))
    assert (result.status, "BLOCK_M=32" in result.launches[0]) == ("passed", True)


@pytest.mark.parametrize("sort_block", [16, 32, 64, 128])
def test_every_candidate_of_a_stage_is_fitted_to_hoppers_shared_memory(sort_block):
    for config in [*plans.stage_candidates(parse_case("stage2:")), {"block_n": 64, "block_k": 512, "sweep": 28}]:
        assert plans.hopper_programs(plans.fitted_to_hopper(plans.hopper_stage_plan(sort_block, 512).under(config)))


@pytest.mark.gpu
@pytest.mark.parametrize("op", op_names())
def test_none_waits_for_the_device(check, op):
    result = check(built_in_kernel(op), f"{op}:sequence=graph")
    assert (result.status, result.notes) == ("passed", [])


@pytest.mark.gpu
def test_a_kernel_that_cannot_be_captured_is_only_reported(check):
    result = check("plain:sound", "wgrad:sequence=graph")
    assert result.status == "passed"
    assert "cannot be captured" in result.notes[0]
    assert check("plain:sound", "wgrad:").status == "passed"


def test_plans_need_neither_torch_nor_triton():
    script = f"import sys; sys.path = {sys.path}; import moeverify_kernels.plans; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "moeverify_kernels.plans" in modules
    assert not {"torch", "triton", "moeverify"} & set(modules)


@pytest.mark.parametrize(
    ("config", "buffers"), [({}, 4), ({"num_stages": 5}, 4), ({"block_n": 128, "num_stages": 5}, 5)]
)
def test_wgrads_ring_is_cut_to_hoppers_shared_memory(config, buffers):
    plan = plans.wgrad_plan(64, 2, "cuda", on_hopper=True).under(config)
    assert plans.wgrad_fitted_to_hopper(plan).num_stages == buffers
