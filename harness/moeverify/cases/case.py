"""A case: a frozen value whose id holds all that decides its inputs and calls."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Self, cast

from moeverify.cases.domains import DOMAIN, Choice, Domain, Integer, Size, around, every
from moeverify.declaration import OPT_INS
from moeverify.errors import UsageError, unknown

# Raise this when an existing id would get other inputs, and keep the old generator for the old ids.
GENERATOR = 1

EXACT_DATA = ("exact", "rounding", "constant")
SORT_BLOCKS = (16, 32, 64, 128)
STRIDED_LAYOUTS = ("offset", "padded", "odd", "stepped", "transposed", "permuted")
FAR_LAYOUTS = ("far", "far_transposed")
PROPERTIES = ("linear", "zero_padded", "permuted", "resorted")
GPU_SEQUENCES = ("stream", "graph")
# A process that has already served a larger case would hide what these look for.
FRESH_PROCESS_SEQUENCES = ("cold", "grow", "graph")
# How the sorted arrays that a kernel is given are made hostile.
SORTED_FIELDS = ("sentinel", "tail", "order")
PLAIN_ROUTING = ("topk_ids", "topk_weights", "top_k", "num_experts", "block_size_m")

_ROUTINGS = ("uniform", "skewed", "hot", "single", "empty", "balanced", "dropped")


@dataclass(frozen=True)
class Cost:
    flops: int
    operand_bytes: int
    output_bytes: int
    # The most that a reasonable kernel would allocate besides its output.
    scratch_bytes: int
    # Matrix steps with 64 x 64 tiles, which is what the interpreter's time follows.
    steps: int


def data_families(*more: str) -> Choice:
    crossed = ("exact", "rounding", "normal", "positive", "wide", *more)
    return Choice(choices=(*crossed, "constant"), levels=crossed, always_printed=True)


def routings(*more: str) -> Choice:
    crossed = (*_ROUTINGS, *more)
    return Choice(choices=(*crossed, "none", "ends"), levels=crossed, always_printed=True)


def call_sequences(*properties: str) -> Choice:
    return Choice(choices=("repeat", "refill", "configs", "cold", "grow", *GPU_SEQUENCES, *properties))


def strided_operands(*names: str) -> Choice:
    return Choice(choices=("all", *names, "topk_ids", "topk_weights"))


@dataclass(frozen=True, kw_only=True)
class Case:
    op: ClassVar[str]
    # The tensors that the op computes on, and the other arguments that are not fields or routing.
    operands: ClassVar[tuple[str, ...]]
    other_arguments: ClassVar[tuple[str, ...]]
    # The fields below that mean nothing to the op. They keep their defaults, and no id can hold them.
    lacks: ClassVar[tuple[str, ...]] = ()
    # The routing arguments that a kernel may name, if not all of them.
    routing_arguments: ClassVar[tuple[str, ...] | None] = None
    # Whether the result is judged by intervals, and not compared exactly.
    has_bounds: ClassVar[bool] = True
    # The fields that choose how a kernel is launched. A table's row sets only those that the kernel can be told.
    launch_fields: ClassVar[tuple[str, ...]] = ()
    # For an op that is no step of a `Layer`: the sizes, as in an id, at which it is timed, compiled and run nightly.
    production_shapes: ClassVar[tuple[str, ...]] = ()

    T: int = Size(least=0, most=(1 << 24) - 2, levels=(1, 19, 150), edges=(0, 1, 2, *around(16, 32, 64, 128))).field(33)
    E: int = Size(most=1 << 16, levels=(1, 3, 8, 21), edges=(1, 2, 7, *around(64), 129, 257, 513, 896)).field(4)
    top_k: int = Size(most=1 << 16, levels=(1, 2, 3, 6), edges=(1, 3, 4, 5, 6, 7, 8, 9, 16, 17)).field(2)
    routing: str = routings("offrank").field("uniform")
    data: str = data_families().field("normal")
    block_size_m: int = every(*SORT_BLOCKS).field(32)
    sentinel: str = every("equal", "above", "max").field("equal")
    tail: str = every("routes", "wild", "clean").field("routes")
    order: str = every("ascending", "shuffled").field("ascending")
    layout: str = Choice(choices=("contiguous", *STRIDED_LAYOUTS, "mixed", *FAR_LAYOUTS)).field("contiguous")
    strided: str = strided_operands().field("all")
    extra: str = Choice(choices=("none", *OPT_INS)).field("none")
    sequence: str = call_sequences(*PROPERTIES).field("repeat")
    seed: int = Integer(most=(1 << 63) - 1, always_printed=True).field(0)

    def __post_init__(self) -> None:
        for name, domain in self.domains().items():
            domain.check(name, getattr(self, name))
        for name, value in self.implied_by(vars(self)).items():
            if getattr(self, name) != value:
                planned, given = (self.domains()[name].format(each) for each in (value, getattr(self, name)))
                raise UsageError(f"the plan has {name}={planned}, which cannot be changed to {given}")
        if self.top_k > self.E:
            raise UsageError(f"top_k={self.top_k} is more than E={self.E}")
        if self.sequence in ("linear", "zero_padded", "permuted") and not self.is_exact:
            raise UsageError(f"sequence={self.sequence} needs data={' or '.join(EXACT_DATA)}")

    def cost(self) -> Cost:
        raise NotImplementedError

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Fields that are left out take the values that the others imply, or else their defaults."""
        return cls(**{**cls.implied_by(values), **values})

    @classmethod
    def implied_by(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that a plan among these values decides."""
        return {}

    @classmethod
    def built_in(cls) -> str:
        """The name of the op's kernel in moeverify_kernels."""
        return f"moe_{cls.op}"

    def is_meaningful(self) -> bool:
        """False if a field is set that can have no effect, so that a pass would claim too much."""
        return self.strided == "all" or self.layout != "contiguous"

    def forms_for(self, parameters: Collection[str]) -> list[Self]:
        """What a suite should run in this case's place on a kernel with these parameters."""
        return [self]

    def obstacle_for(self, parameters: Collection[str]) -> str | None:
        """Why such a kernel cannot be given this very case, besides the options that it does not name."""
        return None

    def tuning_variants(self, parameters: Collection[str]) -> list[Self]:
        """The other ways to launch this case, for the tuner to choose among."""
        return []

    @classmethod
    def caveats_for(cls, parameters: Collection[str]) -> list[str]:
        """What such a kernel cannot do, besides the options that it does not name."""
        return []

    @classmethod
    def is_called_with(cls, axes: Mapping[str, int]) -> bool:
        """Whether tensors of these names, with so many axes each, are this op's operands."""
        return all(name in axes for name in cls.operands)

    @classmethod
    def special_cases(cls) -> Iterable[Self]:
        """Cases of this op that no grid would produce, the ones that only fit a GPU included."""
        raise NotImplementedError

    @classmethod
    def domains(cls) -> dict[str, Domain]:
        return _domains(cast(Hashable, cls))

    @classmethod
    def options(cls) -> list[str]:
        """The fields that reach the kernel under their own names."""
        return [name for name, domain in cls.domains().items() if domain.option]

    @classmethod
    def has_mx_operands(cls) -> bool:
        return any(name.endswith("_scale") for name in cls.operands)

    @classmethod
    def dimensions(cls) -> list[str]:
        """The op's own sizes, without T, E and top_k."""
        own = [name for name in cls.domains() if name not in Case.domains()]
        return [name for name in own if isinstance(cls.domains()[name], Size)]

    @property
    def is_exact(self) -> bool:
        return self.data in EXACT_DATA

    @property
    def has_one_answer(self) -> bool:
        """Whether every permitted path gives the same bits."""
        return self.is_exact

    @property
    def chances(self) -> int:
        """About how many elements of the output have each their own chance of being told from zero."""
        return math.prod(getattr(self, name) for name in self.dimensions())

    @property
    def can_repeat(self) -> bool:
        """False if the case itself asks for sums whose order is left to chance."""
        return True

    @property
    def by_sorted_row(self) -> tuple[str, ...]:
        """The operands that a kernel gets with one row for each sorted row."""
        return ()

    @property
    def routes(self) -> int:
        return self.T * self.top_k

    @property
    def sorted_blocks(self) -> int:
        """An upper limit on the number of sort blocks in use."""
        return min(self.routes, self.E + self.routes // self.block_size_m)

    @cached_property
    def id(self) -> str:
        shown = [
            f"{name}={domain.format(getattr(self, name))}"
            for name, domain in self.domains().items()
            if domain.always_printed or not self.is_default(name)
        ]
        return f"{self.op}:{','.join(shown)},gen={GENERATOR}"

    def __str__(self) -> str:
        return self.id

    def is_default(self, name: str) -> bool:
        return bool(getattr(self, name) == getattr(type(self), name))

    def but(self, **changes: Any) -> Self:
        return replace(self, **{**self.implied_by(changes), **changes})

    def near(self, **changes: Any) -> Self:
        """With those of the changes that this op has a field and a value for."""
        return self.but(**{name: value for name, value in changes.items() if self.domains()[name].allows(value)})

    def with_defaults(self, names: Collection[str]) -> Self:
        return self.but(**{name: getattr(type(self), name) for name in names})

    @classmethod
    def from_fields(cls, text: str) -> Self:
        """Read the part of an id after the colon."""
        values: dict[str, Any] = {}
        domains = {name: domain for name, domain in cls.domains().items() if name not in cls.lacks}
        domains["gen"] = Integer(least=1, most=GENERATOR)
        for entry in filter(str.strip, text.split(",")):
            name, equals, value = (part.strip() for part in entry.partition("="))
            if not equals:
                raise UsageError(f"{entry.strip()!r} is not of the form field=value")
            if name not in domains:
                raise unknown(f"{cls.op} field", name, domains)
            if name in values:
                raise UsageError(f"{name} is given twice")
            values[name] = domains[name].parse(name, value)
        generator = values.pop("gen", 1)
        if not 1 <= generator <= GENERATOR:
            raise UsageError(f"gen={generator} is unknown to this moeverify, whose newest is {GENERATOR}; upgrade it")
        if "top_k" not in values:
            values["top_k"] = max(1, min(cls.top_k, values.get("E", cls.E)))
        return cls.of(**values)


@cache
def _domains(case_type: type[Case]) -> dict[str, Domain]:
    """In the order of an id: the sizes, the op's own fields, then the ones that all ops share."""
    shared = {field.name for field in fields(Case)}
    found: dict[str, Domain] = {field.name: field.metadata[DOMAIN] for field in fields(case_type)}
    found |= {name: found[name].pinned(getattr(case_type, name)) for name in case_type.lacks}
    order = sorted(found, key=lambda name: 0 if isinstance(found[name], Size) else 1 + (name in shared))
    return {name: found[name] for name in order}


def tiles(size: int) -> int:
    return -(-size // 64)
