"""One kernel, or one baseline, made ready to be timed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moeverify.bench.sampling import Launch, Stopwatch
from moeverify.child.exceptions import finding_for_exception, is_out_of_memory, summary
from moeverify.child.kernel_state import state_of
from moeverify.child.phases import Phase, users_code
from moeverify.child.staging import Staged
from moeverify.child.trial import Call, Setting, Trial
from moeverify.hooks.observer import Observer
from moeverify.memory import Poison, as_bits
from moeverify.ops.problem import Problem
from moeverify.oracle.output import Output
from moeverify.outcome import Finding, Status
from moeverify.records.timing import EAGER, GRAPH

_SETTING = Setting(0, None)


class Uncapturable(Exception):
    def __init__(self, owner: str, reason: str) -> None:
        super().__init__(reason)
        self.owner, self.reason = owner, reason


class Contender:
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


class KernelContender(Contender):
    def __init__(
        self, trial: Trial, problem: Problem[Any], staged: Staged, stopwatch: Stopwatch, launch: Launch
    ) -> None:
        super().__init__(trial.kernel.spec, launch, stopwatch)
        self.problem, self.output_bytes = problem, 0
        self._trial, self._staged = trial, staged

    def verify(self, when: str, passed: list[Output]) -> None:
        """Judge the very launch that is timed. `passed` holds outputs that need no second judgement."""
        label = self._label(when)
        # Work that a graph has missed, or that the kernel skips the second time, would leave the right answer there.
        with torch.inference_mode():
            for tensor in _tensors_in(self.call()):
                as_bits(tensor.detach()).fill_(Poison.NAN.bits(tensor.dtype))
        self._staged.reset_output()
        launched = self.call()
        if damage := self._staged.damage():
            raise Finding(Status.MEMORY, damage, label)
        returned = self._finished(launched)
        self.output_bytes = sum(tensor.nbytes for tensor in _tensors_in(returned))
        output = self._read(returned)
        if not any(map(output.has_bits_of, passed)):
            self._judge(output, label)
            passed.append(output.map(torch.clone))

    def _label(self, when: str) -> str:
        return f"{'graph replay' if self.method == GRAPH else 'call'} {when}"

    def _finished(self, launched: object) -> object:
        return launched

    def _read(self, returned: object) -> Output:
        return self.problem.output_form(self._trial.kernel.parameters).read(returned)

    def _judge(self, output: Output, label: str) -> None:
        self._trial.judge(Call(label, output, Observer(), set(), _SETTING), self.problem)


class PreparedContender(KernelContender):
    """A kernel whose `prepare` returns (launch, finish). Only `launch()` is timed, and `finish(launch())` is judged.

    The other two steps are free, so the work must be shown to lie in the launch: `finish` has to be right without the
    operands, and the launch has to go wrong without them.
    """

    def __init__(
        self, trial: Trial, problem: Problem[Any], staged: Staged, stopwatch: Stopwatch, prepare: Callable[..., object]
    ) -> None:
        preparing = Trial(replace(trial.kernel, function=prepare), trial.case, trial.target)
        steps = Contender(trial.kernel.spec, partial(preparing.invoke, staged, _SETTING), stopwatch).call()
        if not (isinstance(steps, Sequence) and len(steps) == 2 and all(map(callable, steps))):
            raise Finding(Status.ERROR, "`prepare` must return a pair of functions, (launch, finish)", "preparation")
        launch, self._finish = steps
        super().__init__(trial, problem, staged, stopwatch, launch)

    def require_work(self) -> None:
        """A launch that only hands on, or adds up, what was prepared is right whatever the operands hold."""
        with self._without_operands():
            launched = self.call()
        if not self._is_right(self._finished(launched)):
            return
        # So is any launch, if the answer does not depend on them, as when every route is dropped.
        with self._without_operands(), self._running():
            returned = self._trial.invoke(self._staged, _SETTING)
        if not self._is_right(returned):
            message = (
                "its output is still right, so the work is not in the launch, which alone would be timed. "
                "The launch must read at least one operand in place, and `prepare` may only rearrange the others"
            )
            raise Finding(Status.ERROR, message, "launch with the operands cleared")

    def _label(self, when: str) -> str:
        return f"{super()._label(when)}, finished with the operands cleared"

    def _finished(self, launched: object) -> object:
        with self._without_operands(), self._running():
            return self._finish(launched)

    def _is_right(self, returned: object) -> bool:
        try:
            self._judge(self._read(returned), "")
        except Finding as finding:
            if not finding.status.is_failure:
                raise
            return False
        return True

    @contextmanager
    def _without_operands(self) -> Iterator[None]:
        """They hold zeros meanwhile. Ids name the next expert instead, since a token's must stay distinct."""
        case, placed = self.problem.case, self._staged.placed
        for name in placed.keys() & case.operands:
            tensor = placed[name].tensor
            if name == "topk_ids":
                tensor.copy_(torch.where(tensor < 0, tensor, (tensor + 1) % case.E))
            else:
                as_bits(tensor).zero_()
        yield
        self._staged.refill(self._trial.arguments(self.problem, self._staged.poison))


def kernel_contender(trial: Trial, problem: Problem[Any], staged: Staged, stopwatch: Stopwatch) -> KernelContender:
    prepare = trial.kernel.declaration.prepare
    if prepare and _has_own_declaration(trial.kernel.function):
        return PreparedContender(trial, problem, staged, stopwatch, prepare)
    return KernelContender(trial, problem, staged, stopwatch, partial(trial.invoke, staged, _SETTING))


def _has_own_declaration(function: object) -> bool:
    """What a wrapper or a partial adds to a kernel is not in that kernel's `prepare`, so it is timed whole."""
    own = getattr(function, "__dict__", {}).get("moeverify")
    return own is not None and own is not getattr(getattr(function, "__wrapped__", None), "moeverify", None)


def _tensors_in(returned: object) -> list[Tensor]:
    parts = returned if isinstance(returned, Sequence) else [returned]
    return [part for part in parts if isinstance(part, Tensor)]
