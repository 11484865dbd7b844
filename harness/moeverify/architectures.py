"""All that differs between architectures, in one table."""

import re
from dataclasses import dataclass

from moeverify.errors import unknown

DEFAULT_INTERPRETED = "gfx950"
FP32_FRACTION_BITS = 23


@dataclass(frozen=True)
class Accumulator:
    """How a device sums products.

    A matrix core adds `group` products to the running sum at once. It first cuts each to `kept_bits`
    bits below the largest one's leading bit, or `fp8_kept_bits` for FP8 operands. A group of 1 is IEEE.
    """

    source: str
    group: int
    kept_bits: int
    fp8_kept_bits: int


IEEE = Accumulator("IEEE fp32", 1, FP32_FRACTION_BITS, FP32_FRACTION_BITS)
# The worst of each figure that is published for any architecture.
ASSUMED = Accumulator("assumed", 4, 24, 13)


@dataclass(frozen=True)
class Architecture:
    name: str
    fp8: str
    tf32_by_default: bool
    accumulator: Accumulator
    known: bool = True


# The published accumulators are from MMA-Sim (arXiv 2511.10909), with the smallest group of any operand type.
ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture("gfx942", "float8_e4m3fnuz", True, Accumulator("published", 4, 24, 24)),
        Architecture("gfx950", "float8_e4m3fn", False, ASSUMED),
        Architecture("gfx1250", "float8_e4m3fn", False, ASSUMED),
        Architecture("sm_90", "float8_e4m3fn", True, Accumulator("published", 8, 25, 13)),
    )
}


def architecture(name: str) -> Architecture:
    """The table's entry or, for another well-formed name, assumptions that are labelled as such."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    if not re.fullmatch(r"gfx[0-9]{1,2}[0-9a-f]{2}|sm_[0-9]{2,3}", name):
        raise unknown("architecture", name, ARCHITECTURES)
    return Architecture(name, "float8_e4m3fn", name.startswith("sm_"), ASSUMED, known=False)
