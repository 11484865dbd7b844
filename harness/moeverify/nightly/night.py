"""A whole night, from its settings to its report."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from moeverify.compare.changes import compared
from moeverify.compare.pairing import by_subject
from moeverify.errors import UsageError
from moeverify.nightly.faults import faults_of, known_failures, unexcused
from moeverify.nightly.history import Past, hardware_of, point_of
from moeverify.nightly.programme import Programme
from moeverify.nightly.settings import Settings
from moeverify.nightly.steps import Steps
from moeverify.outcome import Status
from moeverify.records.comparison import Comparison, TimeChange
from moeverify.records.folder import RunFolder
from moeverify.records.merging import merged
from moeverify.records.night import NIGHT_FILE, Night, Step
from moeverify.records.rounds import Change, least_effect
from moeverify.records.run import Run
from moeverify.reports.files import write_reports
from moeverify.reports.text import counted
from moeverify.runner.planning import Planner, RunPlan
from moeverify.runner.recording import command_line, new_folder, new_run, now


def run_night(settings: Settings, launcher: Sequence[str], seed: int, accept: bool) -> tuple[Night, Path]:
    """With the path of its report."""
    with closing(Planner(settings.conditions)) as planner:
        machine, hardware = planner.machine, hardware_of(planner.machine, planner.target)
        path = new_folder(settings.history)
        past, steps = Past.read(settings.history, hardware), Steps(path, launcher)
        for damage in past.damages:
            steps.note(Step("an earlier night", "skipped", damage))
        programmes = list(_programmes(planner, settings, steps, past.baseline))
    runs = [run for programme in programmes for run in programme.runs(machine, seed, past.failed_cases()) if run]
    run = _whole(runs) if runs else new_run(RunPlan(machine, settings.conditions, {}, []))
    night = Night(hardware, seed, steps.taken, past.baseline_name)
    if past.baseline:
        night.suspected = suspects(compared(past.baseline, run))
        run = measured_again(run, night.suspected, programmes)
        night.comparison = compared(past.baseline, run)
        night.comparison.new_failures = unexcused(settings.ledger, night.comparison.new_failures)
    night.known = known_failures(settings.ledger, run)
    night.faults = faults_of(run, past.recent, settings, steps)
    # What a broken night left out would never be missed again.
    night.is_accepted = accept and not night.failed_steps
    if night.failed_steps:
        run.shortfalls.append(f"{counted(night.failed_steps, 'step')} failed")
    gaps = [*run.shortfalls, *_gaps(run, night, past.baseline), *(() if night.faults else _only_excused(run))]
    night.gaps = list(dict.fromkeys(gaps))
    night.unsettled = [] if night.is_accepted else list(_unsettled_failures(past, programmes, run))
    night.warnings = run.warnings
    night.history = past.trend(point_of(path.name, run, night))
    skipped = [f"{step.name}: {step.outcome}. {step.message}" for step in steps.taken if step.outcome != "done"]
    run = replace(run, remarks=[*run.remarks, *settings.remarks, *skipped], finished=now())
    with closing(RunFolder(path)) as folder:
        folder.save(run)
        folder.write(NIGHT_FILE, night.to_text())
        return night, write_reports(folder, run)


def _programmes(planner: Planner, settings: Settings, steps: Steps, baseline: Run | None) -> Iterator[Programme]:
    # A kernel that no longer loads cannot tell its op, and would fail on the cases of them all.
    parts = baseline.all_parts if baseline else []
    former_ops = {kernel.spec: op for part in parts for op, kernel in part.kernels.items()}
    for named in settings.kernels:
        try:
            kernels = planner.kernels(named.spec, [named.op] if named.op else [])
        except UsageError as error:
            steps.note(Step(f"{named.spec or 'the built-in kernels'}, load", "failed", str(error)))
            continue
        for op, kernel in kernels.items():
            if not kernel.load_failure or named.op or former_ops.get(kernel.spec, op) == op:
                yield Programme(settings, steps, op, kernel)


def _whole(runs: list[Run]) -> Run:
    """Steps overlap, as when two suites share a case, and it must count once."""
    run = merged(runs, command_line())
    return replace(run, results=[result for cases in by_subject(run.results).values() for result in cases.values()])


def _unsettled_failures(past: Past, programmes: list[Programme], run: Run) -> Iterator[list[str]]:
    judged = {(result.kernel, result.case) for result in run.results if result.has_verdict and not result.is_only_built}
    for name, case in dict.fromkeys(past.failed_cases()):
        for kernel in (programme.kernel for programme in programmes if programme.is_called(name, case)):
            if kernel.load_failure or not judged & {(kernel.name, case), (kernel.spec, case)}:
                yield [name, case]


def _only_excused(run: Run) -> Iterator[str]:
    """A ledger may excuse errors, but a kernel that raises them on every case has not been checked."""
    for record in run.kernel_records:
        outputs = (r for r in record.results if r.judges_kernel and r.status in (Status.PASSED, Status.MISMATCH))
        if record.is_judged and not record.is_only_built and not any(outputs):
            yield f"no output of {record.name} was judged"


def _gaps(run: Run, night: Night, baseline: Run | None) -> list[str]:
    """A time that could not be compared, as when a kernel now escapes its graph, must not slip into the baseline."""
    if not (night.comparison and baseline) or night.is_accepted:
        return run.gaps
    uncompared = sum(bool(result.timing) for result in baseline.results) - len(night.comparison.timings)
    counts = ((len(unsettled(night.comparison)), "slowdown", "undecided"), (uncompared, "time", "not compared"))
    return [*night.comparison.gaps, *(f"{counted(count, noun)} {how}" for count, noun, how in counts if count)]


def suspects(comparison: Comparison) -> list[TimeChange]:
    return [timing for timing in comparison.timings if timing.change is Change.SLOWER or _looks_slower(timing, 1)]


def unsettled(comparison: Comparison) -> list[TimeChange]:
    """They are not shown to be slower, but a baseline that took them in could hide a slowdown for good."""
    return [timing for timing in comparison.timings if _looks_slower(timing, 2)]


def measured_again(run: Run, suspected: Sequence[TimeChange], programmes: Sequence[Programme]) -> Run:
    """A neighbour or a hot card seldom strikes the same shape twice.

    The second measurement takes the place of the first, so that a fluke does not become the baseline either.
    """
    fresh = {}
    for programme in programmes:
        names = {timing.case: timing.kernel for timing in suspected if programme.is_called(timing.kernel, timing.case)}
        if names and (again := programme.measure_again(names)):
            for result in again.results:
                if result.status is not Status.INVALID:
                    fresh[names[result.case], result.case, result.label] = replace(result, kernel=names[result.case])
    return replace(run, results=[fresh.get((r.kernel, r.case, r.label), r) for r in run.results])


def _looks_slower(timing: TimeChange, effects: int) -> bool:
    return timing.change is Change.UNDECIDED and timing.after - timing.before > effects * least_effect(timing.before)
