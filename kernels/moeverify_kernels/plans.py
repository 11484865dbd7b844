"""Tile sizes and launch options, free of torch and Triton."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

SORT_BLOCKS = (16, 32, 64, 128)

_HOPPER_SHARED_BYTES = 228 << 10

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
        return Plan(128, 256, depth, num_warps=8, num_stages=256 // depth)
    return Plan(128, 128, depth, num_warps=8, num_stages=_pipeline_depth(backend))


def wgrad_fitted_to_hopper(plan: Plan) -> Plan:
    """With no more buffers than fit in shared memory, beside half a finished tile and the barriers."""
    room = _HOPPER_SHARED_BYTES - plan.block_m * plan.block_n - 2048
    return replace(plan, num_stages=min(plan.num_stages, room // (2 * plan.block_k * (plan.block_m + plan.block_n))))


def row_product_plan(
    sort_block: int, element_bytes: int, backend: str | None, on_hopper: bool, is_aligned: bool, rows_per_expert: int
) -> Plan:
    """A larger tile spares loads, where shared memory allows. It takes two sort blocks if most have one expert."""
    is_tall = checked_sort_block(sort_block) >= 64
    columns = 256 if on_hopper and is_aligned and is_tall and element_bytes == 2 else 128
    if columns == 256 and rows_per_expert >= 128:
        return Plan(128, columns, 64, num_warps=8, num_stages=4)
    # Without vector loads each element has its own address, and four warps would spill.
    warps = 4 if is_aligned and sort_block * columns <= 64 * 128 else 8
    return Plan(sort_block, columns, 128 // element_bytes, num_warps=warps, num_stages=_pipeline_depth(backend))


def stage_plan(sort_block: int, width: int, depth: int, is_scaled: bool, backend: str | None) -> Plan:
    """A wide tile reads the activations fewer times. Operands that are decoded first leave no room for one."""
    rows, stages = checked_sort_block(sort_block), _pipeline_depth(backend)
    if backend != "hip":  # NVIDIA's warps are half as wide, and four of them would spill.
        return Plan(rows, 128, 128, num_warps=8 if rows > 16 else 4, num_stages=stages)
    columns = 128
    if is_scaled and width > 128 and (rows > 16 or not width % 256):
        has_room = rows == 32 or (rows == 64 and not width % 512)
        columns = 512 if width > 4096 and has_room else 256
    # A longer step must not add padding to the sum.
    step = 256 if is_scaled and not depth % 256 else 128
    return Plan(rows, columns, step, num_warps=8 if rows * columns >= 64 * 128 else 4, num_stages=stages)


def hopper_stage_plan(sort_block: int, depth: int) -> Plan:
    """With few rows, speed comes from long runs of each row of weights. With many, from two groups that share them."""
    if checked_sort_block(sort_block) == 128:
        return Plan(sort_block, 256, 128, num_warps=12, num_stages=4)
    step = 512 if sort_block == 16 and depth > 2048 else 256
    return Plan(sort_block, 128, step, num_warps=8, num_stages=3 if sort_block == 32 else 2)


def fitted_to_hopper(plan: Plan) -> Plan:
    """The nearest that its kernel has, whose ring fits in shared memory."""
    groups, spans = 1 if plan.block_n <= 128 else 2, max(1, min(plan.block_k // 128, 4, 128 // plan.block_m))
    plan = Plan(plan.block_m, 128 * groups, 128 * spans, 4 * (groups + 1), max(2, plan.num_stages))
    while plan.num_stages > 2 and not hopper_programs(plan):
        plan = replace(plan, num_stages=plan.num_stages - 1)
    return plan


def hopper_programs(plan: Plan) -> int:
    """How many share a multiprocessor."""
    ring = plan.num_stages * plan.block_k * (2 * plan.block_m + plan.block_n * 17 / 32)
    to_transpose, reserved = plan.block_n * 32, 1024
    by_registers = {16: 3, 32: 3, 64: 2}.get(plan.block_m, 1) if plan.block_n == 128 else 1
    return min(by_registers, int(_HOPPER_SHARED_BYTES // (ring + to_transpose + reserved)))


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


def stage_candidates(case: Any) -> list[Config]:
    if case.plan:
        return []
    return [
        {"block_n": columns, "block_k": depth, "num_warps": warps, "num_stages": stages}
        for columns, warps in ((64, 4), (128, 4), (128, 8), (256, 8))
        for depth, stages in ((128, 2), (128, 4), (256, 2), (256, 3), (512, 2))
    ]


def checked_sort_block(sort_block: int) -> int:
    if sort_block not in SORT_BLOCKS:
        raise NotImplementedError(f"block_size_m must be one of {SORT_BLOCKS}, not {sort_block}")
    return sort_block


def _pipeline_depth(backend: str | None) -> int:
    return 3 if backend == "cuda" else 2
