"""What a router gets, and what it may return. Any choice within rounding of a tie is right, in any order.

Its gates are judged for the experts that it chose.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.errors import UsageError
from moeverify.formats.operand import FLOAT_DTYPES, float_format_of
from moeverify.memory import as_bits
from moeverify.ops.arguments import Arguments
from moeverify.ops.exact import Differences, ExactProblem
from moeverify.ops.hypothesis import Hypothesis, Scene
from moeverify.ops.problem import Baseline, Expected
from moeverify.ops.router import RouterCase
from moeverify.ops.router.faults import router_faults
from moeverify.ops.router.scores import Range, kept_groups, passed_over, score_range
from moeverify.oracle.allowed import allowed_in_words
from moeverify.oracle.expectation import rows_per_piece
from moeverify.oracle.output import Array, Output, tensors_of
from moeverify.routing.routes import Routes
from moeverify_references import router
from moeverify_references.formats import FORMAT_OF_DTYPE, FP32, power_of_two, round_to

# A token's logits are times, or all moved by, one of these. exp overflows fp32 from 89 on.
_HUGE_FACTORS, _HUGE_OFFSETS = (1.0, 1.0, 64.0, 2048.0), (0.0, 0.0, 200.0, -200.0, -20_000.0)

# What wrong tokens do, which entries show it, and the words for one entry by its token and column.
_Rule = tuple[str, Tensor, Callable[[int, int], str]]


@dataclass(frozen=True)
class _Breach:
    """Some tokens of a slab break one rule. The detail is of the first."""

    rule: str
    tokens: int
    detail: str


class RouterProblem(ExactProblem[RouterCase]):
    @classmethod
    def draw(cls, case: RouterCase, draws: Draws, fp8: torch.dtype) -> Self:
        operands = {"logits": _draw_logits(case, draws).to(FLOAT_DTYPES[case.dtype])}
        return cls._of(case, operands | ({"bias": _draw_bias(case, draws)} if case.bias else {}))

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        logits = arguments.tensor("logits", (None, None), *FLOAT_DTYPES.values())
        sizes = {"T": len(logits), "E": logits.shape[1], "top_k": arguments.count("top_k")}
        case = arguments.case(RouterCase, **sizes, dtype=float_format_of(logits.dtype))
        bias = {"bias": arguments.tensor("bias", (case.E,), *FLOAT_DTYPES.values())} if case.bias else {}
        if not all(tensor.isfinite().all() for tensor in (logits, *bias.values())):
            raise UsageError("the logits or the bias hold NaN or Inf, for which a router's result is not specified")
        return cls._of(case, {"logits": logits, **bias})

    @classmethod
    def _of(cls, case: RouterCase, operands: dict[str, Tensor]) -> Self:
        return cls(case, Routes.none(operands["logits"]), operands, operands["logits"].new_zeros(()))

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "bias": self.operands.get("bias")}

    def arrays(self) -> Sequence[Array]:
        ids = Array("topk_ids", self.result.shape, (torch.int32, torch.int64, torch.int16))
        return Array("topk_weights", self.result.shape, (self.result_dtype,)), ids

    def reference(self) -> Sequence[Tensor]:
        options = {name: value for name, value in self.arguments().items() if name != "logits"}
        slabs = (router(logits, self.case.top_k, **options) for logits in self.operands["logits"].split(self._slab))
        gates, ids = map(torch.cat, zip(*slabs, strict=True))
        return gates.to(self.result_dtype), ids

    def baseline(self) -> Baseline:
        logits = self.operands["logits"]
        return Baseline("eager softmax and topk alone", lambda: logits.float().softmax(1).topk(self.case.top_k))

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        return router_faults(self)

    def differing_elements(self, first: Output, second: Output, expected: Expected) -> int:
        pairs = zip(tensors_of(first), tensors_of(second), strict=True)
        return sum(int((as_bits(mine) != as_bits(theirs)).sum()) for mine, theirs in pairs)

    def compared(self, returned: Sequence[Tensor]) -> Differences:
        breaches = list(self._breaches(returned))
        if not breaches:
            return Differences(2 * self.case.routes)
        count = sum(breach.tokens for breach in breaches if breach.rule == breaches[0].rule)
        complaint = f"{count} of {self.case.T} tokens {breaches[0].rule}\n{breaches[0].detail}"
        return Differences(2 * self.case.routes, count, complaint)

    def accepts(self, returned: Sequence[Tensor]) -> bool:
        return next(self._breaches(returned), None) is None

    # The steps. A hypothesis replaces one of these.

    def scores(self, logits: Tensor) -> Range:
        return self._as_held(score_range(logits, self.case.scoring))

    def choice(self, logits: Tensor) -> Range:
        """What the experts are ranked by."""
        ranked = Range(logits, logits) if self.case.score_after_top_k else self.scores(logits)
        if not self.case.bias:
            return ranked
        bias = self._as_held(Range(self.operands["bias"].double(), self.operands["bias"].double()))
        return self._as_held(Range(ranked.low + bias.low, ranked.high + bias.high).widened(FP32.unit_roundoff))

    def within_groups(self, choice: Range, is_kept: Tensor) -> Range:
        return Range(*(end.masked_fill(~is_kept, -torch.inf) for end in (choice.low, choice.high)))

    def chosen_scores(self, logits: Tensor, ids: Tensor) -> Range:
        return self.scores(logits.gather(1, ids)) if self.case.score_after_top_k else self.scores(logits).at(ids)

    def gates(self, logits: Tensor, ids: Tensor) -> Range:
        gates = self.chosen_scores(logits, ids)
        gates = self._as_held(gates.normalized() if self.case.renormalize else gates)
        return Range(*(end * self.case.scaling_factor for end in (gates.low, gates.high))).widened(FP32.unit_roundoff)

    @property
    def group_score(self) -> str:
        return self.conventions.group_score or ("top2" if self.case.bias else "max")

    def _as_held(self, values: Range) -> Range:
        narrow = FORMAT_OF_DTYPE[self.operands["logits"].dtype]
        return values.maybe_rounded(narrow) if self.conventions.rounds_scores else values

    @property
    def _slab(self) -> int:
        return rows_per_piece(self.case.E)

    # Judging.

    def _breaches(self, returned: Sequence[Tensor]) -> Iterator[_Breach]:
        """For each slab of tokens, of the first rule that any of them breaks."""
        for first in range(0, self.case.T, self._slab):
            logits, gates, ids = (tensor[first : first + self._slab] for tensor in (self.operands["logits"], *returned))
            for rule, is_wrong, describe in self._rules(logits.double(), gates.double(), ids.long()):
                if is_wrong.any():
                    token, column = is_wrong.nonzero()[0].tolist()
                    detail = f"token {first + token} chose {ids[token].tolist()}, {describe(token, column)}"
                    yield _Breach(rule, int(is_wrong.any(1).sum()), detail)
                    break

    def _rules(self, logits: Tensor, gates: Tensor, ids: Tensor) -> Iterator[_Rule]:
        experts = self.case.E
        yield "have an id that is no expert's", (ids < 0) | (ids >= experts), lambda *_: f"but E is {experts}"
        yield "choose an expert twice", ids.sort(1).values.diff(dim=1) == 0, lambda *_: "which has one twice"
        choice, is_chosen = self.choice(logits), torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, True)
        if self.case.num_groups > 1:
            is_kept, is_wrong = self._groups(choice, is_chosen)
            choice = self.within_groups(choice, is_kept)
            is_wrong = is_wrong | (is_chosen & (choice.high == -torch.inf)).any(1, keepdim=True)
            best = f"which are not all in {self.case.topk_groups} of the best groups, ranked by {self.group_score}"
            yield "choose from the wrong groups", is_wrong, lambda *_: best

        def better(token: int, expert: int) -> str:
            least = float(choice.high[token, ids[token]].min())
            return f"of which the least ranks {least:.7g}, but expert {expert} ranks {choice.low[token, expert]:.7g}"

        yield "pass over a better expert", passed_over(choice, is_chosen), better
        allowed, fmt = self.gates(logits, ids), FORMAT_OF_DTYPE[self.result_dtype]
        low, high = round_to(allowed.low, fmt), round_to(allowed.high, fmt)

        def other_gate(token: int, slot: int) -> str:
            got, least, most = (float(tensor[token, slot]) for tensor in (gates, low, high))
            return f"and gave slot {slot} the gate {got:.9g}, where {allowed_in_words(least, most)} is allowed"

        yield "have a wrong gate", ~(((gates >= low) & (gates <= high)) | low.isnan()), other_gate

    def _groups(self, choice: Range, is_chosen: Tensor) -> tuple[Tensor, Tensor]:
        """(which experts lie in the groups that the kernel is taken to have kept, which groups it passed over)."""

        def by_group(per_expert: Tensor) -> Tensor:
            return torch.unflatten(per_expert, 1, (self.case.num_groups, -1))

        summed = 2 if self.group_score == "top2" else 1
        groups = Range(*(by_group(end).topk(summed).values.sum(2) for end in (choice.low, choice.high)))
        groups = groups.widened(FP32.unit_roundoff * (summed - 1))
        is_harmless = ~by_group(passed_over(choice, is_chosen)).any(2)
        is_kept = kept_groups(groups, self.used_groups(by_group(is_chosen)), is_harmless, self.case.topk_groups)
        return is_kept.repeat_interleave(self.case.E // self.case.num_groups, 1), passed_over(groups, is_kept)

    def used_groups(self, is_chosen: Tensor) -> Tensor:
        """From [T, groups, their experts], those that the kernel must have kept."""
        return is_chosen.any(2)


def _draw_logits(case: RouterCase, draws: Draws) -> Tensor:
    shape = (case.T, case.E)
    if case.data == "tied":
        # Few values, of which some tokens have neighbours that only fp32 tells apart.
        steps = power_of_two(draws.choice("step", [-40, -40, -11, -14], case.T, 1)).float()
        levels = draws.integers("level", -2, 1, *shape) * ~draws.one_in("all equal", 8, case.T, 1)
        return levels + steps * draws.integers("steps", 0, 3, *shape)
    logits = draws.bell("logits", *shape, dtype=FLOAT_DTYPES[case.dtype])
    if case.data == "huge":
        return logits * draws.choice("factor", _HUGE_FACTORS, case.T, 1) + draws.choice(
            "offset", _HUGE_OFFSETS, case.T, 1
        )
    return logits - 5 if case.data == "negative" else logits.mul_(2)


def _draw_bias(case: RouterCase, draws: Draws) -> Tensor:
    """About as large as the gaps between the best scores. With negative logits, every biased score is negative too."""
    unit = 2.0 ** -(case.E - 1).bit_length() if case.scoring == "softmax" and not case.score_after_top_k else 0.125
    bias = draws.integers("bias", -1, 1, case.E).float() if case.data == "tied" else draws.bell("bias", case.E)
    return bias * unit - 2 * (case.data == "negative")


PROBLEM = RouterProblem
