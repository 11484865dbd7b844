"""What a layer that returns only its output may be doing wrong, and in which step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from moeverify.formats import MX_BLOCK, format_named
from moeverify.formats.amax_quantizer import AmaxQuantizer
from moeverify.formats.quantizer import Quantizer
from moeverify.ops.activating import gate_and_up_orders, other_activations
from moeverify.ops.hypothesis import (
    Hypothesis,
    convention,
    misread,
    tails,
    varied,
    with_fields,
    with_operands,
    with_zero_gates_applied,
)
from moeverify.ops.stage1 import ACTIVATION_FIELDS
from moeverify.ops.stage1.problem import other_place_of_the_gate
from moeverify.outcome import Cause

if TYPE_CHECKING:
    from moeverify.ops.moe.problem import Activations, MoeProblem


def layer_faults(problem: "MoeProblem") -> Iterator[Hypothesis]:
    steps = {
        "in quantising the input": _of_quantizer(problem, "input_quantizer"),
        "in stage 1": (*_of_stage1(problem), *_of_weights(problem, 1)),
        "in quantising stage 1's output": _of_quantizer(problem, "requantizer"),
        "in both quantisers": _of_quantizer(problem, "input_quantizer", "requantizer"),
        "in stage 2": (*_of_stage2(problem), *_of_weights(problem, 2)),
    }
    for step, hypotheses in steps.items():
        yield from (replace(each, description=f"{step}, {each.description}") for each in hypotheses)


def _of_quantizer(problem: "MoeProblem", *methods: str) -> Iterator[Hypothesis]:
    """Only the faults that change much of what the next step reads."""
    if not format_named(problem.case.a_format).is_quantized:
        return
    quantizers: list[Quantizer] = [getattr(problem, method)() for method in methods]
    for faults in zip(*(quantizer.faults() for quantizer in quantizers), strict=True):
        cause, words, faulty = faults[0]
        # Under another power of two, elements keep their values unless they overflow.
        changes_elements = isinstance(faulty, AmaxQuantizer) or faulty.rule in ("round_down", "floor")
        is_rule = faulty.rule != quantizers[0].rule or faulty.largest != quantizers[0].largest
        if cause in (Cause.TRUNCATION, Cause.TIES_AWAY) or (is_rule and changes_elements):
            steps = {method: lambda self, q=fault[2]: q for method, fault in zip(methods, faults, strict=True)}
            yield Hypothesis(cause, words, varied(problem, **steps))


def _of_stage1(problem: "MoeProblem") -> Iterator[Hypothesis]:
    case = problem.case
    if case.glu:
        yield from gate_and_up_orders(problem)
    # Rows that share their scales cannot be reordered.
    if case.glu and problem.operand("w1").format.rows_stand_alone:
        swapped = {name: tensor.roll(case.I, 1) for name, tensor in problem.operands.items() if "1" in name}
        yield Hypothesis(Cause.GATE_AND_UP, "gate and up are swapped", with_operands(problem, **swapped))
    if not problem.conventions.rounds_before_activation:
        words = f"the pre-activation is rounded to {case.plain_format}"
        yield convention(problem, Cause.NARROW_INTERMEDIATE, words, rounds_before_activation=True)
    for name in ACTIVATION_FIELDS:
        if not case.is_default(name):
            unset = with_fields(problem, **{name: getattr(type(case), name)})
            yield Hypothesis(Cause.OPTION_IGNORED, f"{name} is ignored", unset)
    yield from other_activations(problem)
    if case.doweight_stage1:
        yield other_place_of_the_gate(problem)
    else:
        words = "the gates are applied as well as in stage 2"
        yield Hypothesis(Cause.GATES_TWICE, words, _also_gated(problem, "first_stage"))
        words = "the gates are applied, and not in stage 2"
        yield Hypothesis(Cause.WRONG_GATES, words, with_fields(problem, doweight_stage1=True))


def _of_stage2(problem: "MoeProblem") -> Iterator[Hypothesis]:
    def with_first_slots_scales(self: "MoeProblem", h: "Activations") -> Any:
        return type(problem).second_stage(self, [h[0], h[1][:, :1].expand_as(h[1])])

    if problem.case.doweight_stage1:
        yield Hypothesis(Cause.GATES_TWICE, "the gates are applied again", _also_gated(problem, "second_stage"))
        words = "the gates are applied, although doweight_stage1 asks for them in stage 1"
        yield Hypothesis(Cause.OPTION_IGNORED, words, with_fields(problem, doweight_stage1=False))
    if problem.case.top_k > 1 and format_named(problem.case.a_format).is_quantized:
        words = "every route has the scales of its token's first"
        yield Hypothesis(Cause.WRONG_SCALES, words, varied(problem, second_stage=with_first_slots_scales))


def _of_weights(problem: "MoeProblem", stage: int) -> Iterator[Hypothesis]:
    w, bias = problem.operand(f"w{stage}"), f"bias{stage}"
    yield from misread(problem, w)
    if w.scales is not None and len(w.scales) > 1:
        first = replace(w, scales=w.scales[:1].expand_as(w.scales))
        words = f"every expert has the first one's scales of {w.slot.name}"
        yield Hypothesis(Cause.WRONG_SCALES, words, with_operands(problem, **first.tensors))
    for kept, how in tails(w.slot.used_width, MX_BLOCK).items():
        if kept:
            words = f"the sum stops after {kept} of {w.slot.used_width} terms, {how}"
            yield Hypothesis(Cause.K_TAIL, words, with_operands(problem, **w.cut(kept).tensors))
    if bias in problem.operands:
        yield Hypothesis(Cause.WRONG_BIAS, f"{bias} is ignored", with_fields(problem, **{bias: False}))
        if problem.case.doweight_stage1 == (stage == 1):
            when = (
                "after"
                if (problem.conventions.bias_at or ("after_gate", "before_gate")[stage - 1]) == "before_gate"
                else "before"
            )
            words = f"{bias} is added {when} the gate is applied"
            yield convention(with_zero_gates_applied(problem), Cause.WRONG_BIAS, words, bias_at=f"{when}_gate")


def _also_gated(problem: "MoeProblem", stage: str) -> "MoeProblem":
    def changed(self: "MoeProblem", a: "Activations") -> Any:
        usual = getattr(type(problem), stage)(self, a)
        return replace(usual, case=usual.case.but(doweight=True))

    return varied(problem, **{stage: changed})
