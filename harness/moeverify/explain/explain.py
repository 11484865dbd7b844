"""From a wrong output to its explanation."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from moeverify.conventions import with_advice
from moeverify.explain.error_map import ErrorMap, Sample
from moeverify.explain.facts import facts
from moeverify.explain.fitting import Fitter
from moeverify.explain.inputs import input_hypotheses
from moeverify.explain.places import places
from moeverify.explain.storing import storing_hypotheses
from moeverify.ops.exact import ExactProblem
from moeverify.ops.hypothesis import Hypothesis, Scene, Strength
from moeverify.ops.problem import Part
from moeverify.oracle.expectation import Piece
from moeverify.oracle.output import Arrays, tensors_of
from moeverify.outcome import Cause
from moeverify.records.result import Explanation, HeatMap

# To be named, a cause must foretell so many bits of the errors, and twice as many as any other that fits.
LEAST_BITS = 12.0
_WORST_ELEMENTS = 5


@dataclass(frozen=True)
class _Fit:
    cause: Cause
    description: str
    strength: Strength
    bits: float


def explain(
    scene: Scene[Any],
    expected: Callable[[], Iterable[Piece]],
    causes: Iterable[str] = Cause,
    without_poison: Callable[[], Scene[Any] | None] = lambda: None,
) -> Explanation:
    """Only `causes` are considered. `without_poison` repeats the call with no NaN to be found in memory."""
    if wrong := next((part for part in _parts(scene) if part.verdict.complaint), None):
        return _explain_part(scene, wrong, causes, without_poison)
    if isinstance(scene.problem, ExactProblem):
        return _explain_exactly(scene, set(causes), without_poison)
    errors, wanted = ErrorMap(scene.output, scene.form, expected()), set(causes)
    if wanted and errors.not_finite and (calmer := without_poison()):
        # NaN is the same whatever was done to it, so it fits too much.
        finite = ErrorMap(calmer.output, calmer.form, expected())
        fits = _fits(calmer, finite, wanted) if finite.wrong else []
        if not finite.not_finite:
            effect = "the errors are finite" if finite.wrong else "the output is right, so it multiplies them by zero"
            words = f"it reads memory outside its inputs, or unwritten; if that holds finite values, {effect}"
            fits.append(_Fit(Cause.READS_POISON, words, Strength.LAST_RESORT, LEAST_BITS))
    else:
        fits = _fits(scene, errors, wanted) if wanted else []
    ranked = _ranked([fit for fit in fits if fit.cause in wanted])
    cause, where = _named(ranked), places(scene, errors)
    return Explanation(
        cause,
        {fit.cause.value: fit.description for fit in ranked},
        where,
        errors.worst(_WORST_ELEMENTS),
        errors.heat_map(),
        list(facts(scene, errors, where, expected())) if cause is None and len(wanted) == len(Cause) else [],
    )


def _parts(scene: Scene[Any]) -> Iterable[Part]:
    return scene.problem.parts(scene.output, scene.numerics) if isinstance(scene.output, Arrays) else ()


def _explain_part(
    whole: Scene[Any], wrong: Part, causes: Iterable[str], without_poison: Callable[[], Scene[Any] | None]
) -> Explanation:
    def scene_of(part: Part) -> Scene[Any]:
        form = part.problem.output_form(())
        return Scene(part.problem, whole.numerics, form, part.output, whole.sorted_rows, stored_by=whole.stored_by)

    def calmer() -> Scene[Any] | None:
        parts = _parts(again) if (again := without_poison()) else ()
        return next((scene_of(part) for part in parts if part.name == wrong.name), None)

    return explain(scene_of(wrong), partial(wrong.problem.expected_output, whole.numerics), causes, calmer)


def _explain_exactly(
    scene: Scene[Any], wanted: set[str], without_poison: Callable[[], Scene[Any] | None]
) -> Explanation:
    """A cause fits only if it gives every judged entry. The complaint has already said where the errors are."""
    problem, returned = scene.problem, tensors_of(scene.output)
    fits: dict[str, str] = {}
    for hypothesis in itertools.chain(problem.faults(scene), input_hypotheses(scene)) if wanted else ():
        assert isinstance(hypothesis.problem, ExactProblem)
        if hypothesis.cause in wanted and hypothesis.problem.accepts(returned):
            fits.setdefault(hypothesis.cause.value, hypothesis.description)
    if not fits and Cause.UNWRITTEN in wanted and problem.is_unwritten((without_poison() or scene).output):
        fits[Cause.UNWRITTEN.value] = "every wrong entry still holds the poison of a buffer that the kernel allocated"
    return Explanation(next(iter(fits)) if len(fits) == 1 else None, fits, {}, [], HeatMap("", 0, "", 0, []))


def _fits(scene: Scene[Any], errors: ErrorMap, wanted: set[str]) -> list[_Fit]:
    if (sample := errors.sample) is None:
        return []
    if errors.wrong and errors.junk == errors.wrong:
        words = "every wrong element still holds the poison of a buffer that the kernel allocated or was given"
        if list(scene.form.axes)[:-1] == ["token"] and not (errors.wrong_rows & scene.problem.routes.live.any(1)).any():
            words = with_advice("the rows of tokens that have no route are not written", leaves_unwritten=True)
        return [_Fit(Cause.UNWRITTEN, words, Strength.ORDINARY, 2 * LEAST_BITS)]
    fitter = Fitter(scene, errors, sample)
    fits = [
        _Fit(hypothesis.cause, hypothesis.description, hypothesis.strength, bits)
        for hypothesis in _hypotheses(scene, errors, sample)
        if hypothesis.cause in wanted and (bits := fitter.evidence(hypothesis)) is not None
    ]
    if not scene.output.values.float().any():  # Too many faults give nothing but zeros.
        fits = [replace(fit, strength=Strength.HINT) for fit in fits]
    if errors.wrong and errors.zeros == errors.wrong:
        words = "every wrong element is zero, as in a zeroed buffer that nothing wrote to"
        fits.append(_Fit(Cause.UNWRITTEN, words, Strength.HINT, LEAST_BITS))
    return fits


def _hypotheses(scene: Scene[Any], errors: ErrorMap, sample: Sample) -> Iterator[Hypothesis]:
    yield from storing_hypotheses(scene, errors, sample)
    yield from input_hypotheses(scene)
    yield from scene.problem.faults(scene)


def _ranked(fits: list[_Fit]) -> list[_Fit]:
    """The best cause, and its close rivals. The vaguer strengths count only if nothing better fits."""
    for strengths in ((Strength.ORDINARY, Strength.UNPROVEN), (Strength.LAST_RESORT,), (Strength.HINT,)):
        best: dict[Cause, _Fit] = {}
        for fit in sorted(fits, key=lambda fit: -round(fit.bits, 3)):
            if fit.strength in strengths:
                best.setdefault(fit.cause, fit)
        if ranked := list(best.values()):
            return [fit for fit in ranked if 2 * fit.bits >= ranked[0].bits or fit.strength is Strength.HINT]
    return []


def _named(ranked: list[_Fit]) -> str | None:
    if len(ranked) != 1 or ranked[0].strength in (Strength.UNPROVEN, Strength.HINT) or ranked[0].bits < LEAST_BITS:
        return None
    return ranked[0].cause.value
