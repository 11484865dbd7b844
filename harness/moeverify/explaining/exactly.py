"""Explaining an output that is compared exactly. A cause fits only if it gives every judged entry."""

from collections.abc import Callable, Iterator
from typing import Any

from moeverify.causes import Cause
from moeverify.explaining.reading import stale_hypotheses, stride_hypotheses
from moeverify.explaining.routing import gate_hypotheses, id_hypotheses
from moeverify.ops.arrays import tensors_of
from moeverify.ops.exact import ExactProblem
from moeverify.ops.hypothesis import Scene
from moeverify.results.explanation import Explanation, HeatMap


def explain_exactly(
    scene: Scene[Any], wanted: set[str], without_poison: Callable[[], Scene[Any] | None]
) -> Explanation:
    """The complaint has already said where the errors are."""
    fits: dict[str, str] = {}
    for cause, words in _fitting(scene, wanted) if wanted else ():
        fits.setdefault(cause.value, words)
    if not fits and Cause.UNWRITTEN in wanted and scene.problem.is_unwritten((without_poison() or scene).output):
        fits[Cause.UNWRITTEN.value] = "every wrong entry still holds the poison of a buffer that the kernel allocated"
    return Explanation(next(iter(fits)) if len(fits) == 1 else None, fits, {}, [], HeatMap("", 0, "", 0, []))


def _fitting(scene: Scene[Any], wanted: set[str]) -> Iterator[tuple[Cause, str]]:
    returned, operands = tensors_of(scene.output), scene.problem.case.operands
    families = [stride_hypotheses, stale_hypotheses]
    families += [id_hypotheses] * ("topk_ids" in operands) + [gate_hypotheses] * ("topk_weights" in operands)
    guesses = ((each.cause, each.description, each.problem) for family in families for each in family(scene))
    for source in (scene.problem.mistakes(), guesses):
        for cause, words, problem in source:
            assert isinstance(problem, ExactProblem)
            if cause in wanted and problem.accepts(returned):
                yield cause, words
