"""Stage 2's plans, output modes, expert masks and declared layouts."""

import itertools
from pathlib import Path

import pytest
import torch

from moeverify import kernel, verify
from moeverify.architectures import IEEE
from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.ops.problem import draw_problem
from moeverify.ops.stage2.problem import ROUTE_OUT
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.output import Output
from moeverify.oracle.requantized import maybe_requantized
from moeverify.oracle.summation import Numerics
from moeverify.records.kernel_info import KernelInfo
from moeverify.runner.selection import Selection
from moeverify.suites import suite_cases
from moeverify_kernels import moe_stage2
from moeverify_kernels.opus_plans import STAGE1_PLANS, STAGE2_PLANS, opus_plan
from moeverify_references import sort_routes, stage2
from moeverify_references.formats import BF16
from moeverify_references.route_out import add_atomically, decode_route_out, encode_route_out
from moeverify_references.stages import stage2_routes

STAND_IN = Path(__file__).parents[1] / "subjects" / "stand_in"
FP8 = "opus_moe2_layout_afp8_wfp4_fp8_t64x256x256_sbm128_rbn3072"
ATOMIC = "opus_moe2_afp8_wfp4_atomic_t16x64x256_sbm16_cache_b3_ws2"
FIRST = "opus_moe1_afp8_wfp4_bf16_t32x256_gs_qgb4"
TABLE = f"""token,model_dim,inter_dim,expert,topk,block_m,kernelName1,kernelName2
4,256,256,3,2,128,flydsl_moe1,{FP8}
4,256,256,3,2,32,{FIRST}_fp8,flydsl_moe2
"""


def draw(case_id):
    problem = draw_problem(parse_case(case_id), torch.device("cpu"), torch.float8_e4m3fn)
    return problem, {
        **problem.operands,
        "topk_ids": problem.routes.topk_ids,
        "topk_weights": problem.routes.topk_weights,
    }


def complaint(problem, values):
    numerics = Numerics(IEEE, tf32=False)
    form = problem.output_form(())
    return problem.judge(Output(values.bfloat16()), form, lambda: problem.expected(numerics), numerics).complaint


def test_a_plan_decides_the_sort_block_the_mode_and_the_row_order():
    case = parse_case(f"stage2:D=256,I=256,plan={FP8.upper()}")
    assert (case.block_size_m, case.out_mode, case.sorted_rows, case.plan) == (128, "fp8", True, FP8)
    assert parse_case(case.id) == case
    assert parse_case(f"stage1:D=256,I=128,plan={FIRST}_fp8").plan == FIRST


@pytest.mark.parametrize(
    ("case_id", "words"),
    [
        (f"stage2:D=256,I=256,plan={FP8},block_size_m=64", "block_size_m=128, which cannot be changed to 64"),
        (f"stage2:D=256,I=256,plan={ATOMIC},out_mode=bf16", "out_mode=atomic"),
        (
            f"stage2:D=256,I=256,plan={FP8.replace('sbm128', 'sbm32')}",
            "sort_block_m 128, not 32|sort_block_m 64, not 32",
        ),
        (f"stage2:D=256,I=256,plan={FP8},bias=1", "it has no bias"),
        (f"stage2:D=128,I=256,plan={FP8}", "model_dim must be a positive multiple of 256"),
        (f"stage2:plan={FIRST}", "a kernel of stage 1"),
        (f"stage1:D=256,I=128,plan={FIRST},activation=gelu", "it has no gelu"),
        (f"reduce:plan={ATOMIC}", "has no reduce"),
        ("stage2:out_mode=atomic,reduce=0", "no buffer of routes"),
        ("stage2:out_mode=fp8,D=12", "multiple of 8"),
    ],
)
def test_a_case_that_disagrees_with_its_plan_or_mode_is_refused(case_id, words):
    with pytest.raises(UsageError, match=words):
        parse_case(case_id)


@pytest.mark.parametrize("override", [{"block_size_m": 32}, {"out_mode": "bf16"}, {"sorted_rows": True}])
def test_nothing_overrides_a_plan_at_launch(override):
    problem, given = draw("stage2:T=2,D=64,I=256")
    routing = sort_routes(given.pop("topk_ids"), given.pop("topk_weights"), 4, 16)
    with pytest.raises(ValueError, match=f"{ATOMIC} has {next(iter(override))}="):
        moe_stage2(*given.values(), problem.routes.topk_ids, *routing, plan=ATOMIC, **override)


@pytest.mark.parametrize(("op", "plans"), [("stage1", STAGE1_PLANS), ("stage2", STAGE2_PLANS)])
def test_the_default_suite_runs_every_plan(op, plans):
    launched = {opus_plan(case.plan).kernel_id for case in suite_cases("standard", op) if case.plan}
    assert launched == {plan.kernel_id for plan in plans}


def test_each_mode_has_a_bound_of_its_own():
    def outputs(given):
        routes = stage2_routes(**given)
        in_fp8 = decode_route_out(encode_route_out(routes)).sum(1)
        return {"bf16": routes.bfloat16().double().sum(1), "atomic": add_atomically(routes), "fp8": in_fp8}

    passes = {}
    for mode in ("bf16", "atomic", "fp8"):
        problem, given = draw(f"stage2:T=40,E=8,top_k=6,I=32,out_mode={mode}")
        passes[mode] = {name for name, values in outputs(given).items() if not complaint(problem, values)}
        assert complaint(problem, stage2(**given) * 1.03), mode
    assert passes == {"bf16": {"bf16"}, "atomic": {"bf16", "atomic"}, "fp8": {"bf16", "fp8"}}


def test_atomics_may_come_in_any_order():
    problem, given = draw("stage2:T=40,top_k=4,out_mode=atomic,data=rounding")
    routes = stage2_routes(**given)
    sums = [add_atomically(routes[:, order]) for order in itertools.permutations(range(4))]
    assert [complaint(problem, values) for values in sums] == [None] * 24
    assert not torch.equal(sums[0], sums[-1])


def test_the_hull_holds_whatever_lies_in_the_intervals():
    torch.manual_seed(0)
    value = torch.randn(400, 16, dtype=torch.float64) * 2.0 ** torch.randint(-22, 1, (400, 16))
    radius = value.abs() * torch.rand(400, 1) ** 4 * 2
    hull = maybe_requantized(Estimate.exactly(value).widened(radius).maybe_rounded(BF16), ROUTE_OUT)
    for _ in range(30):
        stored = decode_route_out(encode_route_out(value + radius * torch.randint(-2, 3, value.shape) / 2))
        assert ((hull.low <= stored) & (stored <= hull.high)).all()


def test_a_masked_call_of_a_users_own_is_judged_in_local_ids():
    problem, given = draw("stage2:routing=dropped,expert_mask=1")
    output, told = stage2(**given).bfloat16(), problem.arguments()
    held = told["expert_mask"].nonzero().flatten()
    assert torch.equal(told["topk_ids"][problem.routes.live].long(), held[given["topk_ids"][problem.routes.live]])
    assert (told["topk_ids"][~problem.routes.live] >= 0).any()
    masked = {**given, "topk_ids": told["topk_ids"], "expert_mask": told["expert_mask"]}
    assert verify(output, **masked)
    assert not verify(output, **{**masked, "expert_mask": told["expert_mask"].roll(1)})


def test_a_tables_rows_run_under_their_plans_as_far_as_the_kernel_can_be_told(tmp_path):
    (path := tmp_path / "t.csv").write_text(TABLE)
    everything = Selection(shapes=[path]).cases(dict.fromkeys(("stage1", "stage2", "reduce")))
    assert [(case.op, case.plan, getattr(case, "reduce", None)) for case in everything] == [
        ("stage1", None, None),
        ("stage2", FP8, True),
        ("stage2", FP8, False),
        ("reduce", FP8, None),
        ("stage1", FIRST, None),
        ("stage2", None, True),
    ]
    plain = KernelInfo("plain", ["a", "a_scale", "w", "w_scale", "sorted_ids", "sorted_expert_ids"])
    assert Selection(shapes=[path]).cases({"stage2": plain}) == [parse_case("stage2:T=4,E=3,D=256,I=256")]
    path.write_text(TABLE.replace(",128,", ",64,"))
    with pytest.raises(UsageError, match="line 2: the plan has block_size_m=128"):
        Selection(shapes=[path]).check()


def test_the_report_says_whose_kernel_ran_under_a_plan(tmp_path, moeverify):
    (tmp_path / "t.csv").write_text(TABLE)
    run = moeverify("run", "--shapes", "t.csv", "--out", "out", "-n", 1)
    assert (run.returncode, len(moeverify.results())) == (0, 6)
    assert "moeverify's own Triton kernels ran under" in (tmp_path / "out" / "report.md").read_text()


@pytest.mark.parametrize(
    ("layouts", "words"),
    [
        ({"w": "shufled"}, "Did you mean 'shuffled'"),
        ({"weights": "shuffled"}, "unknown operand"),
        ({"w": 1}, "must map"),
    ],
)
def test_a_wrong_layout_is_named(layouts, words):
    with pytest.raises(UsageError, match=words):
        kernel(layouts=layouts)(lambda w: w)


@pytest.mark.parametrize("name", ["for_cdna4", "for_gfx1250"])
def test_a_kernel_gets_the_layout_that_it_declares(check, name):
    assert check(f"preshuffled:{name}", "stage1:D=256,bias=1,layout=odd").status == "passed"
    refused = check(f"preshuffled:{name}", "stage1:D=96")
    assert (refused.status, refused.message.startswith("w_scale has no")) == ("unsupported", True)


@pytest.mark.parametrize("op", ["stage1", "stage2", "reduce"])
def test_the_opus_adapters_pass_on_a_stand_in(op, moeverify):
    spec = f"moeverify_kernels.aiter_opus:{op}"
    planned = [part for case in suite_cases("standard", op) if case.plan for part in ("--case", case.id)]
    run = moeverify(
        "run", "--kernel", spec, "--suite", "smoke", *planned, "--out", "out", "-n", 1, PYTHONPATH=str(STAND_IN)
    )
    assert run.returncode == 0, run.stdout
    results = moeverify.results()
    assert sum(result["status"] == "passed" for result in results) > 0.7 * len(results)
    assert op == "reduce" or all("plan=" in result["case"] for result in results)
    assert "own Triton kernels" not in run.stdout
