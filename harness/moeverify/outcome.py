"""How a case can end, how accurate its output was, and the causes that an explanation can name."""

from dataclasses import dataclass, fields
from enum import StrEnum

# An interpreted case that is unsupported with these words in its message would have had a verdict on a GPU.
NEEDS_GPU = "needs a GPU"
# The interpreter begins so when it refuses a launch for its size.
TOO_LARGE = "a launch of over"
# A note that begins so goes on with the declared config.
REFUSING_CONFIG = "The case was refused by config "
# Stands where a status would, for a case that has no result.
NOT_RUN = "not run"


class Status(StrEnum):
    PASSED = "passed"
    MISMATCH = "mismatch"
    MEMORY = "memory"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    ERROR = "error"
    UNSUPPORTED = "unsupported"
    INVALID = "invalid"

    @property
    def is_failure(self) -> bool:
        """Whether the kernel is at fault."""
        return self not in (Status.PASSED, Status.UNSUPPORTED, Status.INVALID)


class Finding(Exception):
    """Ends a case with this status. `call` says which of its calls showed it."""

    def __init__(self, status: Status, message: str, call: str = "", traceback: str = "") -> None:
        super().__init__(message)
        self.status, self.message, self.call, self.traceback = status, message, call, traceback


@dataclass(frozen=True)
class Accuracy:
    """The shares are errors divided by their limits."""

    elements: int
    wrong: int
    bound_share: float
    rms_share: float
    bias_share: float
    relative_l2: float
    # For an op that quantises on its way: the relative L2 by which that alone moves the reference.
    quantization_loss: float | None = None

    def worse(self, other: "Accuracy | None") -> "Accuracy":
        if other is None:
            return self
        pairs = ((getattr(self, item.name), getattr(other, item.name)) for item in fields(self))
        return Accuracy(*(theirs if mine is None else max(mine, theirs or mine) for mine, theirs in pairs))


class Cause(StrEnum):
    GATES_IGNORED = "gates ignored"
    GATES_TWICE = "gates applied twice"
    WRONG_GATES = "wrong gates"
    ROUTES_LOST = "routes lost"
    DROPPED_ROUTES_USED = "dropped routes used"
    PADDING_SUMMED = "padding summed"
    OTHER_BLOCKS_SUMMED = "other blocks summed"
    K_TAIL = "K tail dropped"
    CONSTANT_FACTOR = "constant factor"
    WRONG_EXPERT = "wrong expert"
    WRONG_SCALES = "wrong scales"
    WRONG_ZERO_POINTS = "wrong zero points"
    WRONG_ELEMENTS = "wrong element type"
    WRONG_ROWS = "wrong rows"
    SWAPPED_NIBBLES = "swapped nibbles"
    GATE_AND_UP = "gate and up mixed up"
    WRONG_BIAS = "wrong bias"
    OPTION_IGNORED = "option ignored"
    WRONG_ACTIVATION = "wrong activation"
    WRONG_DERIVATIVE = "wrong derivative"
    WRONG_SCORES = "wrong scores"
    WRONG_GROUPS = "wrong groups"
    WRONG_ORDER = "wrong order"
    WRONG_PADDING = "wrong padding"
    SCALE_RULE = "wrong scale rule"
    SPECIAL_VALUES = "special values"
    TRUNCATION = "truncation"
    TIES_AWAY = "ties rounded away"
    NARROW_INTERMEDIATE = "narrow intermediate"
    NARROW_ACCUMULATION = "narrow accumulation"
    UNWRITTEN = "unwritten output"
    ADDEND_LOST = "addend lost"
    STRIDES_IGNORED = "strides ignored"
    STALE_INPUT = "stale input"
    READS_POISON = "reads poison"
