"""A case: a frozen value whose id holds all that decides its inputs and calls."""

import hashlib
import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any, ClassVar, Self, cast

from moeverify.cases.domains import DOMAIN, Choice, Domain, Integer, Size, around, every
from moeverify.declaration import OPT_INS
from moeverify.errors import UsageError, unknown
from moeverify.formats import format_named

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

# For each routing that drops routes, the nearest that drops none.
WITHOUT_DROPS = {"single": "hot", "dropped": "uniform", "offrank": "uniform", "ends": "uniform", "none": "uniform"}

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


class Role(Enum):
    INPUT = auto()
    RETURNED = auto()


@dataclass(frozen=True)
class Slot:
    """One tensor that a kernel is given or returns, in logical order. Scales come with it, as its format says.

    The leading axes say whose the rows are: "token" alone, "token" and "slot" for a row per route, or "expert".
    That axis is named, as kernels name it, for a token's top_k slots, and has nothing to do with this class.
    """

    name: str
    axes: Mapping[str, int]
    format: str
    role: Role = Role.INPUT
    # Whether the tensor has all axes but the last counted as one.
    is_matrix: bool = False
    # How many elements at the end of each row are never read.
    padding: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, width = self.axes.values()
        return (math.prod(outer), width) if self.is_matrix else (*outer, width)

    @property
    def used_width(self) -> int:
        return self.shape[-1] - self.padding

    @property
    def names(self) -> tuple[str, ...]:
        """Of the tensors that hold it."""
        return format_named(self.format).names(self.name)

    @property
    def names_by_row(self) -> tuple[str, ...]:
        """Of those that have a row for each of its rows."""
        fmt = format_named(self.format)
        return self.names[: len(self.names) - fmt.has_global_scale] if fmt.block[0] == 1 else self.names[:1]


def data_families(*more: str, apart: tuple[str, ...] = ()) -> Choice:
    """Those `apart` are not crossed with the other fields."""
    crossed = ("exact", "rounding", "normal", "positive", "wide", *more)
    return Choice(choices=(*crossed, "constant", *apart), levels=crossed, always_printed=True)


def routings(*more: str) -> Choice:
    crossed = (*_ROUTINGS, *more)
    return Choice(choices=(*crossed, "none", "ends", "few"), levels=crossed, always_printed=True)


def call_sequences(*properties: str) -> Choice:
    return Choice(
        choices=("repeat", "once", "refill", "recycled", "configs", "cold", "grow", *GPU_SEQUENCES, *properties)
    )


def strided_operands(*names: str, in_some_formats: tuple[str, ...] = ()) -> Choice:
    return Choice(choices=("all", *names, "topk_ids", "topk_weights"), on_request=in_some_formats)


def sort_blocks() -> Choice:
    """Tuned tables ask for others too."""
    return every(*SORT_BLOCKS, on_request=(1, 2, 4, 8, 256))


@dataclass(frozen=True, kw_only=True)
class Case:
    """Each op has a subclass, which adds its sizes and options and may narrow the shared fields below.

    A field is written as `name: type = Domain(...).field(default)`. A case that breaks a rule cannot be made.
    """

    op: ClassVar[str]
    # The tensors that the op computes on, in its own formats.
    operands: ClassVar[tuple[str, ...]]
    # The shared fields that mean nothing to the op. They keep their defaults, and no id can hold them.
    lacks: ClassVar[tuple[str, ...]] = ()
    # Whether the result is judged by intervals, and not compared exactly.
    has_bounds: ClassVar[bool] = True
    # The fields that choose how a kernel is launched. A table's row sets only those that the kernel can be told.
    launch_fields: ClassVar[tuple[str, ...]] = ()
    # The two fields that a pair of `operand_formats` sets.
    format_fields: ClassVar[tuple[str, ...]] = ()
    # The arguments whose gradients are taken through autograd, for a kernel that does not name `grad` itself.
    differentiated: ClassVar[tuple[str, ...]] = ()

    T: int = Size(least=0, most=(1 << 24) - 2, levels=(1, 19, 150), edges=(0, 1, 2, *around(16, 32, 64, 128))).field(33)
    E: int = Size(most=1 << 16, levels=(1, 3, 8, 21), edges=(1, 2, 7, *around(64), 129, 257, 513, 896)).field(4)
    top_k: int = Size(most=1 << 16, levels=(1, 2, 3, 6), edges=(1, 3, 4, 5, 6, 7, 8, 9, 16, 17)).field(2)
    routing: str = routings("offrank").field("uniform")
    data: str = data_families().field("normal")
    block_size_m: int = sort_blocks().field(32)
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
                source = "plan" if getattr(self, "plan", None) else "format"
                raise UsageError(f"the {source} has {name}={planned}, which cannot be changed to {given}")
        if self.top_k > self.E:
            raise UsageError(f"top_k={self.top_k} is more than E={self.E}")
        if self.sequence in ("linear", "zero_padded", "permuted") and not self.is_exact:
            raise UsageError(f"sequence={self.sequence} needs data={' or '.join(EXACT_DATA)}")
        if self.sequence in ("zero_padded", "permuted") and self.local_tokens < self.T:
            raise UsageError(f"sequence={self.sequence} would move tokens past num_local_tokens")

    # The fields.

    @classmethod
    def domains(cls) -> dict[str, Domain]:
        return _domains(cast(Hashable, cls))

    @classmethod
    def options(cls) -> list[str]:
        """The fields that reach the kernel under their own names."""
        return [name for name, domain in cls.domains().items() if domain.option]

    @classmethod
    def dimensions(cls) -> list[str]:
        """The op's own sizes, without T, E and top_k."""
        own = [name for name in cls.domains() if name not in Case.domains()]
        return [name for name in own if isinstance(cls.domains()[name], Size)]

    @classmethod
    def declared_fields(cls) -> list[str]:
        return [name for name, domain in cls.domains().items() if domain.declared]

    def is_default(self, name: str) -> bool:
        return bool(getattr(self, name) == getattr(type(self), name))

    def step_of(self, size: str) -> int:
        """What this size must be a multiple of."""
        domain = self.domains()[size]
        assert isinstance(domain, Size)
        return domain.step

    def rounded_up(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Each to the next value that its step allows."""
        return {name: -(-size // self.step_of(name)) * self.step_of(name) for name, size in sizes.items()}

    # The id.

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

    # Making cases.

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Fields that are left out take the values that the others imply, or else their defaults."""
        return cls(**{**cls.implied_by(values), **values})

    def but(self, **changes: Any) -> Self:
        return replace(self, **{**self.implied_by(changes), **changes})

    def near(self, **changes: Any) -> Self:
        """With those of the changes that this op has a field and a value for."""
        return self.but(**{name: value for name, value in changes.items() if self.domains()[name].allows(value)})

    def with_defaults(self, names: Collection[str]) -> Self:
        """Those of the fields that this op has are set back."""
        return self.but(**{name: getattr(type(self), name) for name in names if hasattr(self, name)})

    # What follows from the shared fields.

    @property
    def is_exact(self) -> bool:
        return self.data in EXACT_DATA

    @property
    def format_pair(self) -> list[str]:
        """As a kernel would declare it."""
        return [getattr(self, name) for name in self.format_fields]

    @property
    def names_formats(self) -> bool:
        """Whether it is only for a kernel that declares them."""
        return not all(self.is_default(name) for name in self.declared_fields() if name in self.format_fields)

    @property
    def tiled_operands(self) -> list[str]:
        """Those in which some tokens share a scale, and others have another."""
        rows = (slot for slot in self.slots if slot.role is Role.INPUT and "token" in slot.axes)
        return [slot.name for slot in rows if format_named(slot.format).has_tiled_scales]

    @property
    def local_tokens(self) -> int:
        """How many of the tokens are in use. A sequence's next call has another seed, and so another count."""
        return self.T * (2 - self.seed % 2) // 3 if getattr(self, "num_local_tokens", False) else self.T

    @property
    def routes(self) -> int:
        return self.T * self.top_k

    @property
    def sorted_blocks(self) -> int:
        """An upper limit on the number of sort blocks in use."""
        return min(self.routes, self.E + self.routes // self.block_size_m)

    # What each op says of its cases.

    def cost(self) -> Cost:
        raise NotImplementedError

    @classmethod
    def special_cases(cls) -> Iterable[Self]:
        """Cases of this op that no grid would produce, the ones that only fit a GPU included."""
        raise NotImplementedError

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """The operands, and then the result. An op that only rearranges the routing has none."""
        return ()

    @property
    def formats(self) -> tuple[str, ...]:
        """Those of the two operands that the op multiplies, if it does."""
        return ()

    @classmethod
    def implied_by(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that a plan or a format among these values decides."""
        return {}

    def in_formats(self, first: str, second: str) -> list[Self]:
        """What a suite should run in this case's place for a pair of `operand_formats`, or else a UsageError."""
        if not self.format_fields:
            raise UsageError(f"{self.op} has no choice of formats")
        if first != second and len(set(self.format_fields)) == 1:
            raise UsageError(f"the operands of {self.op} have one format, bf16, fp16 or fp32")
        return [self.but(**dict(zip(self.format_fields, (first, second), strict=True)))]

    def is_meaningful(self) -> bool:
        """False if a field is set that can have no effect, so that a pass would claim too much."""
        return self.strided == "all" or self.layout != "contiguous"

    @property
    def has_one_answer(self) -> bool:
        """Whether every permitted path gives the same bits."""
        return self.is_exact

    @property
    def can_repeat(self) -> bool:
        """False if the case itself asks for sums whose order is left to chance."""
        return True

    @property
    def chances(self) -> int:
        """About how many elements of the output have each their own chance of being told from zero."""
        return math.prod(getattr(self, name) for name in self.dimensions())

    @property
    def by_sorted_row(self) -> tuple[str, ...]:
        """The operands that a kernel gets with one row for each sorted row."""
        return ()

    # What each op says of a kernel with these parameters, besides the options that it does not name.

    def fitted_to(self, parameters: Collection[str]) -> list[Self]:
        """What a suite should run in this case's place."""
        return [self]

    def with_or_without(self, option: str, parameters: Collection[str]) -> list[Self]:
        """For `fitted_to`, and an option that no grid varies: half of the cases have it, and the plain ones both."""
        if option not in parameters:
            return [self]
        is_plain = all(self.is_default(name) for name in ("T", "E", "top_k", "layout"))
        try:
            other = self.but(**{option: True})
        except UsageError:
            return [self]
        return [self, other] if is_plain else [other if stable_hash(self.id, option) % 2 else self]

    def obstacle_for(self, parameters: Collection[str]) -> str | None:
        """Why the kernel cannot be given this very case."""
        return None

    @classmethod
    def caveats_for(cls, parameters: Collection[str]) -> list[str]:
        """What the kernel cannot do."""
        return []

    def tuning_variants(self, parameters: Collection[str]) -> list[Self]:
        """The other ways to launch this case, for the tuner to choose among."""
        return []


@cache
def _domains(case_type: type[Case]) -> dict[str, Domain]:
    """In the order of an id: the sizes, the op's own fields, then the ones that all ops share."""
    found: dict[str, Domain] = {field.name: field.metadata[DOMAIN] for field in fields(case_type)}
    for name in case_type.lacks:
        found[name] = found[name].pinned(getattr(case_type, name))
    shared = {field.name for field in fields(Case)}
    sizes = [name for name in found if isinstance(found[name], Size)]
    own = [name for name in found if name not in shared]
    return {name: found[name] for name in (*sizes, *own, *found)}


def with_other_levels(name: str, levels: tuple[int, ...], edges: tuple[int, ...], usual: int | None = None) -> Any:
    """A shared field, for an op that needs to vary it otherwise."""
    return replace(Case.domains()[name], levels=levels, edges=edges).field(usual or getattr(Case, name))


def tiles(size: int) -> int:
    return -(-size // 64)


def stable_hash(*parts: object) -> int:
    """Unlike `hash`, it is the same in every process."""
    digest = hashlib.blake2b(":".join(map(str, parts)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")
