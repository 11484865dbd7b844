"""Which result of one run answers to which of another."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from moeverify.outcome import Status
from moeverify.results.result import Result


class Subject(NamedTuple):
    """One kernel in one setting."""

    op: str
    kernel: str
    arch: str
    formats: str
    evidence: str

    @staticmethod
    def of(result: Result) -> "Subject":
        return Subject(result.op, result.kernel, result.arch, result.formats, result.evidence)

    def __str__(self) -> str:
        formats = f", with the formats of {self.formats}" * (self.formats != self.arch)
        return f"{self.kernel} ({self.arch}, {self.evidence}{formats})"


# From the same subject, through a renamed kernel and another machine, to both at once.
_LIKENESSES: tuple[Callable[[Subject], Hashable], ...] = (
    lambda subject: subject,
    lambda subject: subject._replace(kernel=""),
    lambda subject: (subject.op, subject.kernel, subject.evidence == "compiled"),
    lambda subject: (subject.op, subject.evidence == "compiled"),
)


def by_subject(results: Iterable[Result]) -> dict[Subject, dict[str, Result]]:
    """And then by case. Where a case was checked twice, as by a suite and a benchmark, the most telling counts."""
    found: dict[Subject, dict[str, Result]] = {}
    for result in sorted(results, key=lambda r: (r.status.is_failure, bool(r.timing), r.status is Status.PASSED)):
        found.setdefault(Subject.of(result), {})[result.case] = result
    return found


def paired(base: Iterable[Subject], new: Iterable[Subject]) -> Iterator[tuple[Subject | None, Subject | None]]:
    """Subjects that differ are paired only where there is no choice."""
    befores, afters = sorted(base), sorted(new)
    for likeness in _LIKENESSES:
        for before in list(befores):
            rivals, fits = ([one for one in side if likeness(one) == likeness(before)] for side in (befores, afters))
            if len(rivals) == len(fits) == 1:
                befores.remove(before)
                afters.remove(fits[0])
                yield before, fits[0]
    yield from ((before, None) for before in befores)
    yield from ((None, after) for after in afters)
