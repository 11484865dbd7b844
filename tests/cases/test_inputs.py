"""The generated inputs have the properties that the oracle and the contracts rely on."""

import pytest
import torch

from moeverify.architectures import IEEE
from moeverify.cases.case import FAR_LAYOUTS, STRIDED_LAYOUTS
from moeverify.memory import Placed, Poison
from moeverify.ops import case_type, parse_case
from moeverify.ops.problem import draw_problem
from moeverify.oracle.summation import Numerics
from moeverify.routing import ALIGNED
from moeverify.routing.blocked import AlignedRows
from moeverify_references import E2M1, dequantize
from moeverify_references.formats import BF16, FORMAT_OF_DTYPE, round_to, spacing, unpack_nibbles

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def draw(case_id, fp8=FN):
    return draw_problem(parse_case(case_id), torch.device("cpu"), fp8)


def reference(problem):
    pieces = problem.expected(Numerics(IEEE, tf32=False))
    return torch.cat([piece.estimate.value for piece in pieces if piece.estimate is not None])


@pytest.mark.parametrize("routing", case_type("wgrad").domains()["routing"].choices)
@pytest.mark.parametrize("sizes", ["T=40,E=9,top_k=3", "T=7,E=4,top_k=4", "T=1,E=1,top_k=1"])
def test_routes_keep_to_the_default_contract(routing, sizes):
    routes = draw(f"wgrad:{sizes},routing={routing}").routes
    for row in routes.topk_ids.tolist():
        live = [expert for expert in row if expert != -1]
        assert len(set(live)) == len(live)
        assert all(0 <= expert < routes.num_experts for expert in live)
    assert routes.topk_weights[~routes.live].all()
    assert routes.live.any() == (routing != "none")


def test_routings_live_up_to_their_names():
    def loads(routing):
        ids = draw(f"wgrad:T=400,E=12,top_k=2,routing={routing}").routes.topk_ids
        return ids[ids >= 0].bincount(minlength=12).sort().values.tolist()

    assert loads("uniform")[-1] < 2 * loads("uniform")[0]
    assert loads("skewed")[-1] > 5 * loads("skewed")[0]
    assert loads("hot")[-1] == 400
    assert loads("single") == [0] * 11 + [400]
    assert 4 <= loads("empty").count(0) <= 6
    assert 400 < sum(loads("dropped")) < 700


@pytest.mark.parametrize(("sentinel", "value"), [("equal", 66), ("above", 67), ("max", 2**31 - 1)])
def test_the_aligned_layout_is_hostile_but_true(sentinel, value):
    problem = draw(f"wgrad:routing=offrank,order=shuffled,block_size_m=16,sentinel={sentinel}")
    ids, experts, total = AlignedRows.build(problem.case, problem.routes, ALIGNED.arguments).values()
    used, flat = ids[:total], problem.routes.topk_ids.flatten()
    real = used < 66
    assert set(used[~real].tolist()) == {value}
    assert sorted(used[real].tolist()) == list(range(66))
    assert torch.equal(flat[used[real]], experts[: total // 16].repeat_interleave(16)[real])
    assert experts[0] == experts[total // 16 - 1] == -1
    assert (ids[total:] < 66).all()
    assert (AlignedRows.build(problem.case, problem.routes, ())["sorted_token_ids"][total:] == value).all()


@pytest.mark.parametrize(
    "sizes",
    [
        "wgrad:T=900,E=2",
        "wgrad:T=33",
        "dgrad:N=900",
        "dgrad:T=99,E=16,top_k=16",
        "stage2:bias=1,I=512",
        "stage2:E=16,top_k=16",
    ],
)
def test_sparse_answers_are_representable_and_dense_ones_tie(sizes):
    sparse, dense = (reference(draw(f"{sizes},data={data}")) for data in ("exact", "rounding"))
    assert (round_to(sparse, BF16) == sparse).double().mean() > 0.98
    rounding = (round_to(dense, BF16) - dense).abs()
    assert (rounding > 0).double().mean() > 0.3
    assert (rounding == spacing(dense, BF16) / 2).sum() > 20


@pytest.mark.parametrize("data", ["exact", "rounding", "normal", "wide"])
def test_mx_operands_vary_along_every_axis(data):
    operands = draw(f"stage2:data={data}").operands
    for name in ("a_scale", "w_scale"):
        assert all(operands[name].int().diff(dim=axis).any() for axis in range(3))
    nibbles = unpack_nibbles(operands["w"])
    assert len(nibbles[..., 0::2].unique()) == len(nibbles[..., 1::2].unique()) == 16


@pytest.mark.parametrize("fp8", [FN, FNUZ])
@pytest.mark.parametrize("op", ["stage1", "stage2"])
def test_wide_data_is_wide_but_normal(op, fp8):
    problem = draw(f"{op}:T=150,D=1056,I=1056,E=2,data=wide", fp8)
    fmt, operands = FORMAT_OF_DTYPE[fp8], problem.operands
    a, w = dequantize(operands["a"], operands["a_scale"], fmt), dequantize(operands["w"], operands["w_scale"], E2M1)
    a, w = a.abs().flatten(0, -2), w.abs().flatten(0, -2)
    least_a, least_w = (torch.where(side > 0, side, torch.inf).amin(0) for side in (a, w))
    assert min(least_a.min(), least_w.min(), (least_a * least_w).min()) >= 2.0**-126
    assert max(a.max(), w.max(), (a.amax(0) * w.amax(0)).sum()) < 2.0**127
    assert len(operands["a"].view(torch.uint8).unique()) == 256 - len(fmt.nan_codes)
    maxima = reference(problem).abs().unflatten(1, (-1, 32)).amax(-1)
    assert maxima.max() > 2.0**70
    assert (maxima == 0).any()
    assert maxima[maxima > 0].min() < (2.0**-120 if op == "stage1" else 2.0**-70)


@pytest.mark.parametrize("layout", ["contiguous", *STRIDED_LAYOUTS, *FAR_LAYOUTS])
def test_placement_keeps_the_values_and_sees_every_stray_write(layout):
    values = torch.arange(120.0).reshape(4, 5, 6)
    placed = Placed(values, layout, 1, Poison.NAN)
    assert torch.equal(placed.tensor, values)
    assert placed.tensor.is_contiguous() == (layout in ("contiguous", "offset"))
    assert (placed.tensor.data_ptr() % 64 == 0) == (layout not in ("offset", "odd"))
    assert placed.damage().tolist() == [False, False]
    if layout in FAR_LAYOUTS:
        assert placed.tensor[-1, -1, -1].storage_offset() > 2**31 > max(placed.tensor.stride())
    if layout in ("padded", "odd", "far"):
        gap = placed.tensor.as_strided((1,), (1,), placed.tensor.storage_offset() + 6)
        assert gap.isnan()
        gap.zero_()
        assert placed.damage().tolist() == [False, True]
    placed.tensor[3, 4, 5] = 0
    assert placed.damage()[0]
