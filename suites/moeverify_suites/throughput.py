"""Measures the harness's own speed and memory on a GPU, with the built-in kernels already compiled.

python -m moeverify_suites.throughput
"""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from statistics import median

import torch

from moeverify.child.requests import Request
from moeverify.child.target import GIB, Conditions
from moeverify.ops import op_named, parse_case
from moeverify.outcome import Status
from moeverify.runner.checker import Checker
from moeverify.runner.planning import Planner
from moeverify.suites import suite_cases
from moeverify.suites.models import LAYERS

_OPS = ("wgrad", "stage1", "stage2")
_TOKENS = (8192, 81920)
_PASSES = 3


@dataclass(frozen=True)
class PeakBytes(Request[int]):
    """The most that the child has held since it was last asked."""

    served_by = "moeverify_suites.throughput:peak_bytes"


def peak_bytes(_: PeakBytes) -> int:
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def _seconds(checker: Checker, case_ids: list[str]) -> float:
    """The median of the passes after the first."""
    cases = [parse_case(case_id) for case_id in case_ids]
    kernel = checker.describe(op_named(cases[0].op).built_in)
    passes = []
    for _ in range(1 + _PASSES):
        began = time.monotonic()
        results = [checker.check(kernel, case) for case in cases]
        passes.append(time.monotonic() - began)
        assert all(result.status is Status.PASSED for result in results), [result.message for result in results]
    return median(passes[1:])


def lines(checker: Checker) -> Iterator[str]:
    for op in _OPS:
        small = [case.id for case in suite_cases("smoke", op)]
        yield f"{op}: {len(small) / _seconds(checker, small):.1f} cases of the smoke suite a second"
    for tokens in _TOKENS:
        for case_id in LAYERS["DeepSeek-V4"].case_ids(tokens):
            seconds, case = _seconds(checker, [case_id]), parse_case(case_id)
            peak, cost = checker.run(PeakBytes()), case.cost()
            tensors = (cost.operand_bytes + cost.output_bytes) / GIB
            yield f"{case.op}, T={tokens}: {seconds:.2f} s, peak {peak / GIB:.1f} GiB for {tensors:.1f} GiB of tensors"


def main() -> None:
    with closing(Planner(Conditions())) as planner:
        machine = planner.machine
    if not machine.gpus:
        raise SystemExit("this measures the harness on a GPU, and there is none")
    with closing(Checker(machine, Conditions())) as checker:
        print(machine.gpus[0].name)
        for line in lines(checker):
            print(line, flush=True)


if __name__ == "__main__":
    main()
