"""One test for each architecture and case of `moeverify compile`."""

from collections.abc import Callable

from moeverify.compiling.builder import Builder
from moeverify.ops import parse_case
from moeverify.results.result import Result
from moeverify.runs.planning import Plan


def test_build(
    moeverify_item: str,
    moeverify_plan: Plan,
    moeverify_builder: Builder,
    moeverify_record: Callable[[Result], None],
) -> None:
    arch, _, case_id = moeverify_item.partition(" ")
    case = parse_case(case_id)
    moeverify_record(moeverify_builder.build(moeverify_plan.kernels[case.op], case, arch))
