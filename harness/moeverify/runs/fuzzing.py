"""Which of a fuzzer's failures to keep."""

import re
from collections import Counter
from collections.abc import Iterator

from moeverify.reports.summary import simplest_first
from moeverify.results.result import Result
from moeverify.runs.recording import Recorder

# A number that is not a line number or part of a name.
_NUMBER = re.compile(r"(?<![\w:.])-?[0-9][0-9.e+-]*")


def symptom(result: Result) -> tuple[str, ...]:
    """What is left of a failure without its place, its sizes and which call showed it."""
    first, *rest = result.message.splitlines() or [""]
    causes = [line for line in rest if line.startswith("cause: ")]
    text = causes[0] if causes else first.partition("call")[2].partition(": ")[2] or first
    return result.op, result.kernel, result.status, _NUMBER.sub("#", text.partition("; the worst")[0])


class DistinctFailures:
    """Records every result but the repeats of a failure, of which the simplest stays."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._kept: dict[tuple[str, ...], Result] = {}
        self._counts: Counter[tuple[str, ...]] = Counter()
        self._seen: set[str] = set()

    def add(self, result: Result) -> bool:
        """False if the case had been drawn before."""
        if result.case in self._seen:
            return False
        self._seen.add(result.case)
        if not result.status.is_failure:
            self._recorder.add(result)
            return True
        key, results = symptom(result), self._recorder.run.results
        self._counts[key] += 1
        if key not in self._kept:
            self._recorder.add(result)
            self._kept[key] = result
        elif simplest_first([self._kept[key], result])[0] is result:
            results[results.index(self._kept[key])] = self._kept[key] = result
        return True

    def remarks(self) -> Iterator[str]:
        for key, count in self._counts.items():
            if count > 1:
                yield f"{count - 1} more cases failed as {self._kept[key].case} does."
