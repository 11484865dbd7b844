"""Which result of one run answers to which of another."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from moeverify.outcome import Status
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.part import Label, Part
from moeverify.records.result import COMPILED, Result

Item = TypeVar("Item")


class Subject(NamedTuple):
    """One kernel in one setting."""

    op: str
    kernel: str
    label: Label

    @staticmethod
    def of(result: Result) -> "Subject":
        return Subject(result.op, result.kernel, result.planned_label)

    def kernel_in(self, part: Part) -> KernelInfo | None:
        kernels = [part.kernels.get(self.op), *part.rivals.get(self.op, ())]
        return next((kernel for kernel in kernels if kernel and self.kernel in (kernel.name, kernel.spec)), None)

    def __str__(self) -> str:
        return f"{self.kernel} on {self.label}"


# The same subject, a renamed kernel, another machine, and both at once. A build never answers to a run.
SUBJECT_LIKENESSES: Sequence[Callable[[Subject], Hashable]] = (
    lambda subject: subject,
    lambda subject: (subject.op, subject.label),
    lambda subject: (subject.op, subject.kernel, subject.label.evidence == COMPILED),
    lambda subject: (subject.op, subject.label.evidence == COMPILED),
)


def by_subject(results: Iterable[Result]) -> dict[Subject, dict[str, Result]]:
    """And then by case. Where a case was checked twice, as by a suite and a benchmark, the most telling counts."""
    found: dict[Subject, dict[str, Result]] = {}
    for result in results:
        cases = found.setdefault(Subject.of(result), {})
        cases[result.case] = max(cases.get(result.case, result), result, key=_weight)
    return found


def paired(
    base: Iterable[Item], new: Iterable[Item], likenesses: Sequence[Callable[[Item], Hashable]]
) -> Iterator[tuple[Item | None, Item | None]]:
    """By each likeness in turn, among those that are left, and only where there is no choice."""
    befores, afters = list(base), list(new)
    for likeness in likenesses:
        for before in list(befores):
            rivals, fits = ([one for one in side if likeness(one) == likeness(before)] for side in (befores, afters))
            if len(rivals) == len(fits) == 1:
                befores.remove(before)
                afters.remove(fits[0])
                yield before, fits[0]
    yield from ((before, None) for before in befores)
    yield from ((None, after) for after in afters)


def _weight(result: Result) -> tuple[bool, ...]:
    return (
        result.status.is_failure,
        result.status is Status.INVALID,
        bool(result.timing),
        result.status is Status.PASSED,
    )
