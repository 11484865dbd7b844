"""The worker's side of a calibration, and what it found as plain lines."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from moeverify.architectures import architecture
from moeverify.child.requests import Request
from moeverify.child.sandbox import Death
from moeverify.child.target import Conditions
from moeverify.errors import UsageError
from moeverify.records.calibration import Calibration, Measurement
from moeverify.records.machine import Machine
from moeverify.reports.failures import table_lines
from moeverify.reports.figures import Table
from moeverify.runner.checker import Checker


@dataclass(frozen=True)
class Calibrate(Request[dict[str, Measurement]]):
    """The measurements, by operand type."""

    served_by = "moeverify.calibrate.products:measure_all"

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


def calibration_lines(calibration: Calibration) -> Iterator[str]:
    depths = list(next(iter(calibration.measurements.values())).errors)
    rows = []
    for name, found in calibration.measurements.items():
        errors = (", ".join(f"{error:g}" for error in found.errors[depth]) for depth in depths)
        rows.append((name, str(found.kept_bits), found.rounding, str(found.operand_bits or "all"), *errors))
    columns = ("operands", "bits kept", "rounding", "operand bits", *(f"error at K={depth}" for depth in depths))
    yield f"{calibration.device} ({calibration.arch})"
    yield from table_lines(
        Table("", columns, rows, "Errors are the largest on normal and on positive data, in 2**-24 * sum |a b|.")
    )
    model = f"the {architecture(calibration.arch).accumulator.source} model of {calibration.arch}"
    if calibration.shortfalls:
        yield f"This device is WORSE than {model}: {'; '.join(calibration.shortfalls)}."
    else:
        yield f"This device is within {model}."
