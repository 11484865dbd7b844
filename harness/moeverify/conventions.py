"""The choices on which sound kernels differ. A kernel declares its own, and is then judged by them alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

from moeverify.errors import UsageError, unknown

SCALE_RULES = ("round_up", "round_down", "even", "ceil", "floor")

# Which of them an op has.
OF_OUTPUTS = ("out_holds", "out_dtype", "promises")
OF_ROUTING = ("index_dtype", "needs_all_routes", "sorted_operands")
OF_TOKEN_SUMS = ("leaves_unwritten",)
OF_EPILOGUES = ("bias_at",)
OF_ACTIVATIONS = ("gate_at", "gate_and_up", "rounds_before_activation")
OF_QUANTIZERS = ("scales_follow", "scale_floor", "fp8_largest", "ties")

_PROMISES = ("one_rounding", "fp32_sums")
_CHOICES = {
    "out_holds": (None, "junk", "zeros", "addend"),
    "out_dtype": (None, "fp32", "input"),
    "index_dtype": ("int32", "int64"),
    "needs_all_routes": (False, True),
    "leaves_unwritten": (False, True),
    "bias_at": (None, "before_gate", "after_gate"),
    "gate_at": ("before_activation", "after_activation"),
    "gate_and_up": ("halves", "alternating"),
    "rounds_before_activation": (False, True),
    "scales_follow": (None, *SCALE_RULES),
    "ties": ("even", "away"),
    "dropped_routes": ("left_out", "first"),
    "rounds_scores": (False, True),
    "group_score": (None, "max", "top2"),
}


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """`moeverify.kernel` says what each means. None stands for the op's own."""

    out_holds: str | None = None
    out_dtype: str | None = None
    promises: Sequence[str] = ()
    index_dtype: str = "int32"
    needs_all_routes: bool = False
    sorted_operands: Sequence[str] = ()
    leaves_unwritten: bool = False
    bias_at: str | None = None
    gate_at: str = "before_activation"
    gate_and_up: str = "halves"
    rounds_before_activation: bool = False
    scales_follow: str | None = None
    scale_floor: float = 0.0
    fp8_largest: float | None = None
    ties: str = "even"
    dropped_routes: str = "left_out"
    rounds_scores: bool = False
    group_score: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(f"value of {name}", str(getattr(self, name)), (str(c) for c in choices if c is not None))
        for name in ("promises", "sorted_operands"):
            if not isinstance(getattr(self, name), list | tuple):
                raise UsageError(f"{name} must be a list, not {getattr(self, name)!r}")
        for promise in self.promises:
            if promise not in _PROMISES:
                raise unknown("entry of promises", str(promise), _PROMISES)
        for name in ("scale_floor", "fp8_largest"):
            value = getattr(self, name)
            if value != getattr(Conventions, name) and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise UsageError(f"{name} must be a positive number, not {value!r}")

    @property
    def rounds_once(self) -> bool:
        return "one_rounding" in self.promises

    @property
    def departures(self) -> dict[str, object]:
        """Those that are not the defaults."""
        stated = {item.name: getattr(self, item.name) for item in fields(Conventions)}
        return {name: value for name, value in stated.items() if value and value != getattr(Conventions, name)}


def as_declared(**stated: object) -> str:
    return ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in stated.items())


def with_advice(fault: str, **stated: object) -> str:
    """The description of a cause that may be a convention."""
    return f"{fault}. A kernel that does that on purpose can declare {as_declared(**stated)}"
