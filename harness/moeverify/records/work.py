"""What a simulated call did, counted exactly. A count is no time: the simulator has neither caches nor a clock."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class LaunchCounts:
    """An instruction counts once for each wave that executes it, and a byte once for each lane that moves it."""

    # Of the Triton function.
    name: str
    matrix_instructions: int
    matrix_flops: int
    vector_instructions: int
    scalar_instructions: int
    lds_instructions: int
    memory_instructions: int
    bytes_read: int
    bytes_written: int
    scratch_bytes: int


COUNTERS = tuple(item.name for item in fields(LaunchCounts))[1:]


@dataclass(frozen=True)
class Work:
    launches: list[LaunchCounts]
    # What the case needs: the arithmetic of its products, and each operand and the output moved once.
    needed_flops: int
    least_bytes: int
    # The kernel's declared config, as JSON.
    config: str | None = None

    def total(self, counter: str) -> int:
        return sum(getattr(launch, counter) for launch in self.launches)

    @property
    def global_bytes(self) -> int:
        return self.total("bytes_read") + self.total("bytes_written")

    @property
    def needed_share(self) -> float | None:
        """Of the matrix instructions' arithmetic. The rest went into padding."""
        return self.needed_flops / flops if (flops := self.total("matrix_flops")) else None

    @property
    def traffic_ratio(self) -> float | None:
        return self.global_bytes / self.least_bytes if self.least_bytes else None
