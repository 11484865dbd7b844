"""The worker's side of a calibration."""

from contextlib import closing
from dataclasses import dataclass, replace

from moeverify.errors import UsageError
from moeverify.execution.checker import Checker
from moeverify.execution.conditions import Conditions
from moeverify.execution.requests import Request
from moeverify.execution.sandbox import Death
from moeverify.results.calibration import Calibration, Measurement
from moeverify.results.machine import Machine


@dataclass(frozen=True)
class Calibrate(Request[dict[str, Measurement]]):
    """The measurements, by operand type."""

    served_by = "moeverify.calibrating.products:measure_all"

    arch: str
    device: str


def calibrate_gpu(machine: Machine) -> Calibration:
    if not machine.gpus:
        raise UsageError("calibrate needs a GPU: the interpreter has no matrix cores. Try `moeverify doctor`")
    gpu = machine.gpus[0]
    with closing(Checker(replace(machine, gpus=[gpu]), Conditions())) as checker, checker.reserved(0):
        try:
            found = checker.sandbox.run(Calibrate(gpu.arch, "cuda"))
        except Death as death:
            raise UsageError(f"the measuring kernels failed:\n{death.output[-2000:]}") from None
    return Calibration(gpu.arch, gpu.name, machine.versions, found)
