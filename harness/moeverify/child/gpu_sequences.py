"""The call sequences that need a GPU: a side stream, and graph capture and replay."""

from typing import Any

import torch

from moeverify.child.exceptions import is_out_of_memory, summary
from moeverify.child.staging import Staged, arguments_for
from moeverify.child.trial import Call, Setting, Trial
from moeverify.memory import Poison
from moeverify.ops.problem import Problem
from moeverify.oracle.output import Output
from moeverify.outcome import Finding, Status

# About 0.1 s, which outlasts a warm launcher, and 1 s for a slow one or a busy machine.
_DELAY_CYCLES = (200_000_000, 2_000_000_000)
_CANARIES_PER_SIZE = 64
_MOST_CANARY_BYTES = 1 << 22


def stream(trial: Trial, problem: Problem[Any], setting: Setting) -> None:
    """Call the kernel on a side stream while one stream is held up, so that work on the wrong one runs out of turn.

    That shows nothing if the launcher outlasts or awaits the delay, or if the two streams share a hardware queue, as
    any two may under HIP. So each attempt must prove that the other stream overtook the held one.
    """
    previous = trial.draw(seed=trial.case.seed ^ 1)
    for cycles in _DELAY_CYCLES:
        for holds_side in (True, False):
            if _overtaken(trial, problem, previous, setting, holds_side, cycles):
                return
    trial.notes.setdefault(
        "sequence=stream could not have seen work on a wrong stream: the kernel waits for the whole device or takes "
        "over a second to launch, or the streams shared a hardware queue"
    )


def _overtaken(
    trial: Trial, problem: Problem[Any], previous: Problem[Any], setting: Setting, holds_side: bool, cycles: int
) -> bool:
    """With the side stream held, stray work reads the previous inputs. With the default one held, it comes too late."""
    # Each new stream is the next of torch's pool, so a further attempt may get another hardware queue.
    side, default, delay = torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Event()
    held, free = (side, default) if holds_side else (default, side)
    staged, arguments = trial.stage(previous, Poison.NAN), arguments_for(trial.kernel, problem, Poison.NAN)
    was_overtaken = False

    def seen_by_the_stream(output: Output) -> Output:
        """Not what the device gets to later."""
        nonlocal was_overtaken
        seen = output.map(torch.clone)
        with torch.cuda.stream(free):
            torch.cuda._sleep(1)  # An empty stream would be done at once, wherever its work would have queued.
        free.synchronize()
        was_overtaken = not delay.query()
        return seen

    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        trial.judge(trial.call(previous, staged, setting, "first call on a side stream"), previous)
        with torch.cuda.stream(held):
            torch.cuda._sleep(cycles)
            delay.record()
        staged.refill(arguments)
        label = "call on a side stream " + ("that is still busy" if holds_side else "while the default one is busy")
        trial.judge(trial.call(problem, staged, setting, label, on_return=seen_by_the_stream), problem)
    return was_overtaken


def graph(trial: Trial, problem: Problem[Any], setting: Setting) -> None:
    """Capture, replay on other routing, make a larger eager call, and replay again."""
    case = trial.case
    staged = trial.stage(problem, Poison.NAN)
    first = trial.call(problem, staged, setting, "first call")
    trial.judge(first, problem)
    captured, returned = torch.cuda.CUDAGraph(), _NOT_CAPTURED
    with trial.running("graph capture", setting, trial.observer(staged, setting)):
        try:
            with torch.cuda.graph(captured):
                returned = trial.invoke(staged, setting)
        except Exception as error:
            trial.process_is_spent, returned = True, _NOT_CAPTURED
            if is_out_of_memory(error):
                raise
            trial.notes.setdefault(
                f"It cannot be captured in a graph: {summary(error.__context__ or error).splitlines()[0]}"
            )
    if returned is _NOT_CAPTURED:
        return

    def replay(on: Problem[Any], label: str) -> None:
        _replay(trial, captured, staged, on, setting, label)
        output = on.output_form(trial.kernel.parameters).read(returned)
        trial.judge(Call(label, output, first.observer, set(), setting), on)

    replay(trial.draw(seed=case.seed ^ 1), "graph replay with other routing")
    trial.run(trial.draw(T=3 * case.T + 40, seed=case.seed ^ 2), Poison.JUNK, setting, "larger call after capture")
    # If that call freed a workspace which the graph still uses, one of these now lies there.
    canaries = [
        torch.full((size,), 0xFF, dtype=torch.uint8, device=trial.device)
        for size in first.arena_sizes
        for _ in range(_CANARIES_PER_SIZE * (size <= _MOST_CANARY_BYTES))
    ]
    label = "graph replay after a larger eager call"
    replay(problem, label)
    if canaries and (torch.cat(canaries) != 0xFF).any():
        raise Finding(Status.MEMORY, "wrote to a workspace that had been freed", label)


_NOT_CAPTURED = object()


def _replay(
    trial: Trial,
    captured: torch.cuda.CUDAGraph,
    staged: Staged,
    problem: Problem[Any],
    setting: Setting,
    label: str,
) -> None:
    staged.refill(arguments_for(trial.kernel, problem, Poison.NAN))
    with trial.running(label, setting, trial.observer(staged, setting)):
        captured.replay()
    if damage := staged.damage():
        raise Finding(Status.MEMORY, damage, label)
