"""What a kernel may state about itself."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal, TypeVar, overload

from moeverify.conventions import Conventions
from moeverify.errors import UsageError, unknown
from moeverify.formats import operand_format

OPT_INS = ("large_ids", "duplicate_ids", "nan_under_zero_gate", "scale_extremes")

_GATE_AND_UP = ("gate_up_tiles", "gate_up_rows")
# For each kind of operand, the steps from logical order to a storage order.
_LAYOUTS = {
    "w": (*_GATE_AND_UP, "shuffled", "column_major", "int32_nibbles"),
    "w_scale": (*_GATE_AND_UP, "shuffled", "cdna4", "gfx1250", "column_major"),
    "w_zero": (*_GATE_AND_UP, "packed_rows", "column_major"),
    "a_scale": ("tiled", "column_major"),
    "bias": _GATE_AND_UP,
    **dict.fromkeys(("grad", "grad_scale", "input", "input_scale", "weight", "weight_scale"), ("column_major",)),
}

# A plain dict under this name, so that a kernel can declare itself without importing moeverify.
_ATTRIBUTE = "moeverify"

Function = TypeVar("Function", bound=Callable[..., Any])
Candidates = Sequence[object] | Callable[[Any], Iterable[object]]


@dataclass(frozen=True)
class Declaration(Conventions):
    op: str | None = None
    accumulate: str = "fp32"
    extra_roundings: int = 0
    deterministic: bool = False
    accepts: Sequence[str] = ()
    supports: Callable[[Any], bool] | None = None
    configs: Sequence[object] = ()
    candidates: Candidates = ()
    layouts: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    note: str = ""
    prepare: Callable[..., Any] | None = None
    operand_formats: Sequence[Sequence[str]] = ()
    pinned: Mapping[str, Any] = field(default_factory=dict)
    refuses_with: Sequence[type[Exception]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.op, str | None):
            raise UsageError(f"op must be the name of an op, not {self.op!r}")
        if self.accumulate not in ("fp32", "output"):
            raise unknown("value of accumulate", str(self.accumulate), ("fp32", "output"))
        if not isinstance(self.extra_roundings, int) or self.extra_roundings < 0:
            raise UsageError(f"extra_roundings must be a count, not {self.extra_roundings!r}")
        if self.supports is not None and not callable(self.supports):
            raise UsageError("supports must be a function from a case to a bool")
        if self.prepare is not None and not callable(self.prepare):
            raise UsageError("prepare must be a function from the kernel's arguments to (launch, finish)")
        for name in ("accepts", "configs", "operand_formats", "refuses_with"):
            if not isinstance(getattr(self, name), list | tuple):
                raise UsageError(f"{name} must be a list, not {getattr(self, name)!r}")
        if not (callable(self.candidates) or isinstance(self.candidates, list | tuple)):
            raise UsageError(f"candidates must be a list, or a function from a case to one, not {self.candidates!r}")
        for name in self.accepts:
            if name not in OPT_INS:
                raise unknown("entry of accepts", str(name), OPT_INS)
        for pair in self.operand_formats:
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise UsageError(f"an entry of operand_formats must be a pair of formats, not {pair!r}")
            for name in pair:
                operand_format(str(name))
        for kind in self.refuses_with:
            # A GPU's faults and a compiler's are raised as these.
            if not (isinstance(kind, type) and issubclass(kind, Exception)) or issubclass(RuntimeError, kind):
                raise UsageError(f"refuses_with must list exceptions narrower than RuntimeError, not {kind!r}")
        if not isinstance(self.pinned, Mapping) or not all(
            values and all(isinstance(value, str | int | float | None) for value in values)
            for values in self.pinned_values.values()
        ):
            raise UsageError(f"pinned must map fields to a value or a list of values, not {self.pinned!r}")
        if self.rounds_once and (self.is_relaxed or self.rounds_before_activation):
            raise UsageError('a kernel that promises "one_rounding" cannot declare more roundings')
        self._check_layouts()

    def _check_layouts(self) -> None:
        if not isinstance(self.layouts, Mapping) or not all(
            isinstance(v, str | list | tuple) for v in self.layouts.values()
        ):
            raise UsageError(f"layouts must map operands to a layout or a list of them, not {self.layouts!r}")
        for name, steps in self.steps.items():
            # The layer's weights are numbered.
            if (known := _LAYOUTS.get(re.sub("[12]", "", str(name), count=1))) is None:
                raise unknown("operand in layouts", str(name), _LAYOUTS)
            for step in steps:
                if step not in known:
                    raise unknown(f"layout of {name}", str(step), known)

    @property
    def steps(self) -> dict[str, Sequence[str]]:
        """For each preshuffled operand, what is done to it, in order."""
        return {name: [steps] if isinstance(steps, str) else steps for name, steps in self.layouts.items()}

    @property
    def pinned_values(self) -> dict[str, list[Any]]:
        return {name: list(v) if isinstance(v, list | tuple) else [v] for name, v in self.pinned.items()}

    @property
    def is_relaxed(self) -> bool:
        return self.accumulate == "output" or self.extra_roundings > 0

    @property
    def conventions(self) -> Conventions:
        return Conventions(**{item.name: getattr(self, item.name) for item in fields(Conventions)})

    @staticmethod
    def of(function: object) -> "Declaration":
        stated = _stated(function)
        known = [item.name for item in fields(Declaration)]
        for name in stated:
            if name not in known:
                raise unknown("declaration", str(name), known)
        return Declaration(**stated)


def _stated(function: object) -> Mapping[str, Any]:
    """The outermost declaration, on the callable itself or on what it calls with its own arguments."""
    stated = getattr(function, _ATTRIBUTE, None)
    if not isinstance(stated, Mapping | None):
        raise UsageError(f"a kernel's attribute `{_ATTRIBUTE}` must be a dict of declarations, not {stated!r}")
    if stated is None:
        stated = _stated(inner) if (inner := _inner(function)) else {}
    # A config that is bound is the one that ships, so no other may take its place.
    if (
        isinstance(function, partial)
        and "config" in function.keywords
        and stated.get("configs") == _stated(function.func).get("configs")
    ):
        return {name: value for name, value in stated.items() if name not in ("configs", "candidates")}
    return stated


def _inner(function: object) -> object:
    if isinstance(function, partial):
        return function.func
    method = type(function).__call__ if callable(function) else None
    return getattr(function, "__wrapped__", None) or (method if inspect.isfunction(method) else None)


@overload
def kernel(op: Function, **stated: Any) -> Function: ...


@overload
def kernel(
    op: str | None = None,
    *,
    accumulate: Literal["fp32", "output"] = "fp32",
    extra_roundings: int = 0,
    deterministic: bool = False,
    accepts: Sequence[str] = (),
    supports: Callable[[Any], bool] | None = None,
    configs: Sequence[object] = (),
    candidates: Candidates = (),
    layouts: Mapping[str, str | Sequence[str]] = ...,
    note: str = "",
    prepare: Callable[..., tuple[Callable[[], Any], Callable[[Any], Any]]] | None = None,
    operand_formats: Sequence[tuple[str, str]] = (),
    pinned: Mapping[str, Any] = ...,
    refuses_with: Sequence[type[Exception]] = (),
    out_holds: Literal["junk", "zeros", "addend"] = "junk",
    out_dtype: Literal["fp32", "input"] | None = None,
    index_dtype: Literal["int32", "int64"] = "int32",
    needs_all_routes: bool = False,
    sorted_operands: Sequence[str] = (),
    promises: Sequence[Literal["one_rounding", "fp32_sums"]] = (),
    leaves_unwritten: bool = False,
    bias_at: Literal["before_gate", "after_gate"] | None = None,
    gate_at: Literal["before_activation", "after_activation"] = "before_activation",
    gate_and_up: Literal["halves", "alternating"] = "halves",
    rounds_before_activation: bool = False,
    scales_follow: Literal["round_up", "round_down", "even", "ceil", "floor"] | None = None,
    scale_floor: float = 0.0,
    fp8_largest: float | None = None,
    ties: Literal["even", "away"] = "even",
    dropped_routes: Literal["left_out", "first"] = "left_out",
    rounds_scores: bool = False,
    group_score: Literal["max", "top2"] | None = None,
) -> Callable[[Function], Function]: ...


def kernel(op: Any = None, **stated: Any) -> Any:
    """Declare what a kernel computes and how. The function itself is returned, unwrapped.

    op: such as "wgrad", "stage1" or "stage2".
    accumulate: "output" if partial sums are rounded to the output dtype and added in it.
    extra_roundings: how many more times than by default a product is rounded to the output dtype.
    deterministic: repeated calls give the same bits on any data.
    accepts: harsher inputs to be tested on, from "large_ids", "duplicate_ids", "nan_under_zero_gate"
        and "scale_extremes".
    supports: given a case, whether to run it. The others are reported as unsupported.
    configs: each is passed in turn as the argument `config`.
    candidates: what `moeverify tune` searches in place of `configs`: a list of configs that JSON can hold, or a
        function from a case to such a list. No other command uses them.
    layouts: the storage order of operands that are not in logical order, such as {"w": "shuffled"}.
    note: a sentence for every report on this kernel.
    prepare: for `bench` and `tune`, a function that takes the kernel's arguments and returns (launch, finish).
        Only `launch()` is timed, and `finish(launch())` must be what the kernel returns.
    operand_formats: pairs such as ("fp8.1x128", "fp8.128x128"), for activations and weights. Each gets a whole suite.
    pinned: fields of a case that keep one value, or one of a list, in every suite, such as {"activation": "swiglu"}.
    refuses_with: exceptions besides NotImplementedError by which its launcher refuses a case, such as AssertionError.
    out_holds: what the argument `out` holds on entry. To an "addend" the result is added.
    out_dtype: "fp32" if the result is in that, whatever the operands are in. "input" if gates or their gradient
        are in the operands' dtype, and not in fp32.
    index_dtype: that of the ids, counts and offsets which it takes.
    needs_all_routes: it cannot be given a dropped route, so its groups always fill their rows.
    sorted_operands: those that come with a row for each sorted row, although it gathers the others itself.
    promises: tighter numerics than the default. "one_rounding" rounds no weight, gated operand or route to 16 bits,
        and "fp32_sums" uses neither TF32 nor the narrow accumulator of FP8 instructions.
    leaves_unwritten: it need not write the row of a token that has no route.
    bias_at: whether the bias is added before or after the routing gate multiplies the product.
    gate_at: whether stage 1 applies the routing gate before or after its activation.
    gate_and_up: whether those rows of the weights come in two halves, or alternate.
    rounds_before_activation: the pre-activation may be rounded to the activations' 16-bit dtype.
    scales_follow: the rule by which its quantiser chooses a scale that is a power of two.
    scale_floor: its quantiser takes a block's largest magnitude to be at least this.
    fp8_largest: its quantiser scales for this largest value, and not the format's own.
    ties: how its quantiser rounds an element that lies midway.
    dropped_routes: "first" if `align` puts them in leading blocks of expert -1.
    rounds_scores: a router may round its scores, its bias and their sums to the logits' dtype.
    group_score: whether a router ranks a group by its best score, or by the sum of its best two. By default it takes
        the best two if there is a bias.
    """
    function = op if callable(op) else None

    def declare(function: Function) -> Function:
        # Stacked declarations add up. A wrapper may compute otherwise, so it keeps only what adds checks.
        earlier = dict(_stated(function))
        if _inner(function):
            kept = ("configs", "candidates") if earlier and "config" in inspect.signature(function).parameters else ()
            earlier = {name: value for name, value in earlier.items() if name in kept}
        elif earlier.get("configs") and isinstance(stated.get("configs"), list | tuple):
            # Both declarations are on one function, and may go by two names.
            more = [config for config in earlier["configs"] if config not in stated["configs"]]
            stated["configs"] = [*stated["configs"], *more]
        named = {} if op is None or callable(op) else {"op": op}
        setattr(function, _ATTRIBUTE, {"op": None, **earlier, **named, **stated})
        Declaration.of(function)
        return function

    return declare if function is None else declare(function)
