"""The requests that a child serves: describing a kernel, and checking it on one case."""

import gc
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from moeverify import interpreter, simulated_gpu
from moeverify.architectures import architecture
from moeverify.child.allocator import HostileAllocator
from moeverify.child.exceptions import (
    OutOfMemory,
    RaisedInInterpreter,
    finding_for_exception,
    machines_fault,
    needs_gpu,
    summary,
    traceback_of,
)
from moeverify.child.following import Follower
from moeverify.child.given import read_capture
from moeverify.child.kernel_state import state_of
from moeverify.child.loading import LoadedKernel, candidates_for, configured, declared_configs, load_kernel
from moeverify.child.phases import Phase, building, users_code
from moeverify.child.post_mortem import post_mortem
from moeverify.child.requests import Check, Checked, Describe, Extras, IsBlind, ListConfigs, WarmUp
from moeverify.child.sequences import run_sequence
from moeverify.child.source_watch import loaded_sources
from moeverify.child.target import GIB, Target
from moeverify.child.trial import Trial, posing_if
from moeverify.errors import UsageError
from moeverify.hooks.observer import Observer
from moeverify.memory import Poison
from moeverify.ops import parse_case
from moeverify.oracle.judge import judge
from moeverify.outcome import NEEDS_GPU, Finding, Status
from moeverify.records.bundle import Bundle
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.result import COMPILED, INTERPRETED, SIMULATED, Result

_OBJECTS_BETWEEN_COLLECTIONS = 20_000

# Told of each finding while its tensors still exist. A debugger is one.
failure_watchers: list[Callable[[Finding, Trial | None], None]] = []


def describe(request: Describe) -> KernelInfo:
    return loaded(request.spec, request.target).info()


def check(request: Check) -> Checked:
    checked = _checked(request)
    gc.collect(1)
    if torch.cuda.is_initialized() and not checked.process_is_spent and torch.cuda.memory_reserved() > GIB // 4:
        if torch.cuda.memory_allocated() > GIB // 8:  # A whole collection is slow, and only cycles need it.
            gc.collect()
        torch.cuda.empty_cache()  # The worker is about to give up its share of the memory.
    return checked


def is_blind(request: IsBlind) -> bool:
    try:
        trial = new_trial(request.spec, request.case_id, request.target)
        problem = trial.draw()
        form = problem.output_form(trial.kernel.parameters)
        return any(judge(zeros, form, trial.expected(problem), None).blind for zeros in form.zeros())
    except Finding:
        return True


def list_configs(request: ListConfigs) -> list[str]:
    kernel = loaded(request.spec, request.target)
    if request.case_id is None:
        return list(declared_configs(kernel))
    try:
        with users_code(Phase.CALLING), state_of(request.spec):
            return candidates_for(kernel, parse_case(request.case_id))
    except UsageError:
        raise
    except Exception as error:
        raise finding_for_exception(error, interpreted=False) from None


def new_trial(spec: str, case_id: str, target: Target, capture: str | None = None, config: str | None = None) -> Trial:
    kernel = configured(loaded(spec, target), config)
    if capture is None:
        return Trial(kernel, parse_case(case_id), target)
    given = read_capture(Bundle.open(Path(capture)), target.device).given()
    return Trial(kernel, given.problem.case, target, given)


def warm_up(request: WarmUp) -> None:
    _triton_problems(request.target.formats, request.target.evidence)
    # Later collections would otherwise walk all of torch's objects, after every large case.
    gc.freeze()
    if request.target.is_interpreted:  # Collecting its many small objects would take a tenth of its time.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


@cache
def _triton_problems(formats: str, evidence: str) -> list[str]:
    """Put Triton, if there is one, in the target's mode. Returns the reasons why it cannot be trusted."""
    if find_spec("triton") is None:
        return ["simulating needs Triton; install moeverify's extra `triton`"] if evidence == SIMULATED else []
    problems = []
    if evidence == INTERPRETED:
        problems = interpreter.start(architecture(formats))
    elif evidence == SIMULATED:
        problems = simulated_gpu.start(architecture(formats), building)
    try:
        import_module("moeverify.child.autotuning").install()
    except Exception as error:
        problems.append(f"Triton cannot be imported or hooked: {summary(error)}")
    return problems


def loaded(spec: str, target: Target) -> LoadedKernel:
    if problems := _triton_problems(target.formats, target.evidence):
        raise Finding(Status.INVALID, f"no verdict, because Triton failed its start-up probes: {'; '.join(problems)}")
    try:
        # A workspace that is allocated at import is no cleaner than one that is allocated in a call.
        allocator = HostileAllocator(torch.device(target.device), Poison.NAN, Observer(), [])
        memory = nullcontext() if target.evidence == COMPILED else allocator
        with users_code(Phase.LOADING), state_of(spec), memory, posing_if(target.is_on_cpu):
            return load_kernel(spec)
    except UsageError:
        raise
    except BaseException as error:
        if isinstance(error, Finding) and error.status is Status.UNSUPPORTED:
            raise
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            raise Finding(Status.INVALID, "Triton is not installed; install moeverify's extra `triton`") from None
        if target.is_on_cpu and needs_gpu(error):
            raise Finding(Status.UNSUPPORTED, f"importing the kernel {NEEDS_GPU}: {summary(error)}") from None
        failure = Finding(Status.ERROR, f"failed to load: {summary(error)}", traceback=traceback_of(error))
        raise machines_fault(error) or failure from None


def _checked(request: Check) -> Checked:
    extras, trial, finding = request.extras, None, None
    result = request.target.result(request.case_id, request.spec, Status.PASSED)
    try:
        trial = new_trial(request.spec, request.case_id, request.target, extras.capture, extras.config)
        trial.follower = Follower(request.target.is_interpreted) if extras.follows else None
        _verify(trial)
        result = replace(result, answer_is_zero=trial.answers_were_zero)
    except Exception as error:
        finding = finding_of(error)
        result = result.ended_by(finding)
        for watcher in failure_watchers:
            watcher(finding, trial)
    is_spent = result.status in (Status.MEMORY, Status.INVALID)
    if trial:
        result = _with_details(result, trial, extras)
        # A GPU that is full or taken fails every call too, but before the kernel has had its turn.
        if trial.has_run_users_code and not trial.process_is_spent and (poisoned := _device_failure()):
            cause = result.message if result.status is Status.ERROR else poisoned
            result = replace(result, status=Status.CRASHED, message=f"it left the GPU unusable; {cause}", call="")
        is_spent |= trial.process_is_spent or result.status is Status.CRASHED
    result = replace(result, sources=loaded_sources())
    raised_on = trial.staged_case.id if trial and isinstance(finding, RaisedInInterpreter) else None
    return Checked(result, is_spent, isinstance(finding, OutOfMemory), raised_on)


def _with_details(result: Result, trial: Trial, extras: Extras) -> Result:
    if trial.follower:
        (taken, branches), trial.follower = trial.follower.reached(), None
        result = replace(result, taken=taken, branches=branches)
    if extras.ask_peers and result.status in (Status.MISMATCH, Status.MEMORY):
        result = replace(result, accepted_by_peers=trial.peer_verdicts())
    try:
        if extras.causes and (explanation := post_mortem(trial, extras.causes)):
            result = replace(result, explanation=explanation, message=explanation.appended_to(result.message))
    except Exception as error:  # The verdict stands without it.
        trial.notes.setdefault(f"The failure could not be explained: {finding_of(error).message}")
    notes, launches = list(trial.notes), list(trial.launches)
    result = replace(result, output_digest=trial.output_digest, reference_digest=trial.reference_digest)
    result = replace(result, work=list(trial.work.values()))
    return replace(result, accuracy=trial.accuracy, notes=notes, launches=launches, input_hashes=trial.input_hashes)


def _verify(trial: Trial) -> None:
    problem = trial.draw()
    run_sequence(trial, problem)
    if trial.target.is_simulated and not (trial.has_simulated or trial.answers_were_zero):
        raise Finding(Status.UNSUPPORTED, "it launches no Triton kernel, so there is nothing to simulate")
    if trial.given:
        trial.notes |= dict.fromkeys(trial.given.remarks(trial.is_blind))
    elif trial.is_blind and trial.numerics.is_relaxed:
        raise Finding(Status.UNSUPPORTED, "under the declared numerics, this case cannot tell the answer from zeros")
    elif trial.is_blind and trial.numerics.for_formats(trial.case.formats).chains_fp8_sums:
        raise Finding(
            Status.UNSUPPORTED,
            "with this GPU's narrow FP8 sums, this case cannot tell the answer from zeros. "
            'A kernel that does not use them can declare promises=["fp32_sums"]',
        )
    elif trial.is_blind:
        raise Finding(Status.INVALID, "this case cannot tell the answer from zeros; try another seed or data=exact")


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
