"""All that differs between architectures, in one table."""

import re
from dataclasses import dataclass

from moeverify.errors import unknown

DEFAULT_INTERPRETED = "gfx950"
FP32_FRACTION_BITS = 23
KIB = 1 << 10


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
class Card:
    """A card, by the end of the name that it reports, and its maker's dense peaks."""

    name: str
    compute_units: int
    bf16_tflops: float
    fp8_tflops: float
    gigabytes_per_second: float

    def __str__(self) -> str:
        rates = f"bf16 {self.bf16_tflops:.0f} TFLOP/s, FP8 {self.fp8_tflops:.0f} TFLOP/s"
        return f"{rates}, memory {self.gigabytes_per_second:.0f} GB/s"


@dataclass(frozen=True)
class Architecture:
    name: str
    fp8: str
    tf32_by_default: bool
    accumulator: Accumulator
    # The most bytes of LDS, or shared memory, that a workgroup may have, and how many the driver adds to each.
    lds: int | None = None
    reserved_lds: int = 0
    # What else limits occupancy, where the compiler does not allow for it: waves on a SIMD, workgroups on a CU.
    most_waves: int | None = None
    most_workgroups: int | None = None
    # Whether a matrix instruction takes MX blocks with their scales. Without one, A8W4 runs at bf16's peak.
    has_scaled_matrix: bool = False
    products: tuple[Card, ...] = ()
    known: bool = True

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def wave_size(self) -> int:
        return 64 if self.name.startswith("gfx9") else 32

    @property
    def assumptions(self) -> list[str]:
        if self.known:
            return []
        return [f"{self.name} is not in moeverify's table; its FP8 type is assumed to be {self.fp8}."]

    def product(self, device_name: str, compute_units: int) -> Card | None:
        """A partition of a card has the card's name, but not its peaks. A whole card may be a virtual function."""
        name = re.sub(r"( OAM| VF)+$", "", device_name)
        matches = (p for p in self.products if name.endswith(p.name) and p.compute_units == compute_units)
        return next(matches, None)


# The published accumulators are from MMA-Sim (arXiv 2511.10909), with the smallest group of any operand type.
ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture(
            "gfx942",
            "float8_e4m3fnuz",
            tf32_by_default=True,
            accumulator=Accumulator("published", 4, 24, 24),
            lds=64 * KIB,
            products=(Card("MI300X", 304, 1307.4, 2614.9, 5300), Card("MI325X", 304, 1307.4, 2614.9, 6000)),
        ),
        Architecture(
            "gfx950",
            "float8_e4m3fn",
            tf32_by_default=False,
            accumulator=ASSUMED,
            lds=160 * KIB,
            has_scaled_matrix=True,
            products=(Card("MI355X", 256, 2500, 5000, 8000), Card("MI350X", 256, 2300, 4600, 8000)),
        ),
        Architecture(
            "gfx1250",
            "float8_e4m3fn",
            tf32_by_default=False,
            accumulator=ASSUMED,
            lds=320 * KIB,
            has_scaled_matrix=True,
        ),
        Architecture(
            "sm_90",
            "float8_e4m3fn",
            tf32_by_default=True,
            accumulator=Accumulator("published", 8, 25, 13),
            lds=227 * KIB,
            reserved_lds=KIB,
            most_waves=16,
            most_workgroups=32,
            products=(Card("H100 80GB HBM3", 132, 989.4, 1978.9, 3350), Card("H200", 132, 989.4, 1978.9, 4800)),
        ),
    )
}


def architecture(name: str) -> Architecture:
    """The table's entry or, for another well-formed name, assumptions that are labelled as such."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    if not re.fullmatch(r"gfx[0-9]{1,2}[0-9a-f]{2}|sm_[0-9]{2,3}", name):
        raise unknown("architecture", name, ARCHITECTURES)
    return Architecture(name, "float8_e4m3fn", name.startswith("sm_"), ASSUMED, known=False)
