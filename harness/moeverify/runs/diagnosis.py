"""Whether this machine can give verdicts, and if not, why."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from moeverify.execution.checker import Checker
from moeverify.execution.conditions import Conditions
from moeverify.execution.leases import worker_count
from moeverify.execution.target import GIB
from moeverify.execution.triton_install import triton_distributions
from moeverify.ops import case_type
from moeverify.outcome import Status
from moeverify.results.machine import Machine
from moeverify.runs.planning import Planner

_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET")
_DRIVERS = {"/dev/kfd": ("an AMD", "hip"), "/dev/nvidiactl": ("an NVIDIA", "cuda")}

Line = tuple[bool, str]


def diagnose(spec: str | None, ops: Sequence[str], conditions: Conditions) -> Iterator[Line]:
    with closing(Planner(conditions)) as planner:
        machine, target = planner.machine, planner.target
        yield True, ", ".join(f"{name} {version}" for name, version in machine.versions.items() if version)
        yield from _triton(machine)
        yield from _hardware(machine)
        yield (
            True,
            f"results will be labelled {target.arch}, {target.evidence}, with the formats of {target.formats}",
        )
        yield from ((True, remark) for remark in target.remarks)
        kernels = planner.kernels(spec, ops)
    with closing(Checker(machine, conditions)) as checker:
        for op, kernel in kernels.items():
            result = checker.check(kernel, case_type(op)())
            yield (
                result.status is Status.PASSED,
                f"{kernel.name} on the default case: {result.status} {result.message}",
            )


def _triton(machine: Machine) -> Iterator[Line]:
    if machine.versions["triton"] is None:
        yield (
            False,
            "Triton is not installed. GPU builds of torch bring it; otherwise install the extra `triton`",
        )
    if len(found := triton_distributions()) > 1:
        yield (
            False,
            f"{' and '.join(found)} overwrite each other. Remove them all, then install only torch's own",
        )


def _hardware(machine: Machine) -> Iterator[Line]:
    yield (
        True,
        f"{machine.cores} cores and {machine.memory / GIB:.0f} GiB; -n auto means {worker_count(machine)} workers",
    )
    for gpu in machine.gpus:
        yield (
            True,
            f"GPU {gpu.selector}: {gpu.name}, {gpu.arch}, {gpu.compute_units} CUs, {gpu.memory / GIB:.0f} GiB",
        )
    if machine.gpus:
        return
    settings = [f"{name}={os.environ[name]!r}" for name in _VISIBILITY if name in os.environ]
    yield (
        True,
        "no GPU, so kernels run in Triton's interpreter" + (f" ({', '.join(settings)})" if settings else ""),
    )
    for node, (vendor, runtime) in _DRIVERS.items():
        if Path(node).exists() and not settings:
            if not machine.versions[runtime]:
                why = f"this torch was built without {runtime.upper()}"
            else:
                why = "check the driver's version" if os.access(node, os.R_OK | os.W_OK) else f"you may not open {node}"
            yield False, f"there is {vendor} driver, but torch sees no GPU: {why}"
