"""Measures how well the faulty specimens replay, shrink and are explained, through the commands that a run prints.

    python -m moeverify_suites.shrinkage [NAME]...

It prints a Markdown table. It works on one kernel at a time, so that the times are those that a user would see.
"""

import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from moeverify.cases.case import Case
from moeverify.child.target import Conditions
from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.machine import Machine
from moeverify.records.result import Result
from moeverify.reports.failures import shrink_command
from moeverify.runner.checker import Checker
from moeverify.runner.planning import Planner
from moeverify_suites.specimens.catalogue import FAULTY
from moeverify_suites.specimens.specimen import Specimen

MOST_SECONDS = 60
_SMALL = {"T": 8, "E": 4}
_HANG_SECONDS = 10
_COLUMNS = ("kernel", "caught as", "fails again", "shrunk to", "s", "fails only when")


@dataclass(frozen=True)
class Measured:
    specimen: Specimen
    result: Result
    fails_again: bool
    smallest: Case
    seconds: float
    conditions: str

    @property
    def is_shrunk(self) -> bool:
        threshold = re.findall(r"(\w+)=(\d+)", self.specimen.threshold or "")
        limits = _SMALL | {name: int(most) for name, most in threshold}
        is_small = all(getattr(self.smallest, name) <= most for name, most in limits.items())
        return is_small and self.seconds <= MOST_SECONDS

    def cells(self) -> tuple[str, ...]:
        return (
            self.specimen.name,
            self.result.cause or f"({self.result.status})",
            "yes" if self.fails_again else "NO",
            self.smallest.id.partition(":")[2] + ("" if self.is_shrunk else " (short of the target)"),
            f"{self.seconds:.0f}",
            self.conditions,
        )


def measure(specimen: Specimen, machine: Machine) -> Measured:
    assert specimen.witness is not None
    timeout = None if machine.gpus else _HANG_SECONDS
    conditions = Conditions(specimen.arch, timeout, interpret=specimen.needs_interpreter and bool(machine.gpus))
    conditions = replace(conditions, simulate=specimen.needs_simulator)
    with closing(Checker(replace(machine, gpus=[]) if conditions.interpret else machine, conditions)) as checker:
        result = checker.check(checker.describe(specimen.spec), parse_case(specimen.witness))
    replayed, began = _run(result.repro), time.monotonic()
    shrunk = _run(shrink_command(result))
    found = re.search(r"this way only when (.*)\.", shrunk.stdout)
    smallest = parse_case(shrunk.stdout.splitlines()[-1])
    return Measured(
        specimen, result, replayed.returncode == 1, smallest, time.monotonic() - began, found[1] if found else ""
    )


def totals(measured: list[Measured]) -> Iterator[str]:
    values = [one for one in measured if one.result.status is Status.MISMATCH]
    named = [one.result.cause == one.specimen.cause for one in values if one.result.cause]
    yield f"{sum(one.fails_again for one in measured)} of {len(measured)} fail again in a fresh process."
    yield f"{sum(one.is_shrunk for one in measured)} shrink within {MOST_SECONDS} s to the target."
    right, wrong = named.count(True), named.count(False)
    yield f"Of {len(values)} value faults, {right} get the right cause and {wrong} a wrong one."


def _run(command: str | None) -> subprocess.CompletedProcess[str]:
    assert command is not None, "its usual case did not catch the kernel"
    return subprocess.run(shlex.split(command), capture_output=True, text=True, check=False)


def main(names: list[str]) -> None:
    with closing(Planner(Conditions())) as planner:
        machine = planner.machine
    print(f"| {' | '.join(_COLUMNS)} |\n|{'---|' * len(_COLUMNS)}")
    measured = []
    for specimen in FAULTY:
        if specimen.name in (names or [specimen.name]) and (machine.gpus or not specimen.needs_gpu):
            measured.append(measure(specimen, machine))
            print(f"| {' | '.join(measured[-1].cells())} |", flush=True)
    print("", *totals(measured), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
