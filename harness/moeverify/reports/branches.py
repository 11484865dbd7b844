"""The branches of a kernel's source that no case took, and those that only its failures took."""

from collections.abc import Iterator, Sequence

from moeverify.outcome import Status
from moeverify.records.branches import Branch
from moeverify.records.result import INTERPRETED, Result
from moeverify.reports.figures import Table
from moeverify.reports.summary import grouped
from moeverify.reports.text import counted

# With fewer, a branch may have been missed by chance.
_LEAST_PASSES = 8
_MOST_IN_TERMINAL, _MOST_TELLING = 6, 2
_READ = "In compiled Triton code, a branch whose condition depends on loaded data counts as taken."


def never_reached(results: Sequence[Result]) -> list[Branch]:
    """Of one kernel's results. A branch that lies within another which was never reached is left out."""
    taken = set().union(*(points_taken(result) for result in results if result.has_verdict))
    return _outermost([branch for branch in listed_branches(results) if (branch.file, branch.point) not in taken])


def branch_tables(results: Sequence[Result]) -> list[Table]:
    totals, rows = [], []
    for kernel, own in _by_kernel(results):
        missed, launches = never_reached(own), {launch for result in own for launch in result.launches}
        totals.append((kernel, str(len(listed_branches(own))), str(len(missed)), str(len(launches))))
        rows += [(kernel, branch.place, branch.function, branch.when) for branch in missed]
    explanation = "A pass says nothing of these lines. Blocks that only raise an error are left out."
    is_compiled = any(result.launches and result.evidence != INTERPRETED for result in results)
    return [
        Table("Source reached", ("kernel", "branches", "never reached", "distinct launches"), totals),
        Table(
            "Never reached",
            ("kernel", "lines", "in", "run when"),
            rows,
            f"{explanation} {_READ}" if is_compiled else explanation,
        ),
    ]


def branch_lines(results: Sequence[Result]) -> Iterator[str]:
    """For the terminal, which leaves out runs of a few cases."""
    for kernel, own in _by_kernel(results):
        if len(own) >= _LEAST_PASSES and (missed := never_reached(own)):
            yield f"{kernel}: no case reached {len(missed)} of the {len(listed_branches(own))} branches in its source."
            # The longest first.
            shown = sorted(missed, key=lambda branch: abs(branch.point) - branch.last_line)[:_MOST_IN_TERMINAL]
            yield from (f"    {branch}" for branch in missed if branch in shown)
            if len(missed) > len(shown):
                yield f"    The report has the other {len(missed) - len(shown)}."


def telling_branches(failures: Sequence[Result], results: Sequence[Result]) -> list[str]:
    """In sentences, the branches that all of these failures took, and none of their kernel's passes."""
    first = failures[0]
    own = [one for one in results if (one.op, one.kernel, one.label) == (first.op, first.kernel, first.label)]
    passes = [result for result in own if result.status is Status.PASSED and result.taken]
    traced = [points_taken(result) for result in failures if result.taken and result.label == first.label]
    if len(passes) < _LEAST_PASSES or not traced:
        return []
    points = set.intersection(*traced).difference(*map(points_taken, passes))
    found = [branch for branch in listed_branches(own) if (branch.file, branch.point) in points]
    # The calls of functions follow from the conditions that lead to them.
    shown = sorted(_outermost(found), key=lambda branch: branch.when == Branch.CALLED)[:_MOST_TELLING]
    return [f"Each of them, and none of the {counted(len(passes), 'case')} that passed, ran {one}." for one in shown]


def _outermost(branches: list[Branch]) -> list[Branch]:
    return [branch for branch in branches if not any(other.holds(branch) for other in branches)]


def _by_kernel(results: Sequence[Result]) -> list[tuple[str, list[Result]]]:
    by_kernel = grouped(results, lambda result: (result.op, result.kernel))
    return [(kernel, own) for (_, kernel), own in by_kernel.items() if any(result.branches for result in own)]


def listed_branches(results: Sequence[Result]) -> list[Branch]:
    listed = {branch for result in results for branch in result.branches}
    return sorted(listed, key=lambda branch: (branch.file, abs(branch.point), branch.point, branch.when))


def points_taken(result: Result) -> set[tuple[str, int]]:
    return {(file, point) for file, points in result.taken.items() for point in points}
