"""What was measured of a kernel's speed, and of the device's."""

import math
from dataclasses import dataclass, field

GRAPH, EAGER = "graph", "eager"


@dataclass(frozen=True)
class Ceilings:
    """The best that PyTorch reached on the device. The FP8 rate is None where it has no such product."""

    bf16_tflops: float
    fp8_tflops: float | None
    gigabytes_per_second: float

    def __post_init__(self) -> None:
        _require_positive(self.bf16_tflops, self.fp8_tflops, self.gigabytes_per_second)

    def floor(self, flops: int, useful_bytes: int, is_fp8: bool) -> tuple[float, str]:
        """The roofline's time in microseconds, and which ceiling sets it."""
        tflops = self.fp8_tflops if is_fp8 and self.fp8_tflops else self.bf16_tflops
        return max((useful_bytes / self.gigabytes_per_second / 1e3, "memory"), (flops / tflops / 1e6, "compute"))

    def __str__(self) -> str:
        fp8 = f"{self.fp8_tflops:.0f} TFLOP/s" if self.fp8_tflops else "none"
        return f"bf16 {self.bf16_tflops:.0f} TFLOP/s, FP8 {fp8}, copy {self.gigabytes_per_second:.0f} GB/s"


@dataclass(frozen=True)
class Timing:
    """Times are in microseconds. `microseconds` is the median of the rounds' medians."""

    microseconds: float
    flops: int
    baseline: str
    baseline_microseconds: float | None
    # The median's 95% confidence interval.
    interval: list[float] = field(default_factory=list)
    is_stable: bool = False
    # The raw samples. Round i of each kernel on a case, and of its baseline, ran at the same time.
    rounds: list[list[float]] = field(default_factory=list)
    baseline_rounds: list[list[float]] = field(default_factory=list)
    method: str = EAGER
    baseline_method: str = EAGER
    useful_bytes: int = 0
    floor_microseconds: float | None = None
    limited_by: str | None = None
    # As JSON, if the kernel was given one.
    config: str | None = None
    # Whether the kernel's declared preparation, and the finishing of its output, were left out.
    is_launch_only: bool = False

    def __post_init__(self) -> None:
        rounds = [*self.rounds, *self.baseline_rounds]
        if not all(rounds) or len(self.interval) not in (0, 2):
            raise ValueError("a round needs a sample, and an interval two ends")
        _require_positive(self.microseconds, self.baseline_microseconds, *map(min, rounds))

    @property
    def tflops(self) -> float:
        return self.flops / self.microseconds / 1e6

    @property
    def gigabytes_per_second(self) -> float:
        return self.useful_bytes / self.microseconds / 1e3

    @property
    def roofline_share(self) -> float | None:
        return None if self.floor_microseconds is None else self.floor_microseconds / self.microseconds


def _require_positive(*figures: float | None) -> None:
    if not all(0 < figure < math.inf for figure in figures if figure is not None):
        raise ValueError("times and rates must be positive")
