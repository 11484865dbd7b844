"""What `moeverify fuzz` has pytest run: one test for each batch of fresh cases."""

import time
from collections.abc import Callable

from hypothesis import strategies as st

from moeverify.cases import strategies
from moeverify.cases.case import PROPERTIES
from moeverify.execution.checker import Checker
from moeverify.ops import case_type
from moeverify.results.result import Result
from moeverify.runs.planning import Plan

_BATCH = 12
_MOST_INTERPRETED_STEPS = 150
_MOST_GPU_STEPS = 20_000


def test_batch(
    moeverify_item: str, moeverify_plan: Plan, moeverify_checker: Checker, moeverify_record: Callable[[Result], None]
) -> None:
    op, seed, deadline = moeverify_item.split()
    kernel = moeverify_plan.kernels[op]
    steps = _MOST_INTERPRETED_STEPS if moeverify_checker.target.is_interpreted else _MOST_GPU_STEPS
    strategy = strategies.cases(case_type(op), steps)
    if int(seed) % 5 == 0 and (
        names := [name for name in strategies.properties_of(case_type(op)) if name in PROPERTIES]
    ):
        strategy = st.sampled_from(names).flatmap(lambda name: strategies.property_cases(case_type(op), steps, name))
    for case in kernel.fitted(strategies.examples(strategy, _BATCH, int(seed))):
        moeverify_record(moeverify_checker.check(kernel, case))
        if time.time() > float(deadline):
            return
