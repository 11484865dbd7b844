"""What `moeverify bench` has pytest run: one test for each case, on which all its kernels meet."""

from collections.abc import Callable
from typing import Any

from moeverify.execution.checker import Checker
from moeverify.ops import parse_case
from moeverify.results.result import Result
from moeverify.runs.benchmark import Benchmark


def test_case(
    moeverify_item: str, moeverify_brief: Any, moeverify_checker: Checker, moeverify_record: Callable[[Result], None]
) -> None:
    for result in Benchmark.from_json(moeverify_brief).results(moeverify_checker, parse_case(moeverify_item)):
        moeverify_record(result)
