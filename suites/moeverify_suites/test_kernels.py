"""One test for each case of the plan. The plugin supplies the cases, and writes the run folder."""

from collections.abc import Callable

from moeverify.execution.checker import Checker
from moeverify.results.result import Result
from moeverify.runs.planning import Plan
from moeverify.runs.under_pytest import conclude


def test_kernel(
    moeverify_item: str,
    moeverify_plan: Plan,
    moeverify_checker: Checker,
    moeverify_record: Callable[[Result], None],
) -> None:
    result = moeverify_checker.check(*moeverify_plan.subject_of(moeverify_item))
    moeverify_record(result)
    conclude(result)
