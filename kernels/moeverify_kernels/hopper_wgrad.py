"""wgrad's product on NVIDIA's Hopper, in Triton's Gluon dialect.

One program stays on each multiprocessor. Four warps fetch rows into a ring of buffers, straight on from one tile to
the next. Each other group of four multiplies its share of a tile's rows, and hands them to the copy engine. The groups
do not wait for each other, so one multiplies while the other stores.
"""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moeverify_kernels.plans import Plan
from moeverify_kernels.target import with_plan_in_name

_FETCHING_WARPS = gl.constexpr(4)
_FETCHING_REGISTERS, _MULTIPLYING_REGISTERS = gl.constexpr(88), gl.constexpr(208)
_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16}


def multiply(
    dw: Tensor, gated: Tensor, wide: Tensor, wide_rows: Tensor, spans: Tensor, gates_grad: bool, plan: Plan, units: int
) -> None:
    (experts, n, k), groups = dw.shape, 2 if plan.num_warps > 4 and plan.block_m > 64 else 1

    def described(tensor: Tensor, *block: int) -> TensorDescriptor:
        layout = gl.NVMMASharedLayout.get_default_for(list(block), _DTYPES[dw.dtype])
        return TensorDescriptor.from_tensor(tensor, list(block), layout)

    tiles = experts * triton.cdiv(n, plan.block_m) * triton.cdiv(k, plan.block_n)
    _wgrad[(min(tiles, units),)](
        described(dw, 1, plan.block_m // groups, plan.block_n // 2),
        described(gated, plan.block_k, plan.block_m if gates_grad else plan.block_n),
        wide,
        wide.stride(0),
        wide_rows,
        spans,
        tiles,
        n,
        k,
        gates_grad,
        plan.num_stages,
        maxnreg=168 if groups == 2 else None,
        **plan.launch_options() | {"num_warps": 4},
    )


@gluon.jit(do_not_specialize=["tiles"], repr=with_plan_in_name("moe_wgrad_hopper"))
def _wgrad(
    dw: gl.tensor,
    gated: gl.tensor,
    wide: gl.tensor,
    wide_stride: gl.tensor,
    wide_rows: gl.tensor,
    spans: gl.tensor,
    tiles: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    GATES_GRAD: gl.constexpr,
    BUFFERS: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    NAME: gl.constexpr,
) -> None:
    WIDE: gl.constexpr = BLOCK_N if GATES_GRAD else BLOCK_M
    GROUPS: gl.constexpr = BLOCK_M // dw.block_type.shape[1]
    wide_layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([BLOCK_K, WIDE], gated.dtype)
    gated_ring = gl.allocate_shared_memory(gated.dtype, [BUFFERS, BLOCK_K, gated.block_type.shape[1]], gated.layout)
    wide_ring = gl.allocate_shared_memory(gated.dtype, [BUFFERS, BLOCK_K, WIDE], wide_layout)
    filled = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    for buffer in gl.static_range(BUFFERS):
        # Each fetching thread arrives for its own copies, and the copy engine for its one.
        mbarrier.init(filled.index(buffer), count=32 * _FETCHING_WARPS + 1)
        mbarrier.init(emptied.index(buffer), count=GROUPS)
    ring = (gated_ring, wide_ring, filled, emptied)
    walk = (spans, tiles, (N + BLOCK_M - 1) // BLOCK_M, (K + BLOCK_N - 1) // BLOCK_N)
    width = K if GATES_GRAD else N
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_multiply, (dw, ring, walk, 0, BLOCK_M, GATES_GRAD)),
                (_fetch, (gated, wide, wide_stride, wide_rows, width, ring, walk, GATES_GRAD)),
            ],
            [_FETCHING_WARPS],
            [_FETCHING_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (dw, ring, walk, 0, BLOCK_M, GATES_GRAD)),
                (_multiply, (dw, ring, walk, BLOCK_M // 2, BLOCK_M, GATES_GRAD)),
                (_fetch, (gated, wide, wide_stride, wide_rows, width, ring, walk, GATES_GRAD)),
            ],
            [4, _FETCHING_WARPS],
            [_MULTIPLYING_REGISTERS, _FETCHING_REGISTERS],
        )


@gluon.jit
def _locate(walk: gl.tuple, tile: gl.tensor, GATES_GRAD: gl.constexpr) -> gl.tuple:
    """(expert, which tile of the gated operand's columns, which of the wide one's, first row, end row)"""
    spans, tiles, tiles_n, tiles_k = walk
    expert, within = tile // (tiles_n * tiles_k), tile % (tiles_n * tiles_k)
    start, end = gl.load(spans + 2 * expert, tile < tiles, 0), gl.load(spans + 2 * expert + 1, tile < tiles, 0)
    # Tiles that share columns of the wider operand run together, while those are in the cache.
    gated_tiles = tiles_n if GATES_GRAD else tiles_k
    return expert, within % gated_tiles, within // gated_tiles, start, end


@gluon.jit
def _fetch(
    gated: gl.tensor,
    wide: gl.tensor,
    wide_stride: gl.tensor,
    wide_rows: gl.tensor,
    width: gl.tensor,
    ring: gl.tuple,
    walk: gl.tuple,
    GATES_GRAD: gl.constexpr,
) -> None:
    gated_ring, wide_ring, filled, emptied = ring
    BUFFERS: gl.constexpr = wide_ring.shape[0]
    ROWS: gl.constexpr = wide_ring.shape[1]
    WIDE: gl.constexpr = wide_ring.shape[2]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [_FETCHING_WARPS, 1], [1, 0])
    turn, row = 0, gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    for tile in range(gl.program_id(0), walk[1], gl.num_programs(0)):
        # Not looked up a tile ahead: Triton 3.6 drops a carried value that only bounds an inner loop.
        _, gated_tile, wide_tile, start, end = _locate(walk, tile, GATES_GRAD)
        column = (wide_tile * WIDE + gl.arange(0, WIDE, gl.SliceLayout(0, layout)))[None, :]
        following = gl.load(wide_rows + start + row, start < end, -1)
        for first in range(start, end, ROWS):
            source, following = following, gl.load(wide_rows + first + ROWS + row, first + ROWS < end, -1)
            buffer = turn % BUFFERS
            mbarrier.wait(emptied.index(buffer), (turn // BUFFERS & 1) ^ 1)
            mbarrier.expect(filled.index(buffer), gated.block_type.nbytes)
            corner = [first, gated_tile * gated_ring.shape[2]]
            tma.async_copy_global_to_shared(gated, corner, filled.index(buffer), gated_ring.index(buffer))
            # A masked copy writes zeros.
            pointers = wide + source.to(gl.int64) * wide_stride + column
            async_copy.async_copy_global_to_shared(wide_ring.index(buffer), pointers, (source >= 0) & (column < width))
            async_copy.mbarrier_arrive(filled.index(buffer), increment_count=False)
            turn += 1


@gluon.jit
def _multiply(
    dw: gl.tensor,
    ring: gl.tuple,
    walk: gl.tuple,
    FIRST_ROW: gl.constexpr,
    BLOCK_M: gl.constexpr,
    GATES_GRAD: gl.constexpr,
) -> None:
    gated_ring, wide_ring, filled, emptied = ring
    BUFFERS: gl.constexpr = wide_ring.shape[0]
    ROWS: gl.constexpr = dw.block_type.shape[1]
    BLOCK_N: gl.constexpr = 2 * dw.block_type.shape[2]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    finished = gl.allocate_shared_memory(dw.dtype, dw.block_type.shape, dw.layout)
    turn, following = 0, _locate(walk, gl.program_id(0), GATES_GRAD)
    for tile in range(gl.program_id(0), walk[1], gl.num_programs(0)):
        expert, gated_tile, wide_tile, start, end = following
        following = _locate(walk, tile + gl.num_programs(0), GATES_GRAD)
        total = gl.zeros((ROWS, BLOCK_N), gl.float32, layout)
        for first in range(start, end, wide_ring.shape[1]):
            buffer = turn % BUFFERS
            mbarrier.wait(filled.index(buffer), turn // BUFFERS & 1)
            hopper.fence_async_shared()
            if GATES_GRAD:
                grad, input = gated_ring.index(buffer), wide_ring.index(buffer)
            else:
                grad, input = wide_ring.index(buffer), gated_ring.index(buffer)
            pending = hopper.warpgroup_mma(grad.slice(FIRST_ROW, ROWS, 1).permute((1, 0)), input, total, is_async=True)
            total = hopper.warpgroup_mma_wait(1, deps=(pending,))
            mbarrier.arrive(emptied.index((turn + BUFFERS - 1) % BUFFERS), pred=first > start)
            turn += 1
        total = hopper.warpgroup_mma_wait(0, deps=(total,))
        mbarrier.arrive(emptied.index((turn + BUFFERS - 1) % BUFFERS), pred=end > start)
        tile_n, tile_k = (gated_tile, wide_tile) if GATES_GRAD else (wide_tile, gated_tile)
        # It leaves in halves, which spares the shared memory for one more buffer.
        halves = gl.split(total.to(dw.dtype).reshape((ROWS, 2, BLOCK_N // 2)).permute((0, 2, 1)))
        for half in gl.static_range(2):
            tma.store_wait(0)
            finished.store(halves[half].reshape(dw.block_type.shape))
            hopper.fence_async_shared()
            corner = [expert, tile_n * BLOCK_M + FIRST_ROW, tile_k * BLOCK_N + half * (BLOCK_N // 2)]
            tma.async_copy_shared_to_global(dw, corner, finished)
    tma.store_wait(0)
