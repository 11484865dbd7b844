"""A calibration, as plain lines."""

from collections.abc import Iterator

from moeverify.architectures import architecture
from moeverify.reports.failures import table_lines
from moeverify.reports.table import Table
from moeverify.results.calibration import Calibration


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
