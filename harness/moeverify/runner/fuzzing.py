"""The fuzzer: one test for each batch of fresh cases, and which of their failures to keep."""

import re
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from random import Random

from hypothesis import strategies as st

from moeverify.cases import strategies
from moeverify.cases.case import PROPERTIES, Case
from moeverify.cases.mutations import mutated, resized
from moeverify.ops import case_type, parse_case
from moeverify.outcome import Status
from moeverify.records.grouping import smallest_first, symptom
from moeverify.records.result import Result
from moeverify.reports.branches import points_taken
from moeverify.reports.text import counted
from moeverify.runner.checker import Checker
from moeverify.runner.planning import RunPlan
from moeverify.runner.recording import Recorder
from moeverify.suites.buckets import EXPERTS_AND_TOP_K

_BATCH = 12
_MOST_CPU_STEPS = 150
_MOST_GPU_STEPS = 20_000
# Now and then a case may cost so many times as much.
_BUDGETS = (1, 1, 1, 1, 1, 2, 8)


def test_batch(
    moeverify_item: str, moeverify_plan: RunPlan, moeverify_checker: Checker, moeverify_record: Callable[[Result], None]
) -> None:
    op, seed, deadline = moeverify_item.split()
    kernel = moeverify_plan.kernels[op]
    steps = _MOST_CPU_STEPS if moeverify_checker.target.is_on_cpu else _MOST_GPU_STEPS
    strategy = strategies.cases(case_type(op), steps)
    if int(seed) % 5 == 0 and (
        names := [name for name in strategies.properties_of(case_type(op)) if name in PROPERTIES]
    ):
        strategy = st.sampled_from(names).flatmap(lambda name: strategies.property_cases(case_type(op), steps, name))
    random, corpus = Random(int(seed)), _corpora.setdefault((kernel.spec, op), Corpus(kernel.learned))
    drawn = strategies.examples(strategy, _BATCH, int(seed))
    for case in kernel.fitted(corpus.varied(case, random, steps) for case in drawn):
        result = moeverify_checker.check(kernel, case)
        corpus.add(case, result)
        moeverify_record(result)
        if time.time() > float(deadline):
            return


class Corpus:
    """The cases that were the first to take a branch or to make a launch. Their neighbours are likely to find more."""

    def __init__(self, case_ids: list[str]) -> None:
        self.cases = list(map(parse_case, case_ids))
        self._reached: set[object] = set()

    def varied(self, drawn: Case, random: Random, most_steps: int) -> Case:
        """By turns: a neighbour of a case that was kept, the drawn case, it with a real model's routing, or resized."""
        turn, steps = random.randrange(6), most_steps * random.choice(_BUDGETS)
        if turn == 0 and self.cases:
            return mutated(random.choice(self.cases), random, steps)
        if turn == 2:
            experts, top_k = random.choice(list(EXPERTS_AND_TOP_K.values()))
            return (
                resized(drawn.near(E=experts, top_k=top_k, routing="few"), random, steps, keeping=("E", "top_k"))
                or drawn
            )
        return drawn if turn == 1 else resized(drawn, random, steps) or drawn

    def add(self, case: Case, result: Result) -> None:
        # A size that is a constant of the launch would make every launch new.
        sizes = "|".join(str(value) for value in vars(case).values() if type(value) is int)
        launches = {re.sub(rf"=({sizes})\b", "=", launch) for launch in result.launches}
        reached = {*launches, *points_taken(result)}
        if result.has_verdict and not reached <= self._reached:
            self._reached |= reached
            self.cases.append(case)


# A worker's, by spec and op.
_corpora: dict[tuple[str, str], Corpus] = {}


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
