"""The worker's side of timing. Every entrant gets a time or a finding, whatever the others do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from moeverify.cases.case import Case
from moeverify.child.requests import Request
from moeverify.child.target import GIB, Target
from moeverify.errors import UsageError
from moeverify.outcome import Finding, Status
from moeverify.records.machine import Gpu, Machine
from moeverify.records.timing import Ceilings, Timing
from moeverify.runner.checker import Checker

# In place of a spec.
BASELINE = "the baseline"

_LEAST_CONTENDERS = 3
_MOST_CONTENDERS = 8
_LAUNCH_ONLY = "Only its launch was timed, without the preparing and finishing that it declares"


@dataclass(frozen=True)
class Pace:
    # The budget for each entrant of a race.
    seconds: float
    ceilings: Ceilings | None = None
    # The class of the Stopwatch that a child uses.
    stopwatch: str = "moeverify.bench.stopwatch:DeviceStopwatch"

    def __post_init__(self) -> None:
        if not 0 < self.seconds < math.inf:
            raise UsageError(f"--seconds must be a positive number, not {self.seconds:g}")

    def for_heats(self) -> "Pace":
        """A heat only has to tell the fast from the slow."""
        return replace(self, seconds=self.seconds / 5)


@dataclass(frozen=True)
class Entrant:
    spec: str
    case_id: str
    # As JSON. With None the kernel gets no config.
    config: str | None = None


@dataclass(frozen=True)
class MeasureCeilings(Request[Ceilings]):
    served_by = "moeverify.bench.racing:ceilings"

    pace: Pace


@dataclass(frozen=True)
class Raced:
    """Either a timing for each entrant, or whose launch could not be captured and why. The process is then spent."""

    timings: list[Timing] = field(default_factory=list)
    uncapturable: str | None = None
    reason: str = ""


@dataclass(frozen=True)
class Race(Request[Raced]):
    served_by = "moeverify.bench.racing:race"

    target: Target
    entrants: list[Entrant]
    # The specs that are not to be captured.
    eager: list[str]
    with_baseline: bool
    pace: Pace

    @property
    def specs(self) -> tuple[str, ...]:
        return tuple(entrant.spec for entrant in self.entrants)


Outcomes = dict[Entrant, Timing | Finding]


def timed_gpu(machine: Machine, command: str) -> Gpu:
    """Any GPU may get any case, so they must be alike."""
    if not machine.gpus:
        raise UsageError(
            f"{command} needs a GPU: the interpreter's times say nothing of a kernel. Try `moeverify doctor`"
        )
    kinds = {f"{gpu.name} with {gpu.compute_units} CUs" for gpu in machine.gpus}
    if len(kinds) > 1:
        raise UsageError(
            f"{command} needs GPUs of one kind, but sees {' and '.join(sorted(kinds))}. "
            "Choose with CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES"
        )
    return machine.gpus[0]


def contender_count(case: Case, target: Target) -> int:
    """How many configs to race at once. Each keeps its graph's memory, and may need operands of its own."""
    cost = case.cost()
    each = 2 * (cost.operand_bytes + cost.output_bytes) + cost.scratch_bytes
    spare = 0.8 * target.memory - target.memory_needed(case) - GIB
    return max(_LEAST_CONTENDERS, min(_MOST_CONTENDERS, int(spare / max(1, each))))


class Timer:
    """For one case. `notes` says, by spec, where a time was not taken in the usual way."""

    def __init__(self, checker: Checker, pace: Pace) -> None:
        self._checker, self._pace = checker, pace
        self._eager: list[str] = []
        self.notes: dict[str, dict[str, None]] = {}

    def ceilings(self) -> Ceilings:
        return self._checker.alone(MeasureCeilings(self._pace))

    def race(self, entrants: Sequence[Entrant], with_baseline: bool = False) -> Outcomes:
        """A race that goes wrong is run again by each entrant alone, which shows whose fault it was."""
        if not entrants:
            return {}
        try:
            return dict(zip(entrants, self._together(entrants, with_baseline), strict=True))
        except Finding as finding:
            self._checker.sandbox.replace_child()
            if len(entrants) == 1 and not with_baseline:
                return {entrants[0]: finding}
            cause = finding.message.splitlines()[0]
        alone = {entrant: self.race([entrant])[entrant] for entrant in entrants}
        sound = [entrant for entrant in entrants if isinstance(alone[entrant], Timing)]
        if len(sound) < len(entrants):
            return alone | self.race(sound, with_baseline)
        for entrant in entrants:
            self._note(entrant.spec, f"Timed alone, because timing side by side failed: {cause}")
        return alone

    def _together(self, entrants: Sequence[Entrant], with_baseline: bool) -> list[Timing]:
        race = Race(self._checker.target, list(entrants), self._eager, with_baseline, self._pace)
        while owner := (raced := self._checker.alone(race)).uncapturable:
            self._checker.sandbox.replace_child()
            self._eager.append(owner)
            self._note(owner, f"Timed eagerly, because it cannot be captured in a graph: {raced.reason}")
            race = replace(race, eager=self._eager)
        for entrant, timing in zip(entrants, raced.timings, strict=True):
            if timing.is_launch_only:
                self._note(entrant.spec, _LAUNCH_ONLY)
        return raced.timings

    def _note(self, spec: str, note: str) -> None:
        self.notes.setdefault(spec, {}).setdefault(note)


def fields_of(outcome: Timing | Finding) -> dict[str, Any]:
    """As a result has them."""
    if isinstance(outcome, Timing):
        return {"status": Status.PASSED, "timing": outcome}
    call = outcome.call or "timed call"
    return {"status": outcome.status, "message": f"{call}: {outcome.message}", "call": call}
