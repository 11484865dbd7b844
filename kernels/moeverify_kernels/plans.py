"""Tile sizes and launch options, free of torch and Triton."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

SORT_BLOCKS = (16, 32, 64, 128)

Config = Mapping[str, int]


@dataclass(frozen=True)
class Plan:
    """One program computes `sweep` tiles of block_m x block_n outputs, in steps of block_k along the sum."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    sweep: int = 1

    def under(self, config: Config | None) -> "Plan":
        try:
            return replace(self, **config) if config else self
        except TypeError:
            raise ValueError(f"a config may set {', '.join(vars(self))}, but this is {config!r}") from None

    def launch_options(self) -> dict[str, Any]:
        sweep = f"_sweep{self.sweep}" * (self.sweep > 1)
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "NAME": f"{self.block_m}x{self.block_n}x{self.block_k}_w{self.num_warps}_s{self.num_stages}{sweep}",
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
        }


def wgrad_plan(sort_block: int, element_bytes: int, backend: str | None) -> Plan:
    # A step never spans two sort blocks, and fp32 tiles must fit gfx942's 64 KiB of LDS.
    depth = min(checked_sort_block(sort_block), 128 // element_bytes)
    return Plan(128, 128, depth, num_warps=8, num_stages=_pipeline_depth(backend))


def stage_plan(sort_block: int, backend: str | None) -> Plan:
    warps = 8 if checked_sort_block(sort_block) > 64 else 4
    return Plan(sort_block, 128, 128, num_warps=warps, num_stages=_pipeline_depth(backend))


def checked_sort_block(sort_block: int) -> int:
    if sort_block not in SORT_BLOCKS:
        raise NotImplementedError(f"block_size_m must be one of {SORT_BLOCKS}, not {sort_block}")
    return sort_block


def _pipeline_depth(backend: str | None) -> int:
    return 3 if backend == "cuda" else 2
