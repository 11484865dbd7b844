"""What a kernel of either A8W4 stage may be doing wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moeverify.causes import Cause
from moeverify.operands.poison import as_bits
from moeverify.ops._a8w4.problem import StageProblem
from moeverify.ops.hypothesis import (
    TILES,
    Hypothesis,
    expert_maps,
    inexact,
    tails,
    varied,
    with_fields,
    with_operands,
    with_zero_gates_applied,
    without_tail,
)
from moeverify.ops.narrowing import NARROWINGS, Summation, narrow_summations
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.summation import Sums
from moeverify_references import decode
from moeverify_references.formats import BF16, E8M0_BIAS, E8M0_NAN, FORMAT_OF_DTYPE
from moeverify_references.mx import BLOCK

Stage = StageProblem[Any]

_MOST_PARTIAL_SUMS = 40
_SCALE_MISREADINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "are taken to be 1": lambda scales: torch.full_like(scales, E8M0_BIAS),
    "all come from the first block of 32": lambda scales: scales[..., :1].expand_as(scales),
    "come from the next block of 32": lambda scales: scales.roll(-1, -1),
    "come from the block of 32 before": lambda scales: scales.roll(1, -1),
    "change only with every second block of 32": lambda scales: _held(scales, -1, 2),
    "change only with every fourth block of 32": lambda scales: _held(scales, -1, 4),
    "all come from the first row": lambda scales: _held(scales, -2, scales.shape[-2]),
    "change only with every second row": lambda scales: _held(scales, -2, 2),
    "come from the next row": lambda scales: scales.roll(-1, -2),
    "come from the other half of their tile of 32 rows": lambda scales: scales.index_select(
        -2, (torch.arange(scales.shape[-2], device=scales.device) ^ 16) % scales.shape[-2]
    ),
}


def stage_hypotheses(problem: Stage, depth: int) -> Iterator[Hypothesis]:
    """`depth` is how many terms each product has."""
    a, w = problem.operands["a"], problem.operands["w"]
    yield Hypothesis(
        Cause.SWAPPED_NIBBLES,
        "the even FP4 element is taken from the high nibble, not the low",
        with_operands(problem, w=(w >> 4) | (w << 4)),
    )
    for kept, how in {depth - BLOCK: f"without the last block of {BLOCK}", **tails(depth, BLOCK)}.items():
        cut = as_bits(a).clone()
        cut[..., kept:] = 0
        words = f"only the first {kept} of {depth} terms are summed, {how}"
        yield without_tail(kept, words, replace(problem, operands={**problem.operands, "a": cut.view(a.dtype)}))
    for name, noun in (("a_scale", "activation"), ("w_scale", "weight")):
        for words, misread in _SCALE_MISREADINGS.items():
            scales = misread(problem.operands[name])
            yield Hypothesis(Cause.WRONG_SCALES, f"the {noun} scales {words}", with_operands(problem, **{name: scales}))
    for words, table in expert_maps(problem):
        for name in ("w", "w_scale", "bias"):
            if name in problem.operands:
                taken = with_operands(problem, **{name: problem.operands[name][table]})
                yield Hypothesis(Cause.WRONG_EXPERT, f"expert e gets the {name} of expert {words}", taken)
    if not problem.case.doweight:
        gated = with_fields(problem, doweight=True)
        yield Hypothesis(Cause.OPTION_IGNORED, "the gates are applied though doweight is False", inexact(gated))
    yield from _formats(problem)
    yield from _bias(problem)
    yield from _lost_bits(problem, depth)


def _held(scales: Tensor, axis: int, period: int) -> Tensor:
    index = torch.arange(scales.shape[axis], device=scales.device)
    return scales.index_select(axis, index // period * period)


def _formats(problem: Stage) -> Iterator[Hypothesis]:
    a, a_scale = problem.operands["a"], problem.operands["a_scale"]
    fmt, codes, is_fnuz = FORMAT_OF_DTYPE[a.dtype], as_bits(a), a.dtype == torch.float8_e4m3fnuz
    other = a.view(torch.float8_e4m3fn if is_fnuz else torch.float8_e4m3fnuz)
    words = "doubled, as when FNUZ bytes are read as FN" if is_fnuz else "halved, as when FN bytes are read as FNUZ"
    # With the other flavour's NaN codes, and without them.
    for operands in ({"a": other}, {"a_scale": a_scale + 1 if is_fnuz else a_scale - 1}):
        yield Hypothesis(Cause.CONSTANT_FACTOR, f"the activations are {words}", with_operands(problem, **operands))
    misreadings = {
        "subnormal activations are read as zero": (decode(codes, fmt).abs() < fmt.least_normal, 0),
        "the other FP8 flavour's NaN codes are read as NaN": (other.float().isnan(), fmt.nan_codes[0]),
        "scale code 0 is read as zero, not as 2**-127": ((a_scale == 0).repeat_interleave(BLOCK, -1), 0),
    }
    for words, (affected, code) in misreadings.items():
        if affected.any():
            misread = codes.masked_fill(affected, code).view(a.dtype)
            yield Hypothesis(Cause.SPECIAL_VALUES, words, replace(problem, operands={**problem.operands, "a": misread}))
    if (a_scale == E8M0_NAN).any():
        finite = with_operands(problem, a_scale=a_scale.masked_fill(a_scale == E8M0_NAN, 0))
        yield Hypothesis(Cause.SPECIAL_VALUES, "scale code 255 is not read as NaN", finite)


def _bias(problem: Stage) -> Iterator[Hypothesis]:
    if not problem.case.bias:
        return
    bias = problem.operands["bias"]
    yield Hypothesis(Cause.WRONG_BIAS, "the bias is left out", with_fields(problem, bias=False))
    yield Hypothesis(Cause.WRONG_BIAS, "the bias is added twice", with_operands(problem, bias=2 * bias))
    for narrowing in NARROWINGS:
        narrowed = replace(problem, operands={**problem.operands, "bias": narrowing(bias)})
        yield Hypothesis(narrowing.cause, f"the bias is {narrowing.words}", narrowed)
    if problem.case.doweight:
        orders = {
            "before": lambda self, routes, sums, columns: self.gated(routes, self.biased(routes, sums, columns)),
            "after": lambda self, routes, sums, columns: self.biased(routes, self.gated(routes, sums), columns),
        }
        for when, finished in orders.items():
            words = f"the bias is added {when} the gate is applied"
            yield Hypothesis(Cause.WRONG_BIAS, words, varied(with_zero_gates_applied(problem), finished=finished))


def _lost_bits(problem: Stage, depth: int) -> Iterator[Hypothesis]:
    fp16 = NARROWINGS[1]  # Decoded operands are exact in bf16.
    yield Hypothesis(
        fp16.cause,
        f"the decoded operands are {fp16.words}, whose range is too small",
        varied(inexact(problem), product=lambda self, a, w, quantum: Sums.of_product(fp16(a), fp16(w), quantum)),
    )
    # On other data the partial sums are not known to the last bit.
    if problem.case.is_exact:
        for size in (size for size in TILES[1:] if size < depth <= size * _MOST_PARTIAL_SUMS):
            for words, summation in list(narrow_summations(-(-depth // size)))[:2]:
                yield Hypothesis(
                    Cause.NARROW_ACCUMULATION,
                    f"products are summed {size} at a time, and {words.format(BF16.name)}",
                    varied(problem, product=_in_partial_sums(size, summation)),
                )


def _in_partial_sums(size: int, summation: Summation) -> Callable[..., Sums]:
    def product(self: Stage, a: Tensor, w: Tensor, quantum: Tensor) -> Sums:
        parts = [Estimate.exactly(left @ right) for left, right in zip(a.split(size, 1), w.split(size), strict=True)]
        return replace(Sums.of_product(a, w, quantum), value=summation(parts, BF16).value)

    return product
