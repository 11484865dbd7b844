"""The verdict on an output that a user's own program computed."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moeverify.api import Verdict
from moeverify.architectures import ASSUMED, architecture
from moeverify.child.given import Given, op_of, read_capture
from moeverify.conventions import Conventions
from moeverify.declaration import Declaration
from moeverify.errors import UsageError, did_you_mean
from moeverify.explain.explain import explain
from moeverify.machine.discovery import describe_gpu
from moeverify.ops.hypothesis import Scene
from moeverify.oracle.summation import Numerics
from moeverify.outcome import Finding, Status
from moeverify.records.bundle import Bundle
from moeverify.records.kernel_info import known_parameters
from moeverify.records.result import GIVEN, Result
from moeverify.reports.failures import detail_lines
from moeverify.runner.replay import JudgeCapture

_CASE = "the given tensors"


def verify(output: object, arguments: dict[str, Any], declared: dict[str, Any], arch: str | None) -> Verdict:
    stated = {item.name: arguments.pop(item.name) for item in fields(Conventions) if item.name in arguments}
    declaration = Declaration(**declared, **stated)
    known = known_parameters(op_of(arguments, declaration.op))
    for name in arguments:
        if name not in known:
            raise UsageError(f"unknown argument {name!r}.{did_you_mean(name, known)} Known: {', '.join(known)}")
    with torch.no_grad(), torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        result = judged(output, arguments, declaration, arch or arch_of(arguments), "your kernel")
    return Verdict(result.status.value, result.cause, result.message, "\n".join(detail_lines(result)))


def judge_capture(request: JudgeCapture) -> Result:
    bundle = Bundle.open(Path(request.path))
    manifest, captured = bundle.manifest, read_capture(bundle, request.target.device)
    if not captured.output:
        captured.given()
        advice = "name the kernel with --kernel to call it again"
        raise UsageError(f"the call in {request.path} never returned a tensor; {advice}")
    declaration = Declaration.of(type("Declared", (), {"moeverify": {**manifest.numerics, "op": captured.op}}))
    output = captured.output[0] if len(captured.output) == 1 else captured.output
    return judged(output, captured.arguments, declaration, manifest.arch, manifest.kernel)


def arch_of(arguments: Mapping[str, Any]) -> str | None:
    device = next((value.device for value in arguments.values() if isinstance(value, Tensor) and value.is_cuda), None)
    return None if device is None else describe_gpu(torch.cuda.get_device_properties(device), "").arch


def judged(output: object, values: dict[str, Any], declared: Declaration, arch: str | None, kernel: str) -> Result:
    op, model = op_of(values, declared.op), arch and architecture(arch)
    numerics = Numerics.of(declared, *((model.accumulator, model.tf32_by_default) if model else (ASSUMED, True)))
    result = Result(_CASE, op, kernel, arch or "any architecture", "", GIVEN, Status.PASSED)
    try:
        return _judged(result, output, Given.of(values, op), numerics, declared.conventions)
    except Finding as finding:
        return replace(result, status=finding.status, message=finding.message)


def _judged(result: Result, returned: object, given: Given, numerics: Numerics, conventions: Conventions) -> Result:
    problem, values = given.under(conventions), given.arguments.values
    form = problem.output_form(values)
    output, expected = form.read(returned), partial(problem.expected_output, numerics)
    verdict = problem.judge(output, form, expected, numerics)
    result = replace(result, accuracy=verdict.accuracy, notes=list(given.remarks(verdict.blind)))
    is_blind_pass = verdict.complaint is None and verdict.blind
    if is_blind_pass and any(piece.estimate.value.any() for piece in expected() if piece.estimate):
        raise Finding(Status.INVALID, "there is no verdict, because an output of zeros would have passed as well")
    if verdict.complaint is None:
        return result
    views = {
        name: v for name, v in values.items() if isinstance(v, Tensor) and v.storage_offset() + (not v.is_contiguous())
    }
    scene = Scene(problem, numerics, form, output, given.arguments.sorted_rows(problem.case), views=lambda: views)
    explanation = explain(scene, expected)
    return replace(
        result,
        status=Status.MISMATCH,
        message=explanation.appended_to(verdict.complaint),
        explanation=explanation,
        notes=[*result.notes, f"A generated case of the same shape: {problem.case}"],
    )
