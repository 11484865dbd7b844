"""The end of a night, as plain lines."""

from collections.abc import Iterator

from moeverify.records.night import Fault, KnownFailure, Night
from moeverify.records.rounds import Change
from moeverify.reports.changes import change_lines, titled_lines
from moeverify.reports.failures import result_lines
from moeverify.reports.figures import Table
from moeverify.reports.text import counted, printable


def night_lines(night: Night) -> list[str]:
    """The faults first, and the verdict last."""
    return [printable(line) for line in _night_lines(night)]


def _night_lines(night: Night) -> Iterator[str]:
    for fault in night.faults:
        yield from _fault_lines(fault)
    if night.comparison:
        yield from change_lines(night.comparison)
    yield from titled_lines(_known("Unexpected passes", [entry for entry in night.known if entry.is_unexpected_pass]))
    yield from titled_lines(_known("Known failures", [entry for entry in night.known if entry.failed]))
    idle = [entry for entry in night.known if not (entry.failed or entry.passed)]
    yield from titled_lines(_known("In the ledger, but no such case passed or failed so", idle))
    yield ""
    yield from (f"{step.name}: {step.outcome}. {step.message}" for step in night.steps if step.outcome != "done")
    if night.suspected and night.comparison:
        confirmed = sum(timing.change is Change.SLOWER for timing in night.comparison.timings)
        yield f"{counted(len(night.suspected), 'suspected slowdown')} measured again, and {confirmed} confirmed."
    if night.baseline:
        yield f"Compared with {night.baseline}, the last good night on {night.hardware}."
    else:
        yield f"There is no good night on {night.hardware} to compare with."
    if night.is_good:
        yield "Tonight is the next baseline."
    elif night.comparison and not (night.faults or night.failed_steps):
        yield "If these changes are meant, `moeverify nightly --accept` makes a new baseline."
    yield night.headline


def _fault_lines(fault: Fault) -> Iterator[str]:
    age = f"Failing since {fault.since}" if fault.since else "New"
    yield f"\n{age}: {counted(len(fault.cases), 'case')} of {fault.result.kernel}: {fault.title}"
    yield from result_lines(fault.result)
    conditions = f" It fails this way only when {' and '.join(fault.conditions)}." if fault.conditions else ""
    yield f"    Shrunk.{conditions}" if fault.is_shrunk else "    Not shrunk."


def _known(title: str, entries: list[KnownFailure]) -> Table:
    rows = [(e.kernel, e.symptom, str(len(e.failed)), str(e.passed), " ".join(e.reason.split())) for e in entries]
    return Table(title, ("kernel", "symptom", "failed", "passed", "reason"), rows)
