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
        sweep = f"_sweep{self.sweep}" if self.sweep > 1 else ""
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "NAME": f"{self.block_m}x{self.block_n}x{self.block_k}_w{self.num_warps}_s{self.num_stages}{sweep}",
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
        }


def wgrad_plan(sort_block: int, element_bytes: int, backend: str | None, on_hopper: bool = False) -> Plan:
    # A step never spans two sort blocks, and fp32 tiles must fit gfx942's 64 KiB of LDS.
    depth = min(checked_sort_block(sort_block), 128 // element_bytes)
    if on_hopper:
        return Plan(128, 256, depth, num_warps=8, num_stages=192 // depth)
    return Plan(128, 128, depth, num_warps=8, num_stages=_pipeline_depth(backend))


def row_product_plan(
    sort_block: int, element_bytes: int, backend: str | None, on_hopper: bool, is_aligned: bool
) -> Plan:
    """A tile has no more rows than a sort block, so only its width can spare loads, where shared memory allows."""
    is_tall = checked_sort_block(sort_block) >= 64
    columns = 256 if on_hopper and is_aligned and is_tall and element_bytes == 2 else 128
    # Without vector loads each element has its own address, and four warps would spill.
    warps = 4 if is_aligned and sort_block * columns <= 64 * 128 else 8
    return Plan(sort_block, columns, 128 // element_bytes, num_warps=warps, num_stages=_pipeline_depth(backend))


def stage_plan(sort_block: int, backend: str | None) -> Plan:
    # NVIDIA's warps are half as wide, and four of them would spill.
    warps = 8 if checked_sort_block(sort_block) > (16 if backend == "cuda" else 64) else 4
    return Plan(sort_block, 128, 128, num_warps=warps, num_stages=_pipeline_depth(backend))


def hopper_stage1_plan(sort_block: int) -> Plan:
    """With few rows, speed comes from the bytes of weights in flight. With many, from two programs that take turns."""
    if checked_sort_block(sort_block) <= 32:
        return Plan(sort_block, 64, 256, num_warps=4, num_stages=3)
    return Plan(sort_block, 128, 128, num_warps=4, num_stages=3)


def hopper_stage2_plan(sort_block: int, depth: int) -> Plan:
    """The sum is short, so where its activations fit in shared memory they stay there for a sweep of tiles."""
    rows = min(checked_sort_block(sort_block), 64)
    if depth in (256, 512):
        return Plan(rows, 64, depth, num_warps=4, num_stages=3, sweep=8 if rows == 16 else 28)
    return Plan(rows, 128, 128, num_warps=4, num_stages=4 if rows == 16 else 3)


def wgrad_candidates(case: Any) -> list[Config]:
    tiles = ((128, 256, 8), (256, 128, 8), (128, 128, 8), (128, 128, 4), (64, 128, 4))
    return [
        {"block_m": rows, "block_n": columns, "block_k": depth, "num_warps": warps, "num_stages": stages}
        for rows, columns, warps in tiles
        for depth, stages in ((64, 2), (64, 3), (64, 5), (32, 2), (32, 6), (16, 3))
        if case.block_size_m % depth == 0 and (depth > 16 or case.block_size_m == 16)
    ]


def row_product_candidates(case: Any) -> list[Config]:
    return [
        {"block_n": columns, "block_k": depth, "num_warps": warps, "num_stages": stages}
        for columns, warps in ((64, 4), (128, 4), (128, 8), (256, 8))
        for depth, stages in ((32, 2), (32, 5), (64, 2), (64, 3), (64, 4), (128, 2))
    ]


def stage1_candidates(case: Any) -> list[Config]:
    return [] if case.plan else _stage_tiles()


def stage2_candidates(case: Any) -> list[Config]:
    sweeps = [
        {"block_n": 64, "block_k": 512, "num_warps": 4, "num_stages": 3, "sweep": sweep} for sweep in (4, 8, 14, 28)
    ]
    return [] if case.plan else [*({**tile, "sweep": 1} for tile in _stage_tiles()), *sweeps]


def _stage_tiles() -> list[Config]:
    return [
        {"block_n": columns, "block_k": depth, "num_warps": warps, "num_stages": stages}
        for columns, warps in ((64, 4), (128, 4), (128, 8), (256, 8))
        for depth in (128, 256)
        for stages in (2, 3)
    ]


def checked_sort_block(sort_block: int) -> int:
    if sort_block not in SORT_BLOCKS:
        raise NotImplementedError(f"block_size_m must be one of {SORT_BLOCKS}, not {sort_block}")
    return sort_block


def _pipeline_depth(backend: str | None) -> int:
    return 3 if backend == "cuda" else 2
