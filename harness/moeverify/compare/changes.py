"""Finding what changed between two runs."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from moeverify.compare.environment import environment_changes
from moeverify.compare.pairing import SUBJECT_LIKENESSES, Subject, by_subject, paired
from moeverify.compare.speed import time_changes
from moeverify.compare.work import work_changes, work_rises
from moeverify.outcome import NOT_RUN, Status
from moeverify.records.build import Build
from moeverify.records.comparison import Comparison, Difference
from moeverify.records.result import Result
from moeverify.records.run import Run

# Each figure, and the least step that counts. Atomic sums move them a little from run to run.
_FIGURES = {
    "RMS / limit": ("rms_share", 0.05),
    "bias / limit": ("bias_share", 0.05),
    "error / bound": ("bound_share", 0.05),
    "relative L2": ("relative_l2", 1e-7),
}
_LEAST_DRIFT = 1.25

# The same launch, and then the same function under other tiles.
_LIKENESSES: Sequence[Callable[[Build], Hashable]] = (
    lambda build: build.key,
    lambda build: (build.name, build.declared_config, build.over_2gib),
    lambda build: (build.name, build.over_2gib),
)


def compared(base: Run, new: Run) -> Comparison:
    found = Comparison(environment=environment_changes(base, new))
    befores, afters = by_subject(base.results), by_subject(new.results)
    pairs, subjects = [], list(paired(sorted(befores), sorted(afters), SUBJECT_LIKENESSES))
    for old_subject, subject in subjects:
        before, after = befores[old_subject] if old_subject else {}, afters[subject] if subject else {}
        if old_subject and subject and old_subject != subject:
            found.remarks.append(f"{subject} is compared with {old_subject}.")
        expected, planned = _planned(base, old_subject), _planned(new, subject)
        causes = {result.cause for result in before.values() if result.cause}
        for case, result in after.items():
            if case in before:
                pairs.append((before[case], result))
            elif result.status.is_failure:
                is_old = case not in planned and result.cause in causes
                (found.persisting if is_old else found.new_failures).append(result)
                found.earlier_statuses.append(Difference.at(result, "status", NOT_RUN, result.status))
        lost = (result for case, result in before.items() if case not in after and case in expected)
        found.no_longer_run += [Difference.at(r, "status", r.status, NOT_RUN) for r in lost if r.has_verdict]
    lost_count, found.shared = len(found.no_longer_run), len(pairs)
    for earlier, later in pairs:
        _note(found, earlier, later)
        found.resources += resource_changes(earlier, later)
        found.more_work += work_rises(earlier, later)
        found.work_changes += work_changes(earlier, later)
    found.timings, remarks = time_changes(base, new, pairs)
    found.remarks += remarks
    # A failure that is now refused is not fixed: nothing is known of it any more.
    refused = sum(before.status.is_failure and after.status is Status.UNSUPPORTED for before, after in pairs)
    counts = {"no longer run": lost_count, "failed before and now refused": refused}
    found.gaps = [*new.gaps, *(f"{count} {what}" for what, count in counts.items() if count)]
    # Two runs of the fuzzer need share only their kernel.
    if not pairs and (base.planned or not any(all(pair) for pair in subjects)):
        found.gaps.append("the runs share no case")
    return found


def _planned(run: Run, subject: Subject | None) -> set[str]:
    """Its other cases were drawn by the fuzzer, and the next run draws others."""
    parts = run.parts_under(subject.label) if subject else []
    return {case for part in parts if subject and subject.kernel_in(part) for case in part.planned}


def _note(found: Comparison, before: Result, after: Result) -> None:
    difference = Difference.at(after, "status", before.status, after.status)
    if after.status.is_failure:
        (found.persisting if _fail_alike(before, after) else found.new_failures).append(after)
        found.earlier_statuses.append(difference)
    elif after.status is Status.PASSED and before.status.is_failure:
        found.fixes.append(difference)
    elif after.status is Status.PASSED:
        found.drifts += _drifts(before, after)
    elif after.status is Status.UNSUPPORTED and before.status is Status.PASSED:
        found.now_unsupported.append(difference)
    elif before.has_verdict:
        found.no_longer_run.append(difference)


def _fail_alike(before: Result, after: Result) -> bool:
    """Messages are left out, because they name source lines, which any edit moves."""
    return before.status is after.status and len({before.cause, after.cause} - {None}) < 2


def _drifts(before: Result, after: Result) -> Iterator[Difference]:
    """The figures move together, so the first that moved speaks for all."""
    if not (before.accuracy and after.accuracy):
        return
    for what, (name, least_step) in _FIGURES.items():
        old, new = getattr(before.accuracy, name), getattr(after.accuracy, name)
        if abs(new - old) > least_step and max(old, new) > _LEAST_DRIFT * min(old, new):
            yield Difference.at(after, what, f"{old:.3g}", f"{new:.3g}")
            return


def resource_changes(before: Result, after: Result) -> Iterator[Difference]:
    if before.builds == after.builds:
        return
    for old, new in paired(before.builds, after.builds, _LIKENESSES):
        if old and new:
            was, now = _figures(old), _figures(new)
            changed = (name for name in was if was[name] != now[name])
            yield from (Difference.at(after, f"{name} of {_title(new)}", was[name], now[name]) for name in changed)
        elif build := old or new:
            configs = (one.config if one else "none" for one in (old, new))
            yield Difference.at(after, f"launch of {_title(build)}", *configs)


def _title(build: Build) -> str:
    return (
        build.name
        + (f" under {build.declared_config}" if build.declared_config else "")
        + (" over 2 GiB" if build.over_2gib else "")
    )


def _figures(build: Build) -> dict[str, object]:
    instructions = ", ".join(f"{count} x {name}" for name, count in sorted(build.matrix_instructions.items()))
    return {
        "config": build.config,
        "registers": build.registers,
        "spills": build.spills,
        "scratch": build.scratch,
        "LDS": build.lds,
        "occupancy": build.occupancy,
        "matrix instructions": instructions or "none",
        "flags": ", ".join(build.flags) or "none",
    }
