"""One of the runs of which a larger run is made: what was planned, for which architecture, on which machine."""

from dataclasses import dataclass, field
from typing import NamedTuple

from moeverify.results.kernel_info import KernelInfo
from moeverify.results.machine import Machine
from moeverify.results.timing import Ceilings

_MOST_SHARDS = 999_999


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
