"""The calls that a case makes, with their arguments and the allowed outputs, in a form that needs no harness."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moeverify import interpreter, simulated_gpu
from moeverify.architectures import architecture
from moeverify.cases.case import GPU_SEQUENCES
from moeverify.child.checking import new_trial
from moeverify.child.given import Given, as_safetensors, dtype_name
from moeverify.child.loading import LoadedKernel
from moeverify.child.sequences import run_sequence
from moeverify.child.staging import Staged, input_hashes
from moeverify.child.target import Target
from moeverify.child.trial import Call, Setting, Trial
from moeverify.hooks.as_if_on_gpu import AsIfOnGpu
from moeverify.hooks.observer import Observer, observing
from moeverify.memory import Poison, as_bits
from moeverify.ops import parse_case
from moeverify.ops.problem import Problem
from moeverify.oracle.allowed import in_full
from moeverify.oracle.output import ArraysForm, Output, OutputForm
from moeverify.oracle.summation import Numerics
from moeverify.outcome import Finding
from moeverify.records.result import INTERPRETED

# The script imports this module where only torch is installed, and packing needs more.
if TYPE_CHECKING:
    from moeverify.bundles.packing import HashInputs, Record

Calls = list[dict[str, Any]]
Judge = Callable[[object], str | None]


class _Recording:
    def __init__(self) -> None:
        self.calls: Calls = []
        self.tensors: dict[str, Tensor] = {}
        # For each call, from what the kernel returned, the harness's complaint or None.
        self.judges: list[Judge] = []

    def add(self, trial: Trial) -> None:
        case = trial.case.but(sequence="refill") if trial.case.sequence in GPU_SEQUENCES else trial.case
        rehearsal = _Rehearsal(self, trial.kernel, case, trial.target, trial.given)
        run_sequence(rehearsal, rehearsal.draw())

    def key_of(self, name: str, tensor: Tensor) -> str:
        """Most calls repeat the tensors of the one before."""
        for key, kept in self.tensors.items():
            is_alike = key.endswith(f".{name}") and (kept.shape, kept.dtype) == (tensor.shape, tensor.dtype)
            if is_alike and torch.equal(as_bits(kept), as_bits(tensor)):
                return key
        key = f"{len(self.calls)}.{name}"
        self.tensors[key] = as_bits(tensor).clone(memory_format=torch.contiguous_format).view(tensor.dtype)
        return key


class _Rehearsal(Trial):
    """Goes through a sequence without calling the kernel."""

    def __init__(self, recording: _Recording, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recording = recording
        self._staged: Staged | None = None

    def call(self, problem: Problem[Any], staged: Staged, setting: Setting, label: str, *_: Any, **__: Any) -> Call:
        form, key_of = problem.output_form(self.kernel.parameters), self._recording.key_of
        arguments = {
            name: {
                "tensor": key_of(name, value),
                "dtype": dtype_name(value.dtype),
                "strides": value.stride(),
                "offset": value.storage_offset(),
                "poison": staged.poison.byte(value.dtype),
            }
            if isinstance(value, Tensor)
            else value
            for name, value in staged.arguments.items()
        }
        allowed = {
            dtype_name(zeros.values.dtype): {
                name: key_of(f"{dtype_name(zeros.values.dtype)}.{name}", tensor)
                for name, tensor in self._allowed(zeros, form, problem).items()
            }
            for zeros in form.zeros()
        }
        self._recording.calls.append(
            {
                "label": label,
                "config": setting.config if self.kernel.declaration.configs else None,
                "autotune": setting.pick is None,
                "same_buffers": staged is self._staged,
                "poison": staged.poison.byte(torch.uint8),
                "arguments": arguments,
                "allowed": allowed,
                "scale_block": form.block,
                "differentiated": self.kernel.differentiated,
                "has_several_results": isinstance(form, ArraysForm) and form.dtype is None,
            }
        )
        self._recording.judges.append(partial(_complaint, problem, form, self.numerics))
        self._staged = staged
        return Call(label, next(form.zeros(), Output(torch.zeros(()))), Observer(), set(), setting)

    def judge(self, call: Call, problem: Problem[Any]) -> None:
        pass

    def _allowed(self, zeros: Output, form: OutputForm, problem: Problem[Any]) -> dict[str, Tensor]:
        dense = in_full(zeros, form, self.expected(problem))
        del dense["wrong"]
        if zeros.scales is not None and not zeros.scales.is_floating_point():  # Either permitted scale may be chosen.
            other = in_full(replace(zeros, scales=zeros.scales + 254), form, self.expected(problem))
            dense |= {"low": dense["low"].minimum(other["low"]), "high": dense["high"].maximum(other["high"])}
        return {name: form.as_returned(tensor) for name, tensor in dense.items()}


def _complaint(problem: Problem[Any], form: OutputForm, numerics: Numerics, returned: object) -> str | None:
    try:
        return problem.judge(form.read(returned), form, partial(problem.expected_output, numerics), numerics).complaint
    except Finding as finding:
        return finding.message


def write_recording(request: "Record") -> Calls:
    recording = _Recording()
    for case_id in request.case_ids:
        recording.add(new_trial(request.spec, case_id, request.target, request.capture))
    Path(request.path).write_bytes(as_safetensors(recording.tensors))
    return recording.calls


def hash_inputs(request: "HashInputs") -> dict[str, str]:
    trial = new_trial(request.spec, request.case_id, request.target, request.capture)
    return input_hashes(trial.arguments(trial.draw(), Poison.NAN))


# The standalone script calls the rest, from the bundle's own copy of the harness.


def regenerate(kernel: Callable[..., object], manifest: dict[str, Any], on_gpu: bool) -> _Recording:
    loaded, target, recording = LoadedKernel.of(manifest["kernel"], kernel), _target(manifest, on_gpu), _Recording()
    for case_id in (*manifest["after"], manifest["case"]):
        recording.add(Trial(loaded, parse_case(case_id), target))
    return recording


def judge_of_capture(kernel: Callable[..., object], manifest: dict[str, Any], arguments: dict[str, Any]) -> Judge:
    given = Given.of(arguments, manifest["capture"]["op"])
    target = _target(manifest, given.problem.device.type == "cuda")
    trial = Trial(LoadedKernel.of(manifest["kernel"], kernel), given.problem.case, target, given)
    return partial(_complaint, problem := trial.draw(), problem.output_form(trial.kernel.parameters), trial.numerics)


def _target(manifest: dict[str, Any], on_gpu: bool) -> Target:
    return replace(Target.from_json(manifest["environment"]["target"]), evidence="device" if on_gpu else INTERPRETED)


def cpu_watch(formats: str, simulate: bool) -> Callable[[dict[str, Any]], AbstractContextManager[None]]:
    """Start the simulator, or repair Triton's interpreter. Within the context that this gives, accesses are checked."""
    start = simulated_gpu.start if simulate else interpreter.start
    if problems := start(architecture(formats)):
        raise ImportError("; ".join(problems))

    @contextmanager
    def watch(arguments: dict[str, Any]) -> Iterator[None]:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor) and name != "out"}
        observer = Observer(operands={t.untyped_storage().data_ptr(): (name, t) for name, t in tensors.items()})
        with observing(observer), AsIfOnGpu():
            yield
        for hazard in observer.hazards:
            print(hazard)

    return watch
