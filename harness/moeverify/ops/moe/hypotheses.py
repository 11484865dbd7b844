"""What a layer that returns only its output may be doing wrong, and in which step."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from moeverify.causes import Cause
from moeverify.ops.hypothesis import Hypothesis, Scene, tails, varied, with_fields, with_operands
from moeverify.ops.moe import ACTIVATION_FIELDS
from moeverify.ops.moe.problem import MoeProblem
from moeverify.ops.narrowing import rounded_half_away, truncated
from moeverify.ops.quantize.quantizer import Quantizer
from moeverify.verdict.allowed import Storing
from moeverify_references import ScaleRule
from moeverify_references.activations import ACTIVATIONS
from moeverify_references.mx import BLOCK, scale_codes

Guess = tuple[Cause, str, MoeProblem]


def hypotheses(scene: Scene[MoeProblem]) -> Iterator[Hypothesis]:
    problem = scene.problem
    steps = {
        "in quantising the input": _of_the_input(problem),
        "in stage 1": (*_of_stage1(problem), *_of_weights(problem, 1, problem.case.D)),
        "in stage 1's MXFP8 output": _of_requantization(problem),
        "in stage 2": (*_of_stage2(problem), *_of_weights(problem, 2, problem.case.I - problem.case.inter_dim_pad)),
    }
    for step, guesses in steps.items():
        yield from (Hypothesis(cause, f"{step}, {words}", changed) for cause, words, changed in guesses)


def _of_the_input(problem: MoeProblem) -> Iterator[Guess]:
    for cause, words, quantizer in problem.quantizing().quantizer.mistakes():
        # The others change no value of a bf16 input, or hardly any.
        if cause in (Cause.TRUNCATION, Cause.TIES_AWAY) or quantizer.rule is ScaleRule.ROUND_DOWN:
            yield cause, words, varied(problem, quantizing=_quantizing_with(quantizer))


def _of_stage1(problem: MoeProblem) -> Iterator[Guess]:
    case = problem.case
    rows = {name: problem.operands[name] for name in ("w1", "w1_scale", "bias1") if name in problem.operands}
    orders: dict[str, Callable[[Tensor], Tensor]] = {
        "gate and up are swapped": lambda rows: rows.roll(case.I, dims=1),
        "gate and up rows are taken to alternate": lambda rows: (
            rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
        ),
    }
    for words, reorder in orders.items():
        yield Cause.GATE_AND_UP, words, with_operands(problem, **{name: reorder(rows[name]) for name in rows})
    for name in ACTIVATION_FIELDS:
        if not case.is_default(name):
            yield Cause.OPTION_IGNORED, f"{name} is ignored", with_fields(problem, **{name: getattr(type(case), name)})
    for other in ACTIVATIONS:
        if other not in (case.activation, type(case).activation):
            yield Cause.WRONG_ACTIVATION, f"the activation is {other}", with_fields(problem, activation=other)
    if not case.doweight_stage1:
        yield Cause.GATES_TWICE, "the gates are applied as well as in stage 2", _also_gated(problem, "first_stage")
        yield Cause.WRONG_GATES, "the gates are applied, and not in stage 2", with_fields(problem, doweight_stage1=True)


def _of_requantization(problem: MoeProblem) -> Iterator[Guess]:
    storings = {
        "elements are truncated, not rounded to nearest": (Cause.TRUNCATION, Storing(rounding=truncated)),
        "ties are rounded away from zero, not to even": (Cause.TIES_AWAY, Storing(rounding=rounded_half_away)),
        "scales follow round_down, not round_up": (
            Cause.SCALE_RULE,
            Storing(scale_rule=partial(scale_codes, rule=ScaleRule.ROUND_DOWN)),
        ),
    }
    for words, (cause, storing) in storings.items():
        yield cause, words, varied(problem, requantization=_giving(storing))


def _of_stage2(problem: MoeProblem) -> Iterator[Guess]:
    case = problem.case
    if case.doweight_stage1:
        yield Cause.GATES_TWICE, "the gates are applied again", _also_gated(problem, "second_stage")
        words = "the gates are applied, although doweight_stage1 asks for them in stage 1"
        yield Cause.OPTION_IGNORED, words, with_fields(problem, doweight_stage1=False)
    if case.top_k > 1:

        def first_slots_scales(self: MoeProblem, h: Tensor, h_scale: Tensor) -> Any:
            return MoeProblem.second_stage(self, h, h_scale[:, :1].expand_as(h_scale))

        words = "every route has the scales of its token's first"
        yield Cause.WRONG_SCALES, words, varied(problem, second_stage=first_slots_scales)


def _of_weights(problem: MoeProblem, stage: int, depth: int) -> Iterator[Guess]:
    w, scale, bias = f"w{stage}", f"w{stage}_scale", f"bias{stage}"
    codes, scales = problem.operands[w], problem.operands[scale]
    yield Cause.SWAPPED_NIBBLES, f"{w}'s nibbles are swapped", with_operands(problem, **{w: codes << 4 | codes >> 4})
    if len(scales) > 1:
        words = f"every expert has the first one's {scale}"
        yield Cause.WRONG_SCALES, words, with_operands(problem, **{scale: scales[:1].expand_as(scales)})
    for kept, how in tails(depth, BLOCK).items():
        shortened = codes.clone()
        shortened[..., kept // 2 :] = 0
        if kept:
            words = f"the sum stops after {kept} of {depth} terms, {how}"
            yield Cause.K_TAIL, words, with_operands(problem, **{w: shortened})
    if bias in problem.operands:
        yield Cause.WRONG_BIAS, f"{bias} is ignored", with_fields(problem, **{bias: False})


def _also_gated(problem: MoeProblem, stage: str) -> MoeProblem:
    def changed(self: MoeProblem, a: Tensor, a_scale: Tensor) -> Any:
        usual = getattr(MoeProblem, stage)(self, a, a_scale)
        return replace(usual, case=usual.case.but(doweight=True))

    return varied(problem, **{stage: changed})


def _quantizing_with(quantizer: Quantizer) -> Callable[[MoeProblem], object]:
    return lambda self: varied(MoeProblem.quantizing(self), quantizer=quantizer)


def _giving(value: object) -> Callable[[MoeProblem], object]:
    return lambda self: value
