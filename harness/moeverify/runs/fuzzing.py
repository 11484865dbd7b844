"""Which of a fuzzer's failures to keep."""

from collections import Counter
from collections.abc import Hashable, Iterator

from moeverify.outcome import Status
from moeverify.reports.text import counted
from moeverify.results.grouping import smallest_first, symptom
from moeverify.results.result import Result
from moeverify.runs.recording import Recorder


class DistinctFailures:
    """Records every result but the repeats of a failure, of which the smallest stays."""

    def __init__(self, recorder: Recorder, keep_repeats: bool = False) -> None:
        self._recorder, self._keep_repeats = recorder, keep_repeats
        self._kept: dict[Hashable, Result] = {}
        self._counts: Counter[Hashable] = Counter()
        self._seen: set[tuple[str, Status]] = set()

    def add(self, result: Result) -> bool:
        """False if the case had been drawn before, and ended alike. A flaky one must not hide behind its first pass."""
        if (result.case, result.status) in self._seen:
            return False
        self._seen.add((result.case, result.status))
        if self._keep_repeats or not result.status.is_failure:
            self._recorder.add(result)
            return True
        fits = frozenset(result.explanation.fits if result.explanation else ())
        key, results = (result.op, result.cause, fits, symptom(result)), self._recorder.run.results
        self._counts[key] += 1
        if key not in self._kept:
            self._recorder.add(result)
            self._kept[key] = result
        elif smallest_first([self._kept[key], result])[0] is result:
            results[results.index(self._kept[key])] = self._kept[key] = result
        return True

    def remarks(self) -> Iterator[str]:
        for key, count in self._counts.items():
            if count > 1:
                yield f"{counted(count - 1, 'more case')} failed as {self._kept[key].case} does."
