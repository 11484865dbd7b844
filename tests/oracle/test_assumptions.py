"""How an operand is judged follows from what its format states, and never from a name or a block size."""

import math
from dataclasses import replace

import pytest
import torch

from moeverify.architectures import ASSUMED
from moeverify.bench.racing import Work
from moeverify.cases.case import Slot
from moeverify.child.given import Given
from moeverify.formats import format_named
from moeverify.formats.operand import Operand
from moeverify.formats.quantizer import Quantizer
from moeverify.ops import case_type, op_names, parse_case
from moeverify.ops.problem import draw_problem
from moeverify.ops.stage2.problem import ROUTE_OUT
from moeverify.oracle.allowed import compare
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.output import Output
from moeverify.oracle.summation import Numerics, Sums, with_fp8_instructions
from moeverify.records.machine import Gpu
from moeverify.tune.table import entry_for
from moeverify_references import E4M3FN, decode_e8m0, encode
from moeverify_references.mx import scale_codes


def draw(case):
    return draw_problem(case, torch.device("cpu"), torch.float8_e4m3fn)


def test_an_operand_with_scales_is_not_taken_for_a8w4():
    scaled, a8w4 = parse_case("stage2:a_format=int8.row,w_format=int8.row"), parse_case("stage2:")
    assert "w_scale" in draw(scaled).operands
    assert [Work.of(draw(case), 0).is_fp8 for case in (scaled, a8w4)] == [False, True]
    gpu = Gpu("card", "gfx950", 1 << 36, 256, "card", "0")
    rows = [repr(entry_for("kernel", gpu, case, [])) for case in (scaled, a8w4)]
    assert [("torch.int8" in row, "float4" in row, "per_1x32" in row) for row in rows] == [
        (True, False, False),
        (False, True, True),
    ]


@pytest.mark.parametrize(("rows", "columns"), [(slice(None), slice(None)), (slice(2, 7), slice(5, 9))])
def test_any_part_of_an_operand_decodes_under_its_own_ragged_blocks(rows, columns):
    blocked = format_named("int8.3x4")
    slot = Slot("w", {"expert": 2, "n": 7, "k": 10}, blocked.name)
    values, scales = (torch.arange(math.prod(shape)).reshape(shape) + 1 for shape in blocked.shapes(slot.shape))
    each = [[float(values[1, n, k] * scales[1, n // 3, k // 4]) for k in range(10)] for n in range(7)]
    decoded = Operand.of(slot, {"w": values, "w_scale": scales}).of_expert(1).decode(rows, columns)
    assert decoded.tolist() == [row[columns] for row in each[rows]]


def test_equal_rows_count_in_values_but_not_in_scales():
    problem = draw(parse_case("stage1:"))
    given = {**problem.operands, "topk_ids": problem.routes.topk_ids}
    for name, is_random in (("a_scale", True), ("a", False)):
        equal = {**given, name: given[name][:1].expand(given[name].shape)}
        assert Given.of(equal, None).problem.is_random == is_random


@pytest.mark.parametrize("op", op_names())
def test_an_ops_operands_are_those_of_its_slots(op):
    problem = draw(case_type(op)())
    names = [name for operand in problem.inputs for name in operand.tensors]
    assert names == [name for name in problem.case.operands if not name.startswith("topk_")]


def summed_by_fp8_instructions(terms, promoted_every):
    """Each instruction cuts 32 terms and the running sum to 13 bits below the largest of them."""
    total = 0
    for span in terms.split(promoted_every, 1):
        running = torch.zeros(len(terms), 1, dtype=torch.float64)
        for some in span.split(32, 1):
            addends = torch.cat((running, some), 1)
            unit = 2.0 ** (addends.abs().amax(1, keepdim=True).log2().floor() - ASSUMED.fp8_kept_bits)
            running = ((addends / unit).trunc() * unit).sum(1, keepdim=True)
        total = total + running
    return total


@pytest.mark.parametrize("promoted_every", [32, 128, 4096])
def test_the_bound_of_an_fp8_sum_follows_how_often_it_is_promoted(promoted_every):
    terms = torch.rand(64, 4096, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    sums = Sums.of_product(terms, torch.ones(4096, 1, dtype=torch.float64), torch.zeros(1))
    error = (summed_by_fp8_instructions(terms, promoted_every) - sums.value).abs()
    stated, usual = (
        with_fp8_instructions(Estimate.exactly(sums.value), sums, Numerics(ASSUMED, False, promoted_every=every))
        for every in (promoted_every, 32)
    )
    assert (error <= stated.radius).all()
    assert (error > usual.radius).all() == (promoted_every > 32)
    if promoted_every > 32:
        assert (error <= stated.drift).all()


def test_a_format_says_how_often_its_sums_are_promoted():
    numerics = Numerics(ASSUMED, tf32=False)
    assert [numerics.for_formats(pair).promoted_every for pair in (("mxfp8", "mxfp4"), ("bf16", "bf16"))] == [32, None]
    with pytest.raises(ValueError, match="must say how often"):
        replace(format_named("int8.row"), dtypes=("float8_e5m2",))


def test_blocks_of_8_are_held_to_the_rule_that_their_output_names():
    values = torch.tensor([[300.0, 1, 2, 3, 4, 5, 6, 7]], dtype=torch.float64)
    scales = scale_codes(values.amax(1, keepdim=True), E4M3FN)
    codes = encode(values / decode_e8m0(scales), E4M3FN).view(torch.float8_e4m3fn)
    for quantizer, is_right in ((Quantizer(E4M3FN, 8), True), (ROUTE_OUT, False)):
        assert compare(Estimate.exactly(values), Output(codes, scales, quantizer)).right.all() == is_right
    with pytest.raises(ValueError, match="a scale for each 32 elements"):
        Output(codes.repeat(1, 4), scales.repeat(1, 4))
