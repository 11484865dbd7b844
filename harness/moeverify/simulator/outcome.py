"""How a simulated launch can end, and what is counted on the way."""

from dataclasses import dataclass, field


class Unsupported(Exception):
    """The code needs something that the simulator does not have, so there is no verdict."""


class Fault(Exception):
    """The code did something with memory that is wrong whatever it computes."""


class Trap(Exception):
    """The code stopped itself, as a failed assertion does."""


@dataclass
class Counters:
    """An instruction counts once for each wave that executes it, and a byte once for each lane that moves it."""

    matrix_instructions: int = 0
    matrix_flops: int = 0
    vector_instructions: int = 0
    scalar_instructions: int = 0
    lds_instructions: int = 0
    memory_instructions: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    scratch_bytes: int = 0


@dataclass
class Outcome:
    counters: Counters = field(default_factory=Counters)
    # An ordered set. Each gave poison or zeros, so it explains a wrong output, but it need not lead to one.
    hazards: dict[str, None] = field(default_factory=dict)
