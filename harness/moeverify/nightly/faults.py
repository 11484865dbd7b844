"""Telling known failures from the others, and shrinking those."""

import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from moeverify.child.target import Conditions
from moeverify.nightly.ledger import LedgerEntry
from moeverify.nightly.settings import Settings
from moeverify.nightly.steps import Steps
from moeverify.outcome import Status
from moeverify.records.grouping import Group, groups_of, smallest_first
from moeverify.records.night import Fault, KnownFailure, Night, Step
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.reports.failures import shrink_command
from moeverify.runner.replay import replaying
from moeverify.shrink import shrink as shrinking

_MOST_SHRUNK = 10


def known_failures(ledger: Sequence[LedgerEntry], run: Run) -> list[KnownFailure]:
    def tonight(entry: LedgerEntry) -> KnownFailure:
        failed = [[r.case, r.kernel, r.arch, r.evidence] for r in smallest_first(filter(entry.covers, run.failures))]
        passed = sum(result.status is Status.PASSED and entry.applies_to(result) for result in run.results)
        return KnownFailure(entry.kernel, entry.symptom, entry.reason, failed, passed)

    return list(map(tonight, ledger))


def unexcused(ledger: Sequence[LedgerEntry], failures: Iterable[Result]) -> list[Result]:
    return [result for result in failures if not any(entry.covers(result) for entry in ledger)]


def faults_of(run: Run, recent: Mapping[str, Night], settings: Settings, steps: Steps) -> list[Fault]:
    """Tonight's own come first, both in the report and for the shrinker."""
    dated = [(_since(group, recent), group) for group in groups_of(unexcused(settings.ledger, run.failures))]
    faults: list[Fault] = []
    for since, group in sorted(dated, key=lambda pair: pair[0] is not None):
        fault = Fault(group.title, [member.case for member in group.members], group.smallest, since=since)
        # The smallest may fit several causes, and the shrinker holds on to one only if it starts with one.
        start = next((m for m in group.members if m.cause == group.cause and shrink_command(m)), None)
        if start and settings.shrink_seconds and len(faults) < _MOST_SHRUNK and not steps.is_interrupted:
            fault = _try_to_shrink(fault, start, settings, steps)
        faults.append(fault)
    return faults


def _since(group: Group, recent: Mapping[str, Night]) -> str | None:
    """A title's first words are its cause or its status."""
    cases, kind = {member.case for member in group.members}, (group.smallest.kernel, group.title.partition(":")[0])
    for name, night in recent.items():
        for fault in night.faults:
            if (fault.result.kernel, fault.title.partition(":")[0]) == kind and cases & set(fault.cases):
                return fault.since or name
    return None


def _try_to_shrink(fault: Fault, start: Result, settings: Settings, steps: Steps) -> Fault:
    """The failure stands, whatever becomes of this."""
    began, outcome = time.monotonic(), "failed"
    try:
        fault, message = _shrunk(fault, start, settings.conditions, settings.shrink_seconds)
        outcome = "done" if fault.is_shrunk else "skipped"
    except KeyboardInterrupt:
        steps.is_interrupted, message = True, "The night was interrupted."
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
    seconds = round(time.monotonic() - began, 1)
    steps.note(Step(f"{start.kernel}, shrink", outcome, message, shrink_command(start) or "", seconds))
    return fault


def _shrunk(fault: Fault, start: Result, conditions: Conditions, seconds: float) -> tuple[Fault, str]:
    # Only its command says which earlier cases a failure needs.
    options = list(pairwise(shlex.split(start.repro or "")))
    after = [value for option, value in options if option == "--after"]
    with replaying(start.case, dict(options)["--kernel"], after, conditions) as replay:
        if replay.kernel.load_failure:
            return fault, "The kernel did not load, whatever the case."
        first, runs = shrinking.first_failure(replay, seconds)
        if not first.status.is_failure:
            return fault, f"{start.case} did not fail again, so it is flaky."
        shrunk = shrinking.Shrunk(first, replay.case, replay.after, first)
        shrinking.shrink(replay, shrunk, runs, seconds, lambda case: None)
    result = replace(shrunk.result, kernel=start.kernel)
    message = f"{'Shrunk to' if shrunk.is_complete else 'Out of time at'} {result.case}"
    return replace(fault, result=result, is_shrunk=True, conditions=shrunk.conditions), message
