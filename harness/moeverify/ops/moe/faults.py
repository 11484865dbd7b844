"""What a layer that returns only its output may be doing wrong, and in which step."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partialmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moeverify.formats import MX_BLOCK
from moeverify.formats.quantizer import Quantizer
from moeverify.ops.hypothesis import Hypothesis, misread, tails, varied, with_fields, with_operands
from moeverify.ops.stage1 import ACTIVATION_FIELDS
from moeverify.outcome import Cause
from moeverify_references.activations import ACTIVATIONS

if TYPE_CHECKING:
    from moeverify.ops.moe.problem import MoeProblem


def layer_faults(problem: "MoeProblem") -> Iterator[Hypothesis]:
    steps = {
        "in quantising the input": _of_the_input(problem),
        "in stage 1": (*_of_stage1(problem), *_of_weights(problem, 1)),
        "in stage 1's MXFP8 output": _of_requantization(problem),
        "in stage 2": (*_of_stage2(problem), *_of_weights(problem, 2)),
    }
    for step, hypotheses in steps.items():
        yield from (replace(each, description=f"{step}, {each.description}") for each in hypotheses)


def _of_the_input(problem: "MoeProblem") -> Iterator[Hypothesis]:
    def quantizing(self: "MoeProblem", faulty: Quantizer) -> object:
        return varied(type(problem).quantizing(self), quantizer=faulty)

    for cause, words, faulty in _visible_faults(problem.quantizing().quantizer):
        yield Hypothesis(cause, words, varied(problem, quantizing=partialmethod(quantizing, faulty)))


def _of_requantization(problem: "MoeProblem") -> Iterator[Hypothesis]:
    for cause, words, faulty in _visible_faults(problem.requantizer()):
        yield Hypothesis(cause, words, varied(problem, requantizer=lambda self, faulty=faulty: faulty))


def _visible_faults(quantizer: Quantizer) -> Iterator[tuple[Cause, str, Quantizer]]:
    """The others change no value that the next step reads, or hardly any."""
    for cause, words, faulty in quantizer.faults():
        if cause in (Cause.TRUNCATION, Cause.TIES_AWAY) or faulty.rule == "round_down":
            yield cause, words, faulty


def _of_stage1(problem: "MoeProblem") -> Iterator[Hypothesis]:
    case = problem.case
    rows = {name: tensor for name, tensor in problem.operands.items() if "1" in name}
    row = torch.arange(2 * case.I, device=problem.device)
    orders = {
        "gate and up are swapped": row.roll(case.I),
        "gate and up rows are taken to alternate": torch.cat((row[::2], row[1::2])),
    }
    # Rows that share their scales cannot be reordered.
    for words, order in orders.items() if problem.operand("w1").format.block[0] == 1 else ():
        reordered = with_operands(problem, **{name: rows[name][:, order] for name in rows})
        yield Hypothesis(Cause.GATE_AND_UP, words, reordered)
    for name in ACTIVATION_FIELDS:
        if not case.is_default(name):
            unset = with_fields(problem, **{name: getattr(type(case), name)})
            yield Hypothesis(Cause.OPTION_IGNORED, f"{name} is ignored", unset)
    for other in ACTIVATIONS:
        if other not in (case.activation, type(case).activation):
            yield Hypothesis(Cause.WRONG_ACTIVATION, f"it computes {other}", with_fields(problem, activation=other))
    if not case.doweight_stage1:
        words = "the gates are applied as well as in stage 2"
        yield Hypothesis(Cause.GATES_TWICE, words, _also_gated(problem, "first_stage"))
        words = "the gates are applied, and not in stage 2"
        yield Hypothesis(Cause.WRONG_GATES, words, with_fields(problem, doweight_stage1=True))


def _of_stage2(problem: "MoeProblem") -> Iterator[Hypothesis]:
    def with_first_slots_scales(self: "MoeProblem", h: Tensor, h_scale: Tensor) -> Any:
        return type(problem).second_stage(self, h, h_scale[:, :1].expand_as(h_scale))

    if problem.case.doweight_stage1:
        yield Hypothesis(Cause.GATES_TWICE, "the gates are applied again", _also_gated(problem, "second_stage"))
        words = "the gates are applied, although doweight_stage1 asks for them in stage 1"
        yield Hypothesis(Cause.OPTION_IGNORED, words, with_fields(problem, doweight_stage1=False))
    if problem.case.top_k > 1:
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


def _also_gated(problem: "MoeProblem", stage: str) -> "MoeProblem":
    def changed(self: "MoeProblem", a: Tensor, a_scale: Tensor) -> Any:
        usual = getattr(type(problem), stage)(self, a, a_scale)
        return replace(usual, case=usual.case.but(doweight=True))

    return varied(problem, **{stage: changed})
