"""Hypotheses on what happens to a right sum on its way into the output, for any op."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moeverify.causes import Cause
from moeverify.explaining.wrongness import Sample, Wrongness, junk_value
from moeverify.ops.hypothesis import Hypothesis, Scene, Standing, adjusted, varied
from moeverify.ops.narrowing import DECLARE_ACCUMULATION, NARROWINGS, Narrowing, between, rounded_half_away, truncated
from moeverify.ops.problem import Problem
from moeverify.verdict.allowed import Storing
from moeverify.verdict.estimate import Estimate
from moeverify_references.formats import FP32, FloatFormat, round_to
from moeverify_references.mx import BLOCK, ScaleRule, scale_codes

Rounding = Callable[[Tensor, FloatFormat], Tensor]

# With fewer routes, one wrong gate would look like a constant factor.
_LEAST_ROUTES_FOR_A_FACTOR = 4
_FP8_MAXIMA = (448.0, 240.0, 224.0)
_AMAX_FLOORS = (1e-4, 1e-6, 1e-8, 1e-10, 1e-12)
_FACTOR_HINTS = {2.0: ", as when FNUZ bytes are read as FN", 0.5: ", as when FN bytes are read as FNUZ"}


def storing_hypotheses(scene: Scene[Any], wrongness: Wrongness, sample: Sample) -> Iterator[Hypothesis]:
    problem, fmt = scene.problem, scene.output.format
    yield from _constant_factor(scene, wrongness, sample)
    roundings: dict[str, tuple[Cause, Rounding]] = {
        f"the result is truncated to {fmt.name}, not rounded to nearest": (Cause.TRUNCATION, truncated),
        f"ties are rounded away from zero in {fmt.name}, not to even": (Cause.TIES_AWAY, rounded_half_away),
        f"results that are subnormal in {fmt.name} are written as zero": (Cause.SPECIAL_VALUES, _flushed),
    }
    for words, (cause, rounding) in roundings.items():
        yield Hypothesis(cause, words, problem, Storing(rounding))
    wide_fp16 = replace(NARROWINGS[1], words="rounded to fp16's precision", fmt=replace(FP32, mantissa_bits=10))
    for narrowing in (*NARROWINGS, wide_fp16):
        if narrowing.fmt != fmt:
            yield Hypothesis(narrowing.cause, f"the result is first {narrowing.words}", _narrowed(problem, narrowing))
    if scene.output.scales is None:
        yield from _dirty_memory(scene)
    else:
        yield from _scale_rules(scene)
    if not scene.numerics.accumulates_in_output and fmt != FP32:
        relaxed = replace(scene.numerics, accumulates_in_output=True)
        yield Hypothesis(
            Cause.NARROW_ACCUMULATION,
            f"the errors are no larger than accumulation in the output dtype allows. {DECLARE_ACCUMULATION}",
            varied(problem, expected=lambda self, numerics: type(problem).expected(self, relaxed)),
            standing=Standing.HINT,
        )


def _narrowed(problem: Problem[Any], narrowing: Narrowing) -> Problem[Any]:
    return adjusted(problem, lambda rows, estimate: narrowing.of(estimate))


def _flushed(values: Tensor, fmt: FloatFormat) -> Tensor:
    return round_to(values * (values.abs() >= fmt.least_normal), fmt)


def _constant_factor(scene: Scene[Any], wrongness: Wrongness, sample: Sample) -> Iterator[Hypothesis]:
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
        if abs(wrongness.gain - 1) <= margin:
            return
        least = most = wrongness.gain
    factor = next(f for digits in range(1, 18) if least <= (f := float(f"{(least + most) / 2:.{digits}g}")) <= most)
    hint = _FACTOR_HINTS.get(factor, "") if "a" in scene.problem.operands else ""

    def scaled(rows: Tensor, estimate: Estimate) -> Estimate:
        product = estimate * between(*estimate.value.new_tensor([least, most]))
        return product.widened(FP32.unit_roundoff * product.largest)

    is_firm &= int(scene.problem.routes.live.sum()) >= _LEAST_ROUTES_FOR_A_FACTOR
    yield Hypothesis(
        Cause.CONSTANT_FACTOR,
        f"the output is {factor:.6g} times the answer{hint}",
        adjusted(scene.problem, scaled),
        standing=Standing.ORDINARY if is_firm else Standing.UNPROVEN,
    )


def _dirty_memory(scene: Scene[Any]) -> Iterator[Hypothesis]:
    fmt, routes = scene.output.format, scene.problem.routes
    counts = {"the result is added to a buffer that was never zeroed": routes.topk_ids.new_ones(scene.form.rows)}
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


def _scale_rules(scene: Scene[Any]) -> Iterator[Hypothesis]:
    fmt, block = scene.output.format, scene.output.block
    own_rule = "ROUND_UP" if block == BLOCK else "that of route-out"
    rules: dict[str, Callable[[Tensor, FloatFormat], Tensor]] = {
        **{
            f"scales follow the rule {rule.name}, not {own_rule}": partial(scale_codes, rule=rule)
            for rule in ScaleRule
            if rule.name != own_rule
        },
        **{
            f"scales are chosen for a largest value of {most:g}, not {fmt.largest:g}": partial(_for_largest, most)
            for most in _FP8_MAXIMA
            if most != fmt.largest
        },
        **{f"a block's maximum is taken to be at least {floor:g}": partial(_floored, floor) for floor in _AMAX_FLOORS},
    }
    for words, rule in rules.items():
        yield Hypothesis(Cause.SCALE_RULE, words, scene.problem, Storing(_saturated, rule))
    words = "a block of zeros gets the scale code for NaN"
    yield Hypothesis(Cause.SPECIAL_VALUES, words, adjusted(scene.problem, partial(_nan_in_zero_blocks, block)))
    if fmt.sign_bit in fmt.nan_codes:
        words = "a negative value that rounds to zero keeps its sign, which in FNUZ is NaN"
        yield Hypothesis(Cause.SPECIAL_VALUES, words, scene.problem, Storing(_with_nan_for_negative_zero))


def _saturated(values: Tensor, fmt: FloatFormat) -> Tensor:
    return round_to(values, fmt).clamp(-fmt.largest, fmt.largest)


def _with_nan_for_negative_zero(values: Tensor, fmt: FloatFormat) -> Tensor:
    rounded = round_to(values, fmt)
    return rounded.masked_fill((rounded == 0) & (values <= 0), math.nan)


def _for_largest(largest: float, amax: Tensor, fmt: FloatFormat) -> Tensor:
    return scale_codes(amax, replace(fmt, largest=largest))


def _floored(floor: float, amax: Tensor, fmt: FloatFormat) -> Tensor:
    return scale_codes(amax.clamp(min=floor), fmt)


def _nan_in_zero_blocks(block: int, rows: Tensor, estimate: Estimate) -> Estimate:
    zero = (torch.unflatten(estimate.largest, -1, (-1, block)).amax(-1) == 0).repeat_interleave(block, -1)
    return between(estimate.low.masked_fill(zero, math.nan), estimate.high.masked_fill(zero, math.nan))
