"""How one device's matrix cores were found to accumulate, and the file that keeps it."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from moeverify.architectures import FP32_FRACTION_BITS, Accumulator, architecture
from moeverify.records.stored import opening, restored, versioned_json, versioned_text

FORMAT_VERSION = 1
# The operand types whose instructions may keep fewer bits than the rest.
FP8_OPERANDS = ("fp8", "mxfp8 x mxfp4")


@dataclass(frozen=True)
class Measurement:
    # How many bits below the largest term's leading bit a term may lie and still count.
    kept_bits: int
    # How the sum is rounded to fp32, or to `kept_bits` if that is fewer.
    rounding: str
    # Fraction bits of an operand that reach the product, for fp32 operands.
    operand_bits: int | None
    # By length of sum, the largest error on normal and on positive data, in units of 2**-24 * sum |a b|.
    errors: dict[str, list[float]]

    def __post_init__(self) -> None:
        if not 1 <= self.kept_bits <= 64:
            raise ValueError("kept_bits must be from 1 to 64")

    @property
    def is_ieee(self) -> bool:
        """A chain of fp32 additions, which every model allows for."""
        return self.kept_bits == FP32_FRACTION_BITS and self.rounding == "nearest"


@dataclass(frozen=True)
class Calibration:
    arch: str
    device: str
    versions: dict[str, str | None]
    measurements: dict[str, Measurement]

    def __post_init__(self) -> None:
        architecture(self.arch)
        if len({name in FP8_OPERANDS for name in self.measurements}) < 2:
            raise ValueError("it needs a measurement with FP8 operands, and one with others")

    @property
    def accumulator(self) -> Accumulator:
        model = architecture(self.arch).accumulator

        def fewest_bits(fp8: bool) -> int:
            found = [m for name, m in self.measurements.items() if (name in FP8_OPERANDS) == fp8]
            return min(FP32_FRACTION_BITS + 2 if m.is_ieee else m.kept_bits for m in found)

        # The group's size is not measured, and the table's is the smallest known.
        return replace(model, source="measured", kept_bits=fewest_bits(False), fp8_kept_bits=fewest_bits(True))

    @property
    def shortfalls(self) -> list[str]:
        """The ways in which the device is worse than the built-in model of its architecture."""
        model = architecture(self.arch)
        found = []
        for name, measured in self.measurements.items():
            bits = model.accumulator.fp8_kept_bits if name in FP8_OPERANDS else model.accumulator.kept_bits
            if measured.kept_bits < bits and not measured.is_ieee:
                found.append(f"{name} sums keep {measured.kept_bits} bits, not {bits}")
            operand_bits = 10 if model.tf32_by_default else FP32_FRACTION_BITS
            if measured.operand_bits is not None and measured.operand_bits < operand_bits:
                found.append(f"{name} operands keep {measured.operand_bits} fraction bits, not {operand_bits}")
        return found

    def to_text(self) -> str:
        return versioned_text(asdict(self), FORMAT_VERSION)


def load_calibration(path: Path) -> Calibration:
    with opening(path):
        return restored(Calibration, versioned_json(path, path.read_bytes(), FORMAT_VERSION))
