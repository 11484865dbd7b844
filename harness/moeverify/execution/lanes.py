"""One kernel, or one baseline, made ready to be timed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from moeverify.execution.exceptions import finding_for_exception, is_out_of_memory, summary
from moeverify.execution.kernel_state import state_of
from moeverify.execution.phases import Phase, users_code
from moeverify.execution.sampling import Launch, Stopwatch
from moeverify.execution.staging import Staged
from moeverify.execution.trial import Call, Setting, Trial
from moeverify.interpreter.observer import Observer
from moeverify.operands.poison import Poison, as_bits
from moeverify.ops.problem import Problem
from moeverify.outcome import Finding, Status
from moeverify.results.timing import EAGER, GRAPH
from moeverify.verdict.output import Output

_SETTING = Setting(0, None)


class Uncapturable(Exception):
    def __init__(self, owner: str, reason: str) -> None:
        super().__init__(reason)
        self.owner, self.reason = owner, reason


class Lane:
    """No observer is active here, so a kernel allocates and autotunes as it does in production."""

    def __init__(self, owner: str, launch: Launch, stopwatch: Stopwatch) -> None:
        self.owner, self.method = owner, EAGER
        self._launch, self._stopwatch = launch, stopwatch
        # A graph holds only addresses. What keeps their tensors alive is the launch that it captured.
        self._eager = launch

    def call(self) -> object:
        with self._running():
            return self._launch()

    def capture(self) -> None:
        with self._running():
            try:
                self._launch, self.method = self._stopwatch.captured(self._eager), GRAPH
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                raise Uncapturable(self.owner, summary(error.__context__ or error).splitlines()[0]) from None

    def batch(self, calls: int) -> list[float]:
        with self._running():
            return self._stopwatch.measure(self._launch, calls)

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with users_code(Phase.CALLING), state_of(self.owner):
                yield
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
        except Uncapturable:
            raise
        except BaseException as error:
            raise finding_for_exception(error, interpreted=False) from None


class KernelLane(Lane):
    def __init__(self, trial: Trial, problem: Problem[Any], staged: Staged, stopwatch: Stopwatch) -> None:
        super().__init__(trial.kernel.spec, lambda: trial.invoke(staged, _SETTING), stopwatch)
        self.problem, self.output_bytes = problem, 0
        self._trial, self._staged = trial, staged

    def verify(self, when: str, passed: list[Output]) -> None:
        """Judge the very launch that is timed. `passed` holds outputs that need no second judgement."""
        label = f"{'graph replay' if self.method == GRAPH else 'call'} {when}"
        # Work that a graph has missed, or that the kernel skips the second time, would leave the right answer there.
        tensors = _tensors_in(self.call())
        with torch.inference_mode():
            for tensor in tensors:
                as_bits(tensor.detach()).fill_(Poison.NAN.bits(tensor.dtype))
        self.output_bytes = sum(tensor.nbytes for tensor in tensors)
        output = self.problem.output_form(self._trial.kernel.parameters).read(self.call())
        if damage := self._staged.damage():
            raise Finding(Status.MEMORY, damage, label)
        if not any(map(output.has_bits_of, passed)):
            self._trial.judge(Call(label, output, Observer(), set(), _SETTING), self.problem)
            passed.append(output.map(torch.clone))


def _tensors_in(returned: object) -> list[Tensor]:
    parts = returned if isinstance(returned, Sequence) else [returned]
    return [part for part in parts if isinstance(part, Tensor)]
