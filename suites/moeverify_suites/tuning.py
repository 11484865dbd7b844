"""What `moeverify tune` has pytest run: one test for each step that is due."""

from collections.abc import Callable
from typing import Any

from moeverify.execution.checker import Checker
from moeverify.execution.timer import Pace
from moeverify.results.kernel_info import KernelInfo
from moeverify.results.result import Result
from moeverify.results.stored import restored
from moeverify.tuning.steps import Step


def test_step(
    moeverify_item: str, moeverify_brief: Any, moeverify_checker: Checker, moeverify_record: Callable[[Result], None]
) -> None:
    step = restored(Step, moeverify_brief["steps"][int(moeverify_item)])
    kernel, pace = restored(KernelInfo, moeverify_brief["kernels"][step.spec]), restored(Pace, moeverify_brief["pace"])
    for result in step.perform(moeverify_checker, kernel, pace):
        moeverify_record(result)
