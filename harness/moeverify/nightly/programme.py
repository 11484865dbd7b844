"""The commands that a night runs on one kernel."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from moeverify.bench.timer import timed_gpu
from moeverify.errors import UsageError
from moeverify.nightly.settings import Settings
from moeverify.nightly.steps import Steps
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Machine
from moeverify.records.night import Step
from moeverify.records.run import Run
from moeverify.suites import suite_cases

# A longer look gives more rounds, which a slow kernel needs to be judged at all.
_SECOND_LOOK = 3


@dataclass(frozen=True)
class Programme:
    settings: Settings
    steps: Steps
    op: str
    kernel: KernelInfo

    def is_called(self, name: str, case_id: str) -> bool:
        return name in (self.kernel.name, self.kernel.spec) and case_id.startswith(f"{self.op}:")

    def runs(self, machine: Machine, seed: int, failed_before: Iterable[tuple[str, str]]) -> Iterator[Run | None]:
        for suite in dict.fromkeys(self.settings.suites):
            yield self._take(f"{suite} suite", "run", f"--suite={suite}", *self._conditions, *self._workers)
        if cases := dict.fromkeys(case for name, case in failed_before if self.is_called(name, case)):
            run = self._take("earlier failures", "run", *_each("case", cases), *self._conditions, *self._workers)
            # Like the fuzzer's cases, they are not missed when a later night leaves them out.
            yield run and replace(run, planned=[])
        if self.kernel.load_failure:
            self._skip("fuzz, compile and bench", "The kernel did not load.")
        else:
            yield from (self._fuzz(seed), self._compile(machine), self._bench(machine))

    def measure_again(self, cases: Iterable[str]) -> Run | None:
        return self._time("second measurement", cases, _SECOND_LOOK * self.settings.bench_seconds)

    def _fuzz(self, seed: int) -> Run | None:
        if not (minutes := self.settings.fuzz_minutes):
            return self._skip("fuzz", "fuzz-minutes is 0.")
        options = (f"--minutes={minutes}", f"--seed={seed}", "--keep-repeats")
        return self._take("fuzz", "fuzz", *options, *self._conditions, *self._workers)

    def _compile(self, machine: Machine) -> Run | None:
        if not self.settings.compile:
            return self._skip("compile", "compile is empty.")
        if not machine.versions.get("triton"):
            return self._skip("compile", "Triton is not installed.")
        return self._take("compile", "compile", *_each("arch", self.settings.compile), *self._workers)

    def _bench(self, machine: Machine) -> Run | None:
        cases = [case.id for case in self.settings.bench_cases if case.op == self.op]
        if not self.settings.bench:
            return self._skip("bench", "bench is false.")
        if self.settings.conditions.simulate:
            return self._skip("bench", "The simulator counts work, and times nothing.")
        if not (cases if self.settings.bench_cases else suite_cases("bench", self.op)):
            return self._skip("bench", f"None of the cases to time is of {self.op}.")
        try:
            timed_gpu(machine, "bench")
        except UsageError:
            if not machine.gpus:
                return self._skip("bench", "This machine has no GPU, so nothing was timed.")
        return self._time("bench", cases, self.settings.bench_seconds)

    def _time(self, name: str, cases: Iterable[str], seconds: float) -> Run | None:
        run = self._take(name, "bench", *_each("case", cases), f"--seconds={seconds}", *self._conditions)
        # They are for all the night's kernels and may be a table's rows, so a kernel may refuse some.
        return run and replace(run, named=[], tables={"the cases to time": run.named})

    @property
    def _conditions(self) -> list[str]:
        values = {name: getattr(self.settings.conditions, name) for name in ("arch", "timeout", "calibration")}
        options = [f"--{name}={value}" for name, value in values.items() if value is not None]
        return [*options, "--simulate"] if self.settings.conditions.simulate else options

    @property
    def _workers(self) -> list[str]:
        return [] if self.settings.workers is None else [f"--workers={self.settings.workers}"]

    def _take(self, name: str, command: str, *options: str) -> Run | None:
        arguments = [command, f"--kernel={self.kernel.spec}", f"--op={self.op}", *options]
        return self.steps.take(f"{self.kernel.name}, {name}", arguments)

    def _skip(self, name: str, why: str) -> Run | None:
        self.steps.note(Step(f"{self.kernel.name}, {name}", "skipped", why))
        return None


def _each(option: str, values: Iterable[str]) -> list[str]:
    return [f"--{option}={value}" for value in values]
