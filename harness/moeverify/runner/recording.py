"""Writing a run's folder: as results arrive, when an earlier run is completed, and when several are merged."""

import os
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from moeverify.errors import UsageError
from moeverify.ops import op_of
from moeverify.outcome import Status
from moeverify.records.folder import RunFolder, load_run
from moeverify.records.judged import sources_of
from moeverify.records.merging import merged
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.records.sources import Source, hashes_here, listed
from moeverify.reports.files import write_reports
from moeverify.runner.planning import RunPlan

RUNS = Path("reports", "runs")

_SECONDS_BETWEEN_REPORTS = 60
_MOST_SHARE_OF_TIME = 0.02

# From paths to their files' hashes, on the machine that runs the kernels.
Hasher = Callable[[list[str]], list[str | None]]


class Recorder:
    def __init__(
        self, plan: RunPlan | Run, out: Path | None, resume: bool = False, hashes_of: Hasher = hashes_here
    ) -> None:
        if resume and out is None:
            raise UsageError("--resume needs the --out of the run to complete")
        self.folder = RunFolder(out or new_folder())
        self.run = plan if isinstance(plan, Run) else new_run(plan)
        self._can_resume = isinstance(plan, RunPlan)
        try:
            if self.folder.holds_run:
                self.run = resumed(load_run(self.folder.path), self.run, hashes_of) if resume else self._refuse()
            self.folder.save(self.run)
            self._next_report = 0.0
            self._report_if_due()
        except BaseException:
            self.folder.close()
            raise

    def add(self, result: Result) -> None:
        self.run.results.append(result)
        self.folder.append(result)
        self._report_if_due()

    def finish(self) -> Path:
        """Write the reports, and return the path of the one for people."""
        try:
            order = {case: index for index, case in enumerate(self.run.planned)}
            self.run.results.sort(key=lambda result: (order.get(result.case, len(order)), result.label))
            self.run.finished = now()
            self.folder.save(self.run)
            return write_reports(self.folder, self.run)
        finally:
            self.folder.close()

    def _report_if_due(self) -> None:
        """A run that is killed cannot write its reports, so there always are some that call it incomplete."""
        if self.run.finished is None and (began := time.monotonic()) >= self._next_report:
            write_reports(self.folder, self.run)
            seconds = time.monotonic() - began
            self._next_report = began + max(_SECONDS_BETWEEN_REPORTS, seconds / _MOST_SHARE_OF_TIME)

    def _refuse(self) -> Run:
        advice = ", or --resume to complete it" if self._can_resume else ""
        raise UsageError(f"{self.folder.path} already holds a run; give another --out{advice}")


def new_run(plan: RunPlan) -> Run:
    run = Run(command_line(), now(), current_commit(), plan.machine, plan.kernels, list(plan.items), plan.remarks)
    run = replace(run, labels=plan.labels, hosts=plan.hosts)
    if not plan.assignments:
        return run
    items, runs = set(plan.items), []
    for one in plan.assignments:
        # pytest may have deselected some.
        planned = [case for case in one.planned if plan.item_for(one.kernels[op_of(case)], case) in items]
        if planned or not one.planned:
            runs.append(replace(run, **{**vars(one), "planned": planned}))
    if len(runs) == 1:
        return runs[0]
    planned = list(dict.fromkeys(case for one in runs for case in one.planned))
    return replace(run, planned=planned, shard=runs[0].shard, parts=[one.all_parts[0] for one in runs])


def remaining_of(plan: RunPlan, run: Run) -> RunPlan:
    missing = ((part.kernels[op_of(case)], case) for part, cases in run.missing_by_part for case in cases)
    return replace(plan, items=[plan.item_for(kernel, case) for kernel, case in missing])


def new_folder(parent: Path = RUNS) -> Path:
    """The names sort as the runs began."""
    stamp = datetime.now(UTC).strftime("%Y%m%d-%H%M%S")
    for attempt in count(1):
        path = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            path.mkdir(parents=True)
        except OSError as error:
            if os.path.lexists(path):
                continue
            raise UsageError(f"cannot write to {parent}: {error.strerror or error}") from None
        return path
    raise AssertionError


def command_line() -> str:
    program = Path(sys.argv[0])
    return shlex.join([program.parent.name if program.name == "__main__.py" else program.name, *sys.argv[1:]])


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def current_commit() -> str | None:
    """Of the repository that the user is working in."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    return None


def resumed(earlier: Run, fresh: Run, hashes_of: Hasher) -> Run:
    """The earlier run, less the results that were no verdict. It must be the same run."""
    before, now = earlier.all_parts, fresh.all_parts
    differences = {
        "kernels": [part.kernels for part in before] != [part.kernels for part in now],
        "conditions": earlier.remarks != fresh.remarks,
        "commits": earlier.commit != fresh.commit,
        "cases": [part.planned for part in before] != [part.planned for part in now],
        "architectures": any(result.planned_label not in fresh.labels for result in earlier.results),
    }
    if different := [name for name, differs in differences.items() if differs]:
        raise UsageError(f"--resume: the earlier run had other {' and '.join(different)}. It was: {earlier.command}")
    recorded = sources_of((kernel for part in before for kernel in part.kernels.values()), earlier.results)
    imported = sources_of((kernel for part in now for kernel in part.kernels.values()), ())
    refuse_edits(recorded, imported, datetime.fromisoformat(earlier.started).timestamp() + 1, hashes_of)
    results = [result for result in earlier.results if result.status is not Status.INVALID]
    asked = {name: getattr(fresh, name) for name in ("kernels", "labels", "shard", "named", "tables", "parts")}
    return replace(earlier, finished=None, results=results, **asked)


def refuse_edits(recorded: Sequence[Source], imported: Sequence[Source], since: float, hashes_of: Hasher) -> None:
    """`recorded` is all that the earlier work loaded, and `imported` what the kernels load now before any call."""
    hashes = hashes_of([source.path for source in recorded])
    changed = [source for source, digest in zip(recorded, hashes, strict=True) if digest != source.digest]
    # The path may lead to another checkout now.
    digests: defaultdict[str, set[str]] = defaultdict(set)
    for source in recorded:
        digests[source.name].add(source.digest)
    changed += [source for source in imported if digests.get(source.name, set()) - {source.digest}]
    if recorded:
        changed += [source for source in imported if source.is_python and source.name not in digests]
    else:  # An older moeverify kept none.
        paths = ((source, Path(source.path)) for source in imported)
        changed += [source for source, path in paths if path.exists() and path.stat().st_mtime > since]
    if changed:
        raise UsageError(
            f"--resume: {listed(changed)} changed since the earlier results, so start afresh in another --out"
        )


def merge_into(out: Path, folders: Sequence[Path]) -> Run:
    """Writes a run folder with its reports. The merged folders stay as they are."""
    if not folders:
        raise UsageError("there is no run to merge")
    run = merged([load_run(folder) for folder in folders], command_line())
    Recorder(run, out).finish()
    return run
