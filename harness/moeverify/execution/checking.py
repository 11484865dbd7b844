"""The tasks that a child serves: describing a kernel, and checking it on one case."""

import gc
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from moeverify import interpreter
from moeverify.architectures import architecture
from moeverify.errors import UsageError
from moeverify.execution.captures import read_capture
from moeverify.execution.exceptions import (
    OutOfMemory,
    RaisedInInterpreter,
    finding_for_exception,
    machines_fault,
    needs_gpu,
    summary,
    traceback_of,
)
from moeverify.execution.extras import Extras
from moeverify.execution.kernel_state import state_of
from moeverify.execution.loading import LoadedKernel, load_kernel
from moeverify.execution.phases import Phase, users_code
from moeverify.execution.post_mortem import post_mortem
from moeverify.execution.search_space import candidates_for, configured, declared_configs
from moeverify.execution.sequences import run_sequence
from moeverify.execution.source_watch import loaded_sources
from moeverify.execution.target import GIB, Target
from moeverify.execution.trial import Trial
from moeverify.ops import parse_case
from moeverify.outcome import NEEDS_GPU, Finding, Status
from moeverify.results.bundle import Bundle
from moeverify.results.kernel_info import KernelInfo
from moeverify.verdict.judge import judge

# Told of each finding while its tensors still exist. A debugger is one.
failure_watchers: list[Callable[[Finding, Trial | None], None]] = []


def describe(spec: str, target: dict[str, Any]) -> dict[str, Any]:
    try:
        return asdict(loaded(spec, Target.from_json(target)).info())
    except UsageError as error:
        return {"usage_error": str(error)}
    except Finding as finding:
        return asdict(KernelInfo(spec, load_failure=[finding.status, finding.message, finding.traceback]))


def check(spec: str, case_id: str, target: dict[str, Any], extras: dict[str, Any]) -> dict[str, Any]:
    """The fields of a result that only the child knows, and what the worker should do next."""
    found = _outcome(spec, case_id, Target.from_json(target), Extras(**extras))
    if torch.cuda.is_initialized() and not found["process_is_spent"] and torch.cuda.memory_reserved() > GIB // 4:
        gc.collect()
        torch.cuda.empty_cache()  # The worker is about to give up its share of the memory.
    return {**found, "sources": list(map(asdict, loaded_sources()))}


def is_blind(spec: str, case_id: str, target: dict[str, Any]) -> bool:
    """Whether the case could give a sound kernel no verdict."""
    trial = new_trial(spec, case_id, Target.from_json(target))
    problem = trial.draw()
    form = problem.output_form(trial.kernel.parameters)
    try:
        return any(judge(zeros, form, trial.expected(problem), None).blind for zeros in form.zeros())
    except Finding:
        return True


def configs(spec: str, target: dict[str, Any]) -> list[str]:
    return list(declared_configs(loaded(spec, Target.from_json(target))))


def candidates(spec: str, case_id: str, target: dict[str, Any]) -> dict[str, Any]:
    try:
        kernel = loaded(spec, Target.from_json(target))
        with users_code(Phase.CALLING), state_of(spec):
            return {"configs": candidates_for(kernel, parse_case(case_id))}
    except UsageError as error:
        return {"usage_error": str(error)}
    except Exception as error:
        finding = finding_for_exception(error, interpreted=False)
        return {"finding": [finding.status, finding.message]}


def new_trial(spec: str, case_id: str, target: Target, capture: str | None = None, config: str | None = None) -> Trial:
    kernel = configured(loaded(spec, target), config)
    if capture is None:
        return Trial(kernel, parse_case(case_id), target)
    given = read_capture(Bundle.open(Path(capture)), target.device).given()
    return Trial(kernel, given.problem.case, target, given)


def warm_up(target: dict[str, Any]) -> None:
    found = Target.from_json(target)
    _triton_problems(found.formats, found.is_interpreted)
    # Later collections would otherwise walk all of torch's objects, after every large case.
    gc.freeze()


@cache
def _triton_problems(formats: str, interpreted: bool) -> list[str]:
    """Put Triton, if there is one, in the target's mode. Returns the reasons why it cannot be trusted."""
    if find_spec("triton") is None:
        return []
    problems = interpreter.start(architecture(formats)) if interpreted else []
    try:
        import_module("moeverify.execution.autotuning").install()
    except Exception as error:
        problems.append(f"Triton cannot be imported or hooked: {summary(error)}")
    return problems


def loaded(spec: str, target: Target) -> LoadedKernel:
    if problems := _triton_problems(target.formats, target.is_interpreted):
        raise Finding(Status.INVALID, f"no verdict, because Triton failed its start-up probes: {'; '.join(problems)}")
    try:
        with users_code(Phase.LOADING), state_of(spec):
            return load_kernel(spec)
    except UsageError:
        raise
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            raise Finding(Status.INVALID, "Triton is not installed; install moeverify's extra `triton`") from None
        if target.is_interpreted and needs_gpu(error):
            raise Finding(Status.UNSUPPORTED, f"importing the kernel {NEEDS_GPU}: {summary(error)}") from None
        failure = Finding(Status.ERROR, f"failed to load: {summary(error)}", traceback=traceback_of(error))
        raise machines_fault(error) or failure from None


def _outcome(spec: str, case_id: str, target: Target, extras: Extras) -> dict[str, Any]:
    found: dict[str, Any] = {"status": Status.PASSED, "out_of_memory": False}
    trial = None
    try:
        trial = new_trial(spec, case_id, target, extras.capture, extras.config)
        _verify(trial)
        found["answer_is_zero"] = trial.answers_were_zero
    except Exception as error:
        finding = finding_of(error)
        message = f"{finding.call}: {finding.message}" if finding.call else finding.message
        found.update(status=finding.status, message=message, call=finding.call, traceback=finding.traceback)
        found["raised_in_interpreter"] = isinstance(finding, RaisedInInterpreter)
        found["out_of_memory"] = isinstance(finding, OutOfMemory)
        for watcher in failure_watchers:
            watcher(finding, trial)
    found["process_is_spent"] = found["status"] in (Status.MEMORY, Status.INVALID)
    if trial is None:
        return found
    if extras.ask_peers and found["status"] in (Status.MISMATCH, Status.MEMORY):
        found["accepted_by_peers"] = trial.peer_verdicts()
    if extras.causes is not None:
        _explain(trial, extras.causes, found)
    if not trial.process_is_spent and (poisoned := _device_failure()):
        cause = found.get("message") if found["status"] is Status.ERROR else poisoned
        found.update(
            status=Status.CRASHED, message=f"it left the GPU unusable; {cause}", call="", process_is_spent=True
        )
    return {
        **found,
        "process_is_spent": found["process_is_spent"] or trial.process_is_spent,
        "accuracy": trial.accuracy and asdict(trial.accuracy),
        "notes": list(trial.notes),
        "launches": list(trial.launches),
        "input_hashes": trial.input_hashes,
    }


def _verify(trial: Trial) -> None:
    problem = trial.draw()
    run_sequence(trial, problem)
    if trial.given:
        trial.notes |= dict.fromkeys(trial.given.remarks(trial.is_blind))
    elif trial.is_blind and trial.numerics.is_relaxed:
        raise Finding(Status.UNSUPPORTED, "under the declared numerics, this case cannot tell the answer from zeros")
    elif trial.is_blind:
        raise Finding(Status.INVALID, "this case cannot tell the answer from zeros; try another seed or data=exact")


def _explain(trial: Trial, causes: Sequence[str], found: dict[str, Any]) -> None:
    try:
        explanation = post_mortem(trial, causes)
    except Exception as error:  # The verdict stands without it.
        trial.notes.setdefault(f"The failure could not be explained: {finding_of(error).message}")
        return
    if explanation:
        found["explanation"] = asdict(explanation)
        found["message"] = explanation.appended_to(found["message"])


def finding_of(error: Exception) -> Finding:
    if isinstance(error, Finding):
        return error
    if isinstance(error, UsageError):
        return Finding(Status.INVALID, str(error))
    if shortage := machines_fault(error):
        return shortage
    return Finding(Status.INVALID, f"the harness failed:\n{''.join(traceback.format_exception(error, limit=-4))}")


def _device_failure() -> str | None:
    """After an illegal access, every later call in the process fails too."""
    if not torch.cuda.is_initialized():
        return None
    try:
        with users_code(Phase.CALLING):
            torch.cuda.synchronize()
    except Exception as error:
        return summary(error).splitlines()[0]
    return None
