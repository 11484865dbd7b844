"""The earlier nights on like hardware."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from moeverify.child.target import Target
from moeverify.compare.environment import gpu_kinds
from moeverify.errors import UsageError
from moeverify.outcome import Status
from moeverify.records.folder import load_run
from moeverify.records.machine import Machine
from moeverify.records.night import Night, Point, load_night
from moeverify.records.result import COMPILED
from moeverify.records.run import Run
from moeverify.reports.trends import kernel_figures

_MOST_POINTS = 90
_TIME_STAMP = re.compile(r"\d{8}-\d{6}(-\d+)?")


@dataclass
class Past:
    # The last good night's name, and its run.
    baseline_name: str | None = None
    baseline: Run | None = None
    # By name, the newest first, back to the last that ran in full. Tonight tries their failures again.
    recent: dict[str, Night] = field(default_factory=dict)
    # Why each night that could not be read was passed over.
    damages: list[str] = field(default_factory=list)

    @staticmethod
    def read(history: Path, hardware: str) -> "Past":
        past = Past()
        for folder in sorted(history.iterdir(), key=_first_name, reverse=True):
            try:
                if (night := load_night(folder)) and night.hardware == hardware:
                    past._take(folder, night)
            except UsageError as error:
                past.damages.append(str(error))
            if past.baseline:
                break
        return past

    def trend(self, tonight: Point) -> list[Point]:
        """Each night hands its trend on, so that old folders may be deleted."""
        earlier = next((night.history for night in self.recent.values()), [])
        return [*earlier, tonight][-_MOST_POINTS:]

    def failed_cases(self) -> Iterator[tuple[str, str]]:
        """As (kernel, case). The fuzzer will not draw them again, and a fault must not vanish for that."""
        for night in self.recent.values():
            failed = [
                (c, f.result.kernel, f.result.evidence) for f in night.faults for c in (f.result.case, f.cases[0])
            ]
            failed += [(case, kernel, how) for entry in night.known for case, kernel, _, how in entry.failed[:1]]
            yield from ((kernel, case) for case, kernel, evidence in failed if evidence != COMPILED)
            yield from ((kernel, case) for kernel, case in night.unsettled)

    def _take(self, folder: Path, night: Night) -> None:
        if all(later.failed_steps for later in self.recent.values()):
            self.recent[folder.name] = night
        if night.is_good:
            self.baseline, self.baseline_name = load_run(folder), folder.name


def _first_name(folder: Path) -> str:
    """Nights are named by their time. One that was copied or renamed keeps its place among them."""
    with suppress(UsageError):
        if not _TIME_STAMP.fullmatch(folder.name) and (night := load_night(folder)) and night.history:
            return night.history[-1].name
    return folder.name


def hardware_of(machine: Machine, target: Target) -> str:
    if target.is_simulated:
        return f"the simulator of {target.arch}"
    return f"{' and '.join(gpu_kinds(machine.gpus)) or 'a CPU'} with the formats of {target.formats}"


def point_of(name: str, run: Run, night: Night) -> Point:
    failed = sum(len(fault.cases) for fault in night.faults)
    counts = run.counts[Status.PASSED], failed, len(run.failures) - failed
    return Point(name, run.started, run.commit, night.exit_status, *counts, *kernel_figures(run.results, run.results))
