"""Both A8W4 stages on NVIDIA's Hopper, in Triton's Gluon dialect. `hopper` has the decoding that they rest on.

Programs stay on their multiprocessors. Four warps fetch operands into a ring of buffers, straight on from one tile to
the next. Each other group of four warps takes two slabs of 64 rows of weights, and decodes one while the matrix cores
multiply the other. In stage 1 the two are a gate's and an up projection's.
"""

import math
from typing import Any

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_wait

from moeverify_kernels.activation import activate
from moeverify_kernels.hopper import decoded_activations, decoded_weights
from moeverify_kernels.minifloats import quantize_mxfp8, quantize_route_out
from moeverify_kernels.mx_product import Product, Routing
from moeverify_kernels.plans import Plan, hopper_programs

_REGISTERS = 1 << 16
# A thread has one MX block of each of the two rows that the matrix cores take from it.
_WORDS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0]], [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 16]
    )
)
_SHORT = gl.constexpr(32)
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


def multiply(
    stage: int,
    product: Product,
    routing: Routing,
    bias: Any,
    width: int,
    plan: Plan,
    finish: tuple[Any, ...],
    mode: str,
) -> None:
    """`width` counts the columns of the output. `finish` and `mode` are for the stage's last step."""
    words = product.w.view(torch.uint8)[..., : product.depth // 2].view(torch.int32)
    scales = _in_words(product.w_scale.view(torch.uint8)[..., : product.depth // 32])
    layout = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=3)
    programs, groups = hopper_programs(plan), plan.block_n // 128
    registers = _REGISTERS // programs // (128 * (groups + 1)) // 8 * 8
    # If any warp lacks registers, ptxas makes every product wait for the one before.
    fetching = 88 if groups == 2 else 56 if programs == 3 else 64
    tiles, options = triton.cdiv(width, groups * 64 * stage), plan.launch_options()
    items = len(routing.sorted_ids) // plan.block_m * tiles
    _stage[(min(items, programs * product.target.compute_units),)](
        TensorDescriptor.from_tensor(words, [1, 64, plan.block_k // 8], layout),
        (scales, *scales.stride()),
        decoded_activations(product.a, product.a_scale, product.depth),
        None if bias is None else (bias, *bias.stride()),
        finish,
        *routing,
        tiles,
        width,
        words.shape[1],
        product.depth,
        stage,
        mode,
        product.is_fnuz,
        plan.num_stages,
        fetching,
        min(232, (registers * (groups + 1) - fetching) // groups // 8 * 8),
        launch_pdl=True,
        maxnreg=min(registers, 168),
        **options | {"num_warps": 4, "NAME": f"moe_stage{stage}_hopper_{options['NAME']}"},
    )


def _in_words(scales: Tensor) -> Tensor:
    """In the widest integers that its rows are made of."""
    *outer, inner = scales.stride()
    size = math.gcd(4, *outer, scales.shape[-1], scales.storage_offset(), scales.data_ptr()) if inner == 1 else 1
    return scales.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[size])


@gluon.jit(
    do_not_specialize=["tokens", "top_k", "sort_block", "tiles"],
    repr=lambda specialization: specialization.constants["NAME"],
)
def _stage(
    w: gl.tensor,
    scales: gl.tuple,
    a: gl.tensor,
    bias: gl.tuple,
    finish: gl.tuple,
    sorted_ids: gl.tensor,
    gates: gl.tensor,
    expert_ids: gl.tensor,
    num_valid_ids: gl.tensor,
    tokens: gl.tensor,
    top_k: gl.tensor,
    sort_block: gl.tensor,
    ROW_OF: gl.constexpr,
    tiles: gl.tensor,
    width: gl.tensor,
    w_rows: gl.tensor,
    depth: gl.tensor,
    STAGE: gl.constexpr,
    MODE: gl.constexpr,
    FNUZ: gl.constexpr,
    BUFFERS: gl.constexpr,
    FETCHING_REGISTERS: gl.constexpr,
    MULTIPLYING_REGISTERS: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    NAME: gl.constexpr,
) -> None:
    SPANS: gl.constexpr = BLOCK_K // 128
    a_layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    a_ring = gl.allocate_shared_memory(gl.bfloat16, [BUFFERS * SPANS, BLOCK_M, 128], a_layout)
    w_ring = gl.allocate_shared_memory(gl.int32, [BUFFERS * BLOCK_N // 64, 1, 64, 16 * SPANS], w.layout)
    scale_ring = gl.allocate_shared_memory(
        gl.uint8, [BUFFERS, BLOCK_N, 4 * SPANS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )
    filled = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    for buffer in gl.static_range(BUFFERS):
        # Each fetching thread arrives for its own copies, and one each for the weights and their scales.
        mbarrier.init(filled.index(buffer), count=128 + 2)
        mbarrier.init(emptied.index(buffer), count=BLOCK_N // 128)
    ring = (a_ring, w_ring, scale_ring, filled, emptied)
    routing = (sorted_ids, expert_ids, tokens, top_k, sort_block)
    walk = ((gl.load(num_valid_ids) + BLOCK_M - 1) // BLOCK_M * tiles, tiles, (depth + BLOCK_K - 1) // BLOCK_K, w_rows)
    if BLOCK_N == 128:
        gl.warp_specialize(
            [
                (_multiply, (ring, routing, walk, gates, bias, width, finish, 0, STAGE, MODE, FNUZ)),
                (_fetch, (ring, routing, walk, w, scales, a, depth, STAGE, ROW_OF)),
            ],
            [4],
            [FETCHING_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (ring, routing, walk, gates, bias, width, finish, 0, STAGE, MODE, FNUZ)),
                (_multiply, (ring, routing, walk, gates, bias, width, finish, 1, STAGE, MODE, FNUZ)),
                (_fetch, (ring, routing, walk, w, scales, a, depth, STAGE, ROW_OF)),
            ],
            [4, 4],
            [MULTIPLYING_REGISTERS, FETCHING_REGISTERS],
        )


@gluon.jit
def _routes(routing: gl.tuple, first: gl.tensor, ROWS: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    """(token, route, is real) for these sorted rows."""
    sorted_ids, _, tokens, top_k, _ = routing
    packed = gl.load(sorted_ids + first + gl.arange(0, ROWS, layout))
    token, slot = packed & 0xFFFFFF, packed >> 24
    return token, token * top_k + slot, (token < tokens) & (slot < top_k)


@gluon.jit
def _first_row(slab: gl.tensor, w_rows: gl.tensor, STAGE: gl.constexpr) -> gl.tensor:
    """Of the weights, for a slab counted through the whole expert."""
    return slab // 2 * 64 + slab % 2 * (w_rows // 2) if STAGE == 1 else slab * 64


@gluon.jit
def _fetch(
    ring: gl.tuple,
    routing: gl.tuple,
    walk: gl.tuple,
    w: gl.tensor,
    scales: gl.tuple,
    a: gl.tensor,
    depth: gl.tensor,
    STAGE: gl.constexpr,
    ROW_OF: gl.constexpr,
) -> None:
    a_ring, w_ring, scale_ring, filled, emptied = ring
    items, tiles, steps, w_rows = walk
    BUFFERS: gl.constexpr = scale_ring.shape[0]
    SLABS: gl.constexpr = scale_ring.shape[1] // 64
    SPANS: gl.constexpr = scale_ring.shape[2] // 4
    ROWS: gl.constexpr = a_ring.shape[1]
    BYTES: gl.constexpr = scales[0].dtype.element_ty.primitive_bitwidth // 8
    WORDS: gl.constexpr = 4 * SPANS // BYTES
    by_byte: gl.constexpr = gl.BlockedLayout([1, 1, BYTES], [32 // WORDS, WORDS, 1], [4, 1, 1], [2, 1, 0])
    lane = gl.arange(0, 64 * SLABS, gl.SliceLayout(1, gl.SliceLayout(2, by_byte)))[:, None]
    word = gl.arange(0, WORDS, gl.SliceLayout(0, gl.SliceLayout(2, by_byte)))[None, :]
    shift = 8 * gl.arange(0, BYTES, gl.SliceLayout(0, gl.SliceLayout(1, by_byte)))[None, :][:, None, :]
    column, spans = gl.arange(0, 128, gl.SliceLayout(0, _ROWS))[None, :], (depth + 127) // 128
    turn, words = 0, depth // (32 * BYTES)
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        first, first_slab = item // tiles * ROWS, item % tiles * SLABS
        expert = gl.load(routing[1] + first // routing[4])
        token, route, real = _routes(routing, first, ROWS, gl.SliceLayout(1, _ROWS))
        if ROW_OF == "token":
            route = token
        elif ROW_OF == "sorted":
            route = first + gl.arange(0, ROWS, gl.SliceLayout(1, _ROWS))
        a_rows = a + route.to(gl.int64)[:, None] * (spans * 128)
        w_row = gl.minimum(_first_row(first_slab + lane // 64, w_rows, STAGE) + lane % 64, w_rows - 1)
        of_expert = scales[0] + expert.to(gl.int64) * scales[1]
        offsets = w_row * scales[2] + word * scales[3]
        # The copy engine cannot fetch scales, whose rows may have any length. So they are loaded a step ahead.
        following = gl.load(of_expert + offsets, word < words, 0)
        for step in range(steps):
            buffer, codes, ahead = turn % BUFFERS, following, (step + 1) * WORDS
            following = gl.load(of_expert + ahead * scales[3] + offsets, ahead + word < words, 0)
            mbarrier.wait(emptied.index(buffer), (turn // BUFFERS & 1) ^ 1)
            mbarrier.expect(filled.index(buffer), SLABS * w.block_type.nbytes)
            # Both kinds of copy write zeros for what lies outside.
            for slab in gl.static_range(SLABS):
                corner = [expert, _first_row(first_slab + slab, w_rows, STAGE), step * SPANS * 16]
                tma.async_copy_global_to_shared(w, corner, filled.index(buffer), w_ring.index(buffer * SLABS + slab))
            gdc_wait()  # Until here, the launch that decodes the activations may still be running.
            for span in gl.static_range(SPANS):
                pointers, wanted = a_rows + (step * SPANS + span) * 128 + column, step * SPANS + span < spans
                async_copy.async_copy_global_to_shared(
                    a_ring.index(buffer * SPANS + span), pointers, real[:, None] & wanted
                )
            async_copy.mbarrier_arrive(filled.index(buffer), increment_count=False)
            scale_ring.index(buffer).store((codes[:, :, None] >> shift).to(gl.uint8).reshape((64 * SLABS, 4 * SPANS)))
            mbarrier.arrive(filled.index(buffer))
            turn += 1
    gdc_wait()  # Or with no work, this launch could end before that one.


@gluon.jit
def _multiply(
    ring: gl.tuple,
    routing: gl.tuple,
    walk: gl.tuple,
    gates: gl.tensor,
    bias: gl.tuple,
    width: gl.tensor,
    finish: gl.tuple,
    GROUP: gl.constexpr,
    STAGE: gl.constexpr,
    MODE: gl.constexpr,
    FNUZ: gl.constexpr,
) -> None:
    items, tiles, steps, w_rows = walk
    ROWS: gl.constexpr = ring[0].shape[1]
    SLABS: gl.constexpr = ring[2].shape[1] // 64
    # Each warp sees every row, so they need not confer.
    layout: gl.constexpr = gl.BlockedLayout([(ROWS + 31) // 32], [32], [4], [0])
    turn = 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        first, slab = item // tiles * ROWS, item % tiles * SLABS + 2 * GROUP
        expert = gl.load(routing[1] + first // routing[4]).to(gl.int64)
        # An expert's last block is often nearly empty, and is then computed as a short one.
        is_short = False
        if ROWS > _SHORT:
            real = _routes(routing, first, ROWS, layout)[2]
            is_short = gl.max(gl.where(real, gl.arange(0, ROWS, layout), 0), 0) < _SHORT
        for AS_SHORT in gl.static_range(1 + (ROWS > _SHORT)):
            if ROWS <= _SHORT or is_short == (AS_SHORT == 1):
                x, y = _product(ring, turn, steps, GROUP, _SHORT if AS_SHORT else ROWS)
                gate = None if gates is None else gl.load(gates + first + _indices(x, 1))
                x = _gated(x, gate, bias, expert, _first_row(slab, w_rows, STAGE), w_rows, STAGE)
                y = _gated(y, gate, bias, expert, _first_row(slab + 1, w_rows, STAGE), w_rows, STAGE)
                place = _routes(routing, first, x.shape[1], gl.SliceLayout(1, _ROWS))
                if STAGE == 1:
                    _finish_stage1(finish, x, y, place, slab * 32, width, w_rows // 2, MODE, FNUZ)
                else:
                    _finish_stage2(finish[0], x, place, slab * 64, width, MODE)
                    _finish_stage2(finish[0], y, place, slab * 64 + 64, width, MODE)
        turn += steps


@gluon.jit
def _product(ring: gl.tuple, turn: gl.tensor, steps: gl.tensor, GROUP: gl.constexpr, ROWS: gl.constexpr) -> gl.tuple:
    """The sums of both slabs, each as [weights' rows, sorted rows]."""
    a_ring, _, scale_ring, filled, emptied = ring
    BUFFERS: gl.constexpr = scale_ring.shape[0]
    SPANS: gl.constexpr = scale_ring.shape[2] // 4
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    x, y = gl.zeros((64, ROWS), gl.float32, layout), gl.zeros((64, ROWS), gl.float32, layout)
    # Not a range of turns: Triton 3.6 drops a carried value that only bounds an inner loop.
    for step in range(steps):
        buffer = (turn + step) % BUFFERS
        mbarrier.wait(filled.index(buffer), (turn + step) // BUFFERS & 1)
        hopper.fence_async_shared()
        for span in gl.static_range(SPANS):
            x_words, x_scales = _weights(ring, buffer, span, 2 * GROUP)
            y_words, y_scales = _weights(ring, buffer, span, 2 * GROUP + 1)
            # Half a span at a time, since two whole ones would not fit the registers.
            for half in gl.static_range(2):
                rows = a_ring.index(buffer * SPANS + span).slice(0, ROWS).slice(64 * half, 64, 1).permute((1, 0))
                x = _added(x, decoded_weights(x_words[half], x_scales), rows)
                y = _added(y, decoded_weights(y_words[half], y_scales), rows)
        x, y = hopper.warpgroup_mma_wait(0, deps=(x, y))
        mbarrier.arrive(emptied.index(buffer))
    return x, y


@gluon.jit
def _weights(ring: gl.tuple, buffer: gl.tensor, SPAN: gl.constexpr, SLAB: gl.constexpr) -> gl.tuple:
    """The words of both halves of a span, and its scales."""
    _, w_ring, scale_ring, _, _ = ring
    slab = w_ring.index(buffer * (scale_ring.shape[1] // 64) + SLAB)
    words = slab.reshape((64, slab.shape[2])).slice(16 * SPAN, 16, 1).load(_WORDS)
    halves = gl.split(words.reshape((64, 4, 2, 2)).permute((0, 1, 3, 2)))
    scales = scale_ring.index(buffer).slice(64 * SLAB, 64).slice(4 * SPAN, 4, 1)
    return halves, scales.load(gl.SliceLayout(2, halves[0].type.layout))


@gluon.jit
def _added(total: gl.tensor, weights: gl.tensor, rows: gl.tensor) -> gl.tensor:
    """It starts this product, and waits for the one before."""
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)
    return hopper.warpgroup_mma_wait(1, deps=(hopper.warpgroup_mma(weights, rows, total, is_async=True),))


@gluon.jit
def _indices(tile: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return gl.expand_dims(gl.arange(0, tile.shape[AXIS], gl.SliceLayout(1 - AXIS, tile.type.layout)), 1 - AXIS)


@gluon.jit
def _gated(
    z: gl.tensor,
    gate: gl.tensor,
    bias: gl.tuple,
    expert: gl.tensor,
    first_row: gl.tensor,
    w_rows: gl.tensor,
    STAGE: gl.constexpr,
) -> gl.tensor:
    """Only stage 2 gates its bias."""
    if gate is not None and STAGE == 1:
        z *= gate
    if bias is not None:
        row = first_row + _indices(z, 0)
        z += gl.load(bias[0] + expert * bias[1] + row.to(gl.int64) * bias[2], row < w_rows, 0.0)
    if gate is not None and STAGE == 2:
        z *= gate
    return z


@gluon.jit
def _by_rows(tile: gl.tensor) -> gl.tensor:
    if tile.dtype.primitive_bitwidth == 32:  # Halves pass through an eighth of the shared memory.
        bits = tile.to(gl.uint32, bitcast=True)
        high, low = _by_rows((bits >> 16).to(gl.uint16)).to(gl.uint32), _by_rows(bits.to(gl.uint16)).to(gl.uint32)
        rows = (high << 16 | low).to(tile.dtype, bitcast=True)
    else:
        rows = gl.convert_layout(tile.permute((1, 0)), _ROWS)
    return rows


@gluon.jit
def _store(
    out: gl.tensor, stride: gl.tensor, place: gl.tuple, values: gl.tensor, first: gl.tensor, end: gl.tensor
) -> None:
    """Into the routes' rows, from the column `first`."""
    rows: gl.constexpr = gl.SliceLayout(1, values.type.layout)
    route, real = gl.convert_layout(place[1], rows)[:, None], gl.convert_layout(place[2], rows)[:, None]
    column = first + _indices(values, 1)
    gl.store(out + route.to(gl.int64) * stride + column, values, real & (column < end))


@gluon.jit
def _finish_stage1(
    finish: gl.tuple,
    g: gl.tensor,
    u: gl.tensor,
    place: gl.tuple,
    first: gl.tensor,
    width: gl.tensor,
    inter_dim: gl.tensor,
    ACTIVATION: gl.constexpr,
    FNUZ: gl.constexpr,
) -> None:
    out, out_scale, limit, beta, linear_beta = finish
    h = activate(g, u, limit, beta, linear_beta, ACTIVATION)
    if out_scale is None:
        _store(out, inter_dim // 32 * 32, place, _by_rows(h.to(gl.bfloat16)), first, width)
    else:
        codes, scales = quantize_mxfp8(_by_rows(h), FNUZ)
        _store(out, inter_dim // 32 * 32, place, codes, first, width)
        _store(out_scale, inter_dim // 32, place, scales, first // 32, width // 32)


@gluon.jit
def _finish_stage2(
    out: gl.tensor, y: gl.tensor, place: gl.tuple, first: gl.tensor, width: gl.tensor, OUT_MODE: gl.constexpr
) -> None:
    y = _by_rows(y.to(gl.bfloat16))
    if OUT_MODE == "atomic":
        column, token = first + _indices(y, 1), place[0].to(gl.int64)[:, None]
        gl.atomic_add(out + token * width + column, y, place[2][:, None] & (column < width), sem="relaxed")
    elif OUT_MODE == "bf16":
        _store(out, width, place, y, first, width)
    else:
        codes, scales = quantize_route_out(y.to(gl.float32))
        _store(out, width + width // 8, place, codes, first, width)
        _store(out + width, width + width // 8, place, scales, first // 8, width // 8)
