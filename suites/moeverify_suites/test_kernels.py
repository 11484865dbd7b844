"""One test for each case of the plan. The plugin supplies the cases, and writes the run folder."""

from collections.abc import Callable

import pytest

from moeverify.execution.checker import Checker
from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.reports.failures import result_lines
from moeverify.results.result import Result
from moeverify.runs.planning import Plan


def test_kernel(
    moeverify_item: str,
    moeverify_plan: Plan,
    moeverify_checker: Checker,
    moeverify_record: Callable[[Result], None],
) -> None:
    case = parse_case(moeverify_item)
    result = moeverify_checker.check(moeverify_plan.kernels[case.op], case)
    moeverify_record(result)
    if result.status is Status.UNSUPPORTED:
        pytest.skip(result.message)
    if result.status is not Status.PASSED:
        pytest.fail("\n".join(result_lines(result)), pytrace=False)
