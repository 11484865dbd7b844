"""Tile sizes and launch options, free of torch and Triton."""

from dataclasses import dataclass

SORT_BLOCKS = (16, 32, 64, 128)


@dataclass(frozen=True)
class Plan:
    """One program computes block_m x block_n outputs, in steps of block_k along the sum."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int

    def launch_options(self) -> dict[str, int]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
        }


def wgrad_plan(sort_block: int, element_bytes: int, backend: str | None) -> Plan:
    # A step never spans two sort blocks, and fp32 tiles must fit gfx942's 64 KiB of LDS.
    depth = min(_checked(sort_block), 128 // element_bytes)
    return Plan(128, 128, depth, num_warps=8, num_stages=_pipeline_depth(backend))


def stage_plan(sort_block: int, backend: str | None) -> Plan:
    warps = 8 if _checked(sort_block) > 64 else 4
    return Plan(sort_block, 128, 128, num_warps=warps, num_stages=_pipeline_depth(backend))


def _checked(sort_block: int) -> int:
    if sort_block not in SORT_BLOCKS:
        raise NotImplementedError(f"block_size_m must be one of {SORT_BLOCKS}, not {sort_block}")
    return sort_block


def _pipeline_depth(backend: str | None) -> int:
    return 3 if backend == "cuda" else 2
