"""Taking the steps that the contests still need, until each is settled."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from moeverify.bench.timer import Pace
from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.machine import Gpu
from moeverify.records.result import Result
from moeverify.runner.checker import Checker
from moeverify.runner.planning import RunPlan
from moeverify.runner.recording import current_commit
from moeverify.runner.scheduling import carry_out
from moeverify.tune.contest import Standing
from moeverify.tune.entrants import ContestMaker, Search
from moeverify.tune.journal import Journal
from moeverify.tune.steps import CHECK, TuningStep, result_of, test_step
from moeverify.tune.table import Replacement, TunedTable, entry_for


class Tuner:
    """Holds its folder until `close`. The plan gives the machine and the kernels, and `gpu` the table's key."""

    def __init__(
        self, plan: RunPlan, gpu: Gpu, search: Search, pace: Pace, out: Path | None, table: Path | None, resume: bool
    ) -> None:
        self._plan, self._gpu, self._pace = plan, gpu, pace
        self._kernels = {kernel.spec: kernel for kernel in plan.kernels.values()}
        known = table or (out and out / "tuned.csv")
        self._checker = Checker(plan.machine, plan.conditions)
        try:
            entries = TunedTable(known).entries() if known else []
            self._contests = ContestMaker(search, self._checker, gpu, entries).contests(plan.kernels)
            self.journal = Journal(out, resume, self._setting())
        except BaseException:
            self._checker.close()
            raise
        self.table = TunedTable(known or self.journal.folder.path / "tuned.csv")
        # By the index of its contest: whether the table took it.
        self.written: dict[int, bool] = {}

    def close(self) -> None:
        self._checker.close()
        self.journal.close()

    def standings(self) -> list[Standing]:
        return [contest.standing(self.journal.done) for contest in self._contests]

    def search(self, workers: int | None, advance: Callable[[int, int], None]) -> None:
        """Checks compile, so many workers share the GPUs. A race needs its GPU alone, and a quiet host."""
        with suppress(KeyboardInterrupt):
            while pending := self._settle():
                checks = [step for step in pending if step.kind == CHECK]
                racers = min(len(self._plan.machine.gpus), len(pending) if workers is None else workers)
                if not self._take(checks or pending, workers if checks else racers, advance):
                    break
        self._settle()

    def _take(self, steps: list[TuningStep], workers: int | None, advance: Callable[[int, int], None]) -> bool:
        def record(item: str, results: list[Result]) -> None:
            step = steps[int(item)]
            self.journal.add(step, results if len(results) == len(step.entrants) else self._lost(step))
            advance(1, any(result.status.is_failure for result in results))

        kernels = {spec: asdict(kernel) for spec, kernel in self._kernels.items()}
        brief = {"steps": list(map(asdict, steps)), "kernels": kernels, "pace": asdict(self._pace)}
        plan = replace(self._plan, items=[str(index) for index in range(len(steps))])
        return carry_out(plan, test_step, workers, record, brief, self._checker) and any(
            step in self.journal.done for step in steps
        )

    def _lost(self, step: TuningStep) -> list[Result]:
        found = {"status": Status.INVALID, "message": "the pytest worker gave no result"}
        return [
            result_of(entrant, self._kernels[step.spec], self._checker.target, **found) for entrant in step.entrants
        ]

    def _settle(self) -> list[TuningStep]:
        """Write the winners so far, and return the steps that the other contests need next."""
        standings = self.standings()
        due = {
            index: replacement
            for index, standing in enumerate(standings)
            if index not in self.written and (replacement := self._replacement(standing))
        }
        outdated = self.table.apply(list(due.values())) if due else []
        self.written |= {index: replacement not in outdated for index, replacement in due.items()}
        return list(dict.fromkeys(step for standing in standings for step in standing.pending))

    def _replacement(self, standing: Standing) -> Replacement | None:
        contest, winner = standing.contest, standing.winner
        if winner is None or winner == contest.incumbent:
            return None
        if winner == contest.default:
            return Replacement(contest.entry, None) if contest.entry else None
        case, time = parse_case(winner.case_id), standing.timing(winner).microseconds
        return Replacement(
            contest.entry, entry_for(winner.spec, self._gpu, case, contest.searched, winner.config, time)
        )

    def _setting(self) -> dict[str, object]:
        gpu, commit = self._gpu, current_commit()
        return {
            "hardware": {"name": gpu.name, "arch": gpu.arch, "compute_units": gpu.compute_units},
            "versions": self._plan.machine.versions,
            # Writing the table may itself be what makes the tree dirty.
            "commits": commit and commit.removesuffix("-dirty"),
            "kernels": {spec: asdict(kernel) for spec, kernel in self._kernels.items()},
            "conditions": self._checker.target.remarks,
        }
