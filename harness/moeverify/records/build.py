"""What one launch needs of an architecture. It was compiled for it, and never run."""

from dataclasses import dataclass, field
from enum import StrEnum


class Flag(StrEnum):
    FAILED = "does not build"
    OVER_LDS = "exceeds LDS"
    SPILLS = "spills"
    NO_MATRIX = "no matrix instructions"
    # A block-scaled product goes through a wider type, although the architecture has an instruction for it.
    UPCAST = "scaled product is upcast"


@dataclass(frozen=True)
class Build:
    """A launch is told from the others of its result by `key`. The figures are None if it did not build."""

    # Of the Triton function.
    name: str
    # Its compile-time arguments and launch options.
    config: str
    # The kernel's declared config that led to it, as JSON.
    declared_config: str | None = None
    # Whether the operands' storage exceeded 2 GiB. On AMD that rules out buffer instructions.
    over_2gib: bool = False
    # Whether it is one of several configs of `triton.autotune`.
    is_autotuned: bool = False
    # How often each occurs in the code.
    matrix_instructions: dict[str, int] = field(default_factory=dict)
    # For each thread: vector registers, accumulators included; how many are spilled; bytes of scratch.
    registers: int | None = None
    spills: int | None = None
    scratch: int | None = None
    # In bytes for each workgroup. The limit is None on an unknown architecture.
    lds: int | None = None
    lds_limit: int | None = None
    # Waves on each SIMD, or warps on each quarter of an SM, as registers and LDS allow.
    occupancy: float | None = None
    # Values of Flag.
    flags: list[str] = field(default_factory=list)
    # The compiler's, if it did not build.
    error: str | None = None

    @property
    def key(self) -> tuple[str, str, str, bool]:
        return self.name, self.config, self.declared_config or "", self.over_2gib

    @property
    def is_usable(self) -> bool:
        return not {Flag.FAILED, Flag.OVER_LDS} & set(self.flags)
