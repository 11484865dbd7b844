"""The call sequences that a case can ask for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from moeverify.cases.case import SORT_BLOCKS, stable_hash
from moeverify.cases.draws import Draws
from moeverify.child.gpu_sequences import graph, stream
from moeverify.child.staging import arguments_for
from moeverify.child.trial import Call, Setting, Trial
from moeverify.memory import Poison, as_bits
from moeverify.ops.problem import Problem
from moeverify.outcome import REFUSING_CONFIG, Finding, Status

# An ordinary case tries this many of an autotuner's configs. Which ones depends on the case.
_PICKS_PER_CASE = 3
_ZERO_TOKENS = 19


def run_sequence(trial: Trial, problem: Problem[Any]) -> None:
    """Run the case's sequence under each declared config. A config may refuse what another accepts."""
    sequence = _SEQUENCES[trial.case.sequence]
    refusals = {}
    configs = range(max(1, len(trial.kernel.declaration.configs)))
    for config in configs:
        try:
            sequence(trial, problem, Setting(config, stable_hash(trial.case.id)))
        except Finding as finding:
            if finding.status is not Status.UNSUPPORTED:
                raise
            refusals[config] = finding
    if len(refusals) == len(configs):
        raise refusals[0]
    for config in refusals:
        trial.notes.setdefault(f"{REFUSING_CONFIG}{trial.kernel.declaration.configs[config]!r}")


def _repeat(trial: Trial, problem: Problem[Any], setting: Setting, most_picks: float = _PICKS_PER_CASE) -> None:
    def further_call(setting: Setting, poison: Poison, label: str) -> Call:
        return trial.call(problem, trial.stage(problem, poison), setting, label)

    first = trial.run(problem, Poison.NAN, setting, "first call")
    second = further_call(setting, Poison.JUNK, "second call, with finite junk for poison")
    trial.judge_again(second, first, problem, trial.must_repeat)
    for step in range(1, int(min(first.observer.choices, most_picks))):
        other = replace(setting, pick=(setting.pick or 0) + step)
        trial.judge_again(further_call(other, Poison.NAN, "call"), first, problem, must_agree=False)


def _once(trial: Trial, problem: Problem[Any], setting: Setting) -> None:
    trial.run(problem, Poison.NAN, setting, "first call")


def _cold(trial: Trial, problem: Problem[Any], setting: Setting) -> None:
    trial.run(problem, Poison.NAN, replace(setting, pick=None), "cold first call, with autotuning")


def _refill(trial: Trial, problem: Problem[Any], setting: Setting) -> None:
    staged = trial.stage(problem, Poison.NAN)
    first = trial.call(problem, staged, setting, "first call")
    trial.judge(first, problem)
    returned = first.sorted_output or first.output
    kept = returned.map(torch.clone)
    other = trial.draw(seed=trial.case.seed ^ 1)
    staged.refill(arguments_for(trial.kernel, other, Poison.NAN))
    trial.judge(trial.call(other, staged, setting, "second call, on the same buffers refilled", hostile=False), other)
    if not trial.kernel.takes_out and not returned.has_bits_of(kept):
        raise Finding(Status.MEMORY, "the second call overwrote what the first had returned")


def _recycled(trial: Trial, problem: Problem[Any], setting: Setting) -> None:
    """A tensor's address and version do not tell it from one that has been freed."""
    staged = trial.stage(problem, Poison.NAN)
    first = trial.call(problem, staged, setting, "first call")
    trial.judge(first, problem)
    first.observer.operands.clear()
    other = trial.draw(seed=trial.case.seed ^ 1)
    staged.recycle(trial.stage(other, Poison.NAN))
    trial.judge(trial.call(other, staged, setting, "second call, on new tensors at the same addresses"), other)


def _grow(trial: Trial, problem: Problem[Any], setting: Setting) -> None:
    case = trial.case
    trial.run(problem, Poison.NAN, setting, "first call")
    trial.run(trial.draw(T=3 * case.T + 40, seed=case.seed ^ 1), Poison.JUNK, setting, "second call, a larger one")
    trial.run(trial.draw(seed=case.seed ^ 2), Poison.NAN, setting, "third call, a small one after a larger")


def _linear(trial: Trial, problem: Problem[Any], setting: Setting) -> None:
    trial.run(problem, Poison.NAN, setting, "first call")
    doubled = replace(problem.doubled(), addend=None if problem.addend is None else 2 * problem.addend)
    call = _variant(trial, doubled, setting, "call with an operand doubled, its result halved")
    trial.judge(call.with_output(lambda output: output.halved()), problem)


def _permuted(trial: Trial, problem: Problem[Any], setting: Setting) -> None:
    trial.run(problem, Poison.NAN, setting, "first call")
    order = Draws(trial.case.seed, trial.device).permutation("token order", trial.case.T)
    call = _variant(trial, problem.of_tokens(order), setting, "call with the tokens permuted")
    trial.judge(_with_tokens(trial, problem, call, order.argsort()), problem)


def _zero_padded(trial: Trial, problem: Problem[Any], setting: Setting) -> None:
    trial.run(problem, Poison.NAN, setting, "first call")
    tokens = trial.case.T
    padded = problem.of_tokens(
        torch.arange(tokens + _ZERO_TOKENS if tokens else 0, device=trial.device) % max(1, tokens)
    )
    name = problem.token_operands[0]
    as_bits(padded.operands[name])[len(problem.operands[name]) :] = 0
    call = _variant(trial, padded, setting, "call with all-zero tokens appended")
    trial.judge(_with_tokens(trial, problem, call, torch.arange(tokens, device=trial.device)), problem)


def _resorted(trial: Trial, problem: Problem[Any], setting: Setting) -> None:
    case = trial.case
    first = trial.run(problem, Poison.NAN, setting, "first call")
    changes: list[tuple[str, object]] = [("sentinel", "max" if case.sentinel == "equal" else "equal")]
    blocks = trial.kernel.declaration.pinned_values.get("block_size_m", SORT_BLOCKS)
    # Another block would move rows to other scales.
    if "block_size_m" in trial.kernel.parameters and case.block_size_m in blocks and not problem.places:
        changes.append(("block_size_m", blocks[blocks.index(case.block_size_m) - 1]))
    for name, value in changes:
        call = _variant(trial, replace(problem, case=case.but(**{name: value})), setting, f"call with {name}={value}")
        # Another block may be summed in another order, or by another of the kernel's permitted paths.
        trial.judge_again(call, first, problem, trial.must_repeat and name == "sentinel")


def _variant(trial: Trial, problem: Problem[Any], setting: Setting, label: str) -> Call:
    return trial.call(problem, trial.stage(problem, Poison.JUNK), setting, label)


def _with_tokens(trial: Trial, problem: Problem[Any], call: Call, tokens: torch.Tensor) -> Call:
    if "token" not in problem.output_form(trial.kernel.parameters).axes:
        return call
    return call.with_output(lambda output: output.map(lambda rows: rows[tokens]))


_SEQUENCES: dict[str, Callable[[Trial, Problem[Any], Setting], None]] = {
    "repeat": _repeat,
    "once": _once,
    "configs": partial(_repeat, most_picks=float("inf")),
    "cold": _cold,
    "refill": _refill,
    "recycled": _recycled,
    "grow": _grow,
    "stream": stream,
    "graph": graph,
    "linear": _linear,
    "permuted": _permuted,
    "zero_padded": _zero_padded,
    "resorted": _resorted,
}
