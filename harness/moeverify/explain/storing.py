"""Hypotheses on what happens to a right sum on its way into the output, for any op."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moeverify.explain.error_map import ErrorMap, Sample, junk_value
from moeverify.formats.quantizer import Quantizer
from moeverify.ops.hypothesis import Hypothesis, Scene, Strength, adjusted, varied
from moeverify.ops.problem import Problem
from moeverify.oracle.estimate import Estimate
from moeverify.outcome import Cause
from moeverify.product.narrowing import DECLARE_ACCUMULATION, NARROWINGS, Narrowing, between
from moeverify_references.formats import FP32

# With fewer routes, one wrong gate would look like a constant factor.
_LEAST_ROUTES_FOR_A_FACTOR = 4
_FACTOR_HINTS = {2.0: ", as when FNUZ bytes are read as FN", 0.5: ", as when FN bytes are read as FNUZ"}


def storing_hypotheses(scene: Scene[Any], errors: ErrorMap, sample: Sample) -> Iterator[Hypothesis]:
    problem, fmt = scene.problem, scene.output.format
    yield from _constant_factor(scene, errors, sample)
    for cause, words, quantizer in scene.output.quantizer.faults():
        if cause is not Cause.NARROW_INTERMEDIATE:  # A sum may be rounded to bf16 on its way to a quantiser.
            yield Hypothesis(cause, words, problem, quantizer)
    wide_fp16 = replace(NARROWINGS[1], words="rounded to fp16's precision", fmt=replace(FP32, mantissa_bits=10))
    for narrowing in (*NARROWINGS, wide_fp16):
        if narrowing.fmt != fmt:
            yield Hypothesis(narrowing.cause, f"the result is first {narrowing.words}", _narrowed(problem, narrowing))
    if problem.addend is not None:
        overwritten = replace(problem, addend=None)
        yield Hypothesis(Cause.ADDEND_LOST, "the result replaces what `out` held, and is not added to it", overwritten)
    if scene.output.scales is None:
        yield from _dirty_memory(scene)
    else:
        spoilt = adjusted(problem, partial(_nan_in_zero_blocks, scene.output.quantizer))
        yield Hypothesis(Cause.SPECIAL_VALUES, "a block of zeros gets the scale code for NaN", spoilt)
    if not scene.numerics.accumulates_in_output and fmt != FP32:
        relaxed = replace(scene.numerics, accumulates_in_output=True)
        yield Hypothesis(
            Cause.NARROW_ACCUMULATION,
            f"the errors are no larger than accumulation in the output dtype allows. {DECLARE_ACCUMULATION}",
            varied(problem, expected=lambda self, numerics: type(problem).expected(self, relaxed)),
            strength=Strength.HINT,
        )


def _narrowed(problem: Problem[Any], narrowing: Narrowing) -> Problem[Any]:
    return adjusted(problem, lambda rows, estimate: narrowing.of(estimate))


def _constant_factor(scene: Scene[Any], errors: ErrorMap, sample: Sample) -> Iterator[Hypothesis]:
    usable = (sample.least * sample.most > 0) & sample.actual.isfinite()
    if not usable.any():
        return
    ends = (sample.actual - sample.rounding, sample.actual + sample.rounding)
    ratios = torch.stack([end / held for end in ends for held in (sample.least, sample.most)])[:, usable]
    least, most = float(ratios.amin(0).max()), float(ratios.amax(0).min())
    # A factor nearer to 1 than a rounding error cannot be told from a way of rounding.
    margin = min(scene.output.format.unit_roundoff, 2.0**-6)
    is_firm = least > 1 + margin or most < 1 - margin
    if least > most or least <= 0 <= most:
        return
    if not is_firm:
        if abs(errors.gain - 1) <= margin:
            return
        least = most = errors.gain
    factor = next(f for digits in range(1, 18) if least <= (f := float(f"{(least + most) / 2:.{digits}g}")) <= most)
    hint = _FACTOR_HINTS.get(factor, "") if any(operand.format.is_fp8 for operand in scene.problem.inputs) else ""

    def scaled(rows: Tensor, estimate: Estimate) -> Estimate:
        product = estimate * between(*estimate.value.new_tensor([least, most]))
        return product.widened(FP32.unit_roundoff * product.largest)

    is_firm &= int(scene.problem.routes.live.sum()) >= _LEAST_ROUTES_FOR_A_FACTOR
    yield Hypothesis(
        Cause.CONSTANT_FACTOR,
        f"the output is {factor:.6g} times the answer{hint}",
        adjusted(scene.problem, scaled),
        strength=Strength.ORDINARY if is_firm else Strength.UNPROVEN,
    )


def _dirty_memory(scene: Scene[Any]) -> Iterator[Hypothesis]:
    fmt, routes = scene.output.format, scene.problem.routes
    never_zeroed = 'the result is added to a buffer that was never zeroed. If that is `out`, declare out_holds="zeros"'
    counts = {never_zeroed: routes.topk_ids.new_ones(scene.form.rows)}
    if list(scene.form.axes)[:-1] == ["token"]:
        counts["rows of dropped routes, which nothing wrote, are summed"] = (~routes.live).sum(1)
    for words, count in counts.items():
        for dtype in dict.fromkeys((torch.float32, scene.output.values.dtype)):
            added = partial(_plus, count.double() * junk_value(dtype), fmt.unit_roundoff * scene.problem.case.top_k)
            yield Hypothesis(Cause.UNWRITTEN, words, adjusted(scene.problem, added, scene.form.width))


def _plus(terms: Tensor, roundings: float, rows: Tensor, estimate: Estimate) -> Estimate:
    term = terms[rows, None]
    total = between(estimate.low + term, estimate.high + term)
    return total.widened(roundings * (term + estimate.largest) * (term > 0))


def _nan_in_zero_blocks(quantizer: Quantizer, rows: Tensor, estimate: Estimate) -> Estimate:
    zero = quantizer.per_element(quantizer.maxima(estimate.largest) == 0)
    return between(estimate.low.masked_fill(zero, math.nan), estimate.high.masked_fill(zero, math.nan))
