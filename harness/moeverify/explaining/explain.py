"""From a wrong output to its explanation."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from moeverify.causes import Cause
from moeverify.explaining.exactly import explain_exactly
from moeverify.explaining.fitting import Fitter
from moeverify.explaining.places import places
from moeverify.explaining.reading import stale_hypotheses, stride_hypotheses
from moeverify.explaining.routing import gate_hypotheses, id_hypotheses
from moeverify.explaining.storing import storing_hypotheses
from moeverify.explaining.wrongness import Sample, Wrongness
from moeverify.ops.exact import ExactProblem
from moeverify.ops.hypothesis import Hypothesis, Scene, Standing
from moeverify.results.explanation import Explanation
from moeverify.verdict.expectation import Piece

# To be named, a cause must foretell so many bits of the errors, and twice as many as any other that fits.
LEAST_BITS = 12.0
_WORST_ELEMENTS = 5


@dataclass(frozen=True)
class _Fit:
    cause: Cause
    description: str
    standing: Standing
    bits: float


def explain(
    scene: Scene[Any],
    expected: Callable[[], Iterable[Piece]],
    causes: Iterable[str] = Cause,
    without_poison: Callable[[], Scene[Any] | None] = lambda: None,
) -> Explanation:
    """Only `causes` are considered. `without_poison` repeats the call with no NaN to be found in memory."""
    if step := scene.problem.step_at_fault(scene.output, scene.numerics):
        problem, output = step
        part = Scene(problem, scene.numerics, problem.output_form(()), output, scene.sorted_rows)
        return explain(part, partial(problem.expected, scene.numerics), causes)
    if isinstance(scene.problem, ExactProblem):
        return explain_exactly(scene, set(causes), without_poison)
    wrongness, wanted = Wrongness(scene.output, scene.form, expected()), set(causes)
    if wanted and wrongness.not_finite and (calmer := without_poison()):
        # NaN is the same whatever was done to it, so it fits too much.
        finite = Wrongness(calmer.output, calmer.form, expected())
        fits = _fits(calmer, finite, wanted) if finite.wrong else []
        if not finite.not_finite:
            effect = "the errors are finite" if finite.wrong else "the output is right, so it multiplies them by zero"
            words = f"it reads memory outside its inputs, or unwritten; if that holds finite values, {effect}"
            fits.append(_Fit(Cause.READS_POISON, words, Standing.LAST_RESORT, LEAST_BITS))
    else:
        fits = _fits(scene, wrongness, wanted) if wanted else []
    ranked = _ranked([fit for fit in fits if fit.cause in wanted])
    return Explanation(
        _named(ranked),
        {fit.cause.value: fit.description for fit in ranked},
        places(scene, wrongness),
        wrongness.worst(_WORST_ELEMENTS),
        wrongness.heat_map(),
    )


def _fits(scene: Scene[Any], wrongness: Wrongness, wanted: set[str]) -> list[_Fit]:
    if (sample := wrongness.sample) is None:
        return []
    if wrongness.wrong and wrongness.junk == wrongness.wrong:
        words = "every wrong element still holds the poison of a buffer that the kernel allocated"
        return [_Fit(Cause.UNWRITTEN, words, Standing.ORDINARY, 2 * LEAST_BITS)]
    fitter = Fitter(scene, wrongness, sample)
    fits = [
        _Fit(hypothesis.cause, hypothesis.description, hypothesis.standing, bits)
        for hypothesis in _hypotheses(scene, wrongness, sample)
        if hypothesis.cause in wanted and (bits := fitter.evidence(hypothesis)) is not None
    ]
    if wrongness.wrong and wrongness.zeros == wrongness.wrong:
        words = "every wrong element is zero, as in a zeroed buffer that nothing wrote to"
        fits.append(_Fit(Cause.UNWRITTEN, words, Standing.HINT, LEAST_BITS))
    return fits


def _hypotheses(scene: Scene[Any], wrongness: Wrongness, sample: Sample) -> Iterator[Hypothesis]:
    yield from storing_hypotheses(scene, wrongness, sample)
    for family in (gate_hypotheses, id_hypotheses, stride_hypotheses, stale_hypotheses):
        yield from family(scene)
    if find_spec(own := f"moeverify.ops.{scene.problem.case.op}.hypotheses"):
        yield from import_module(own).hypotheses(scene)


def _ranked(fits: list[_Fit]) -> list[_Fit]:
    """The best cause, and its close rivals. The vaguer standings count only if nothing better fits."""
    for standings in ((Standing.ORDINARY, Standing.UNPROVEN), (Standing.LAST_RESORT,), (Standing.HINT,)):
        best: dict[Cause, _Fit] = {}
        for fit in sorted(fits, key=lambda fit: -round(fit.bits, 3)):
            if fit.standing in standings:
                best.setdefault(fit.cause, fit)
        if ranked := list(best.values()):
            return [fit for fit in ranked if 2 * fit.bits >= ranked[0].bits or fit.standing is Standing.HINT]
    return []


def _named(ranked: list[_Fit]) -> str | None:
    if len(ranked) != 1 or ranked[0].standing in (Standing.UNPROVEN, Standing.HINT) or ranked[0].bits < LEAST_BITS:
        return None
    return ranked[0].cause.value
