"""One of the runs of which a larger run is made, and which shards among them are missing or doubled."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Machine
from moeverify.records.timing import Ceilings

_MOST_SHARDS = 999_999

_MOST_LISTED = 8


class Label(NamedTuple):
    arch: str
    formats: str
    evidence: str

    def __str__(self) -> str:
        formats = f", with the formats of {self.formats}" if self.formats != self.arch else ""
        return f"{self.arch} ({self.evidence}{formats})"


@dataclass(frozen=True)
class Shard:
    index: int
    count: int
    # A hash of the cases of all the shards together.
    whole: str

    def __post_init__(self) -> None:
        if not 1 <= self.index <= self.count <= _MOST_SHARDS:
            raise ValueError(f"a shard is I/N, with I from 1 to N and N at most {_MOST_SHARDS}")


@dataclass(frozen=True)
class Part:
    command: str
    started: str
    commit: str | None
    machine: Machine
    # By op.
    kernels: dict[str, KernelInfo]
    planned: list[str]
    # Each case was to run under one of these. There are several only if the workers' devices differed.
    labels: list[Label]
    shard: Shard | None = None
    rivals: dict[str, list[KernelInfo]] = field(default_factory=dict)
    ceilings: Ceilings | None = None
    # If the workers were on other hosts. `machine` is then the first.
    hosts: list[Machine] = field(default_factory=list)
    # Of the planned cases: those that the user named, and by each table's path those of its rows.
    named: list[str] = field(default_factory=list)
    tables: dict[str, list[str]] = field(default_factory=dict)

    @property
    def all_kernels(self) -> list[tuple[str, KernelInfo]]:
        """Each with its op, a benchmark's rivals included."""
        return [(op, kernel) for op, first in self.kernels.items() for kernel in (first, *self.rivals.get(op, ()))]


def family(part: Part) -> Hashable:
    """Shards complete each other only if they divide the same cases, for the same code and architecture."""
    assert part.shard is not None
    code = tuple((op, kernel.name, kernel.source_hash) for op, kernel in sorted(part.kernels.items()))
    return tuple(sorted(part.labels)), part.commit, code, part.shard.count, part.shard.whole


def shard_faults(parts: Iterable[Part]) -> Iterator[str]:
    families: dict[Hashable, list[Part]] = {}
    for part in parts:
        if part.shard:
            families.setdefault(family(part), []).append(part)
    for members in families.values():
        shards = [part.shard for part in members if part.shard]
        seen, count = Counter(shard.index for shard in shards), shards[0].count
        place = " and ".join(map(str, members[0].labels))
        if missing := [index for index in range(1, count + 1) if not seen[index]]:
            yield f"{_listed(missing, count)} missing on {place}"
        if doubled := sorted(index for index in seen if seen[index] > 1):
            yield f"{_listed(doubled, count)} doubled on {place}"


def _listed(indices: list[int], count: int) -> str:
    names = " ".join(f"{index}/{count}" for index in indices[:_MOST_LISTED])
    more = f" and {len(indices) - _MOST_LISTED} more" if len(indices) > _MOST_LISTED else ""
    return f"shard {names} is" if len(indices) == 1 else f"shards {names}{more} are"
