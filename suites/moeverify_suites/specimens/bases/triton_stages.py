"""The launchers of both stages in Triton, on the packed routing layout."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_references import Activation
from moeverify_suites.specimens.bases.jit import jit_unspecialised
from moeverify_suites.specimens.bases.triton_route_tiles import ACTIVATIONS, route_tiles

_REDUCE_TOKENS, _REDUCE_COLUMNS = 32, 128


@dataclass(frozen=True)
class Tiling:
    rows: int = 64
    columns: int = 64
    block_k: int = 128
    # Multiply unscaled FP8 blocks of 32, and scale each product.
    scales_after: bool = False
    fault: str = ""


def _launch(
    tiling: Tiling,
    outputs: tuple[Tensor, Tensor | None],
    operands: tuple[Tensor, Tensor, Tensor, Tensor],
    bias: Tensor | None,
    routing: tuple[Tensor, Tensor, Tensor, Tensor],
    sort_block: int,
    doweight: bool,
    depth: int,
    width: int,
    activation: Activation | None = None,
) -> None:
    """`a` and its scales have a row per route. With no activation this is stage 2, atomic if the output is 2-D."""
    (tokens, top_k, _), w, out = operands[0].shape, operands[2], outputs[0]
    if not tokens:
        return
    settings = activation or Activation()
    row_tiles, tiles = len(routing[0]) // min(sort_block, tiling.rows), triton.cdiv(width, tiling.columns)
    strided: list[Any] = [part for operand in operands for part in (operand.view(torch.uint8), *operand.stride())]
    route_tiles[(tiles, row_tiles) if tiling.fault == "rows on grid axis y" else (row_tiles * tiles,)](
        *outputs,
        *strided,
        w.new_zeros(w.shape[:2], dtype=torch.float32) if bias is None else bias.contiguous(),
        *routing,
        tokens,
        top_k,
        sort_block,
        int(doweight),
        depth,
        out.shape[-1],
        width,
        ACTIVATIONS.index(settings.name),
        float(settings.limit),
        float(settings.situ_beta),
        float(settings.situ_linear_beta),
        STAGE=2 if activation is None else 1,
        FNUZ=operands[0].dtype == torch.float8_e4m3fnuz,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        BLOCK_K=tiling.block_k,
        SCALES_AFTER=tiling.scales_after,
        ATOMIC=out.dim() == 2,
        FAULT=tiling.fault,
    )


@dataclass
class TritonStage1:
    tiling: Tiling = Tiling()
    mx_output: bool = True

    def __call__(
        self,
        a: Tensor,
        a_scale: Tensor,
        w: Tensor,
        w_scale: Tensor,
        sorted_ids: Tensor,
        sorted_weights: Tensor,
        sorted_expert_ids: Tensor,
        num_valid_ids: Tensor,
        top_k: int,
        block_size_m: int = 32,
        activation: str = "silu",
        swiglu_limit: float | None = None,
        situ_beta: float = 4.0,
        situ_linear_beta: float = 25.0,
        bias: Tensor | None = None,
        doweight: bool = False,
        inter_dim_pad: int = 0,
    ) -> Tensor | tuple[Tensor, Tensor]:
        (tokens, model_dim), inter_dim = a.shape, w.shape[1] // 2
        out = w.new_empty((tokens, top_k, inter_dim), dtype=torch.uint8 if self.mx_output else torch.bfloat16)
        out_scale = w.new_empty((tokens, top_k, inter_dim // 32)) if self.mx_output else None
        _launch(
            self.tiling,
            (out, out_scale),
            (a[:, None].expand(-1, top_k, -1), a_scale[:, None].expand(-1, top_k, -1), w, w_scale),
            bias,
            (sorted_ids, sorted_weights, sorted_expert_ids, num_valid_ids),
            block_size_m,
            doweight,
            model_dim,
            inter_dim - inter_dim_pad,
            Activation(activation, swiglu_limit, situ_beta, situ_linear_beta),
        )
        return out if out_scale is None else (out.view(a.dtype), out_scale)


@dataclass
class TritonStage2:
    tiling: Tiling = Tiling()
    # Routes are added atomically in fp32, or else stored in a bf16 workspace and then summed.
    atomic: bool = False
    workspace: Callable[[Tensor, tuple[int, ...]], Tensor] = Tensor.new_empty
    reduce_stream: Callable[[], AbstractContextManager[object]] = nullcontext

    def __call__(
        self,
        a: Tensor,
        a_scale: Tensor,
        w: Tensor,
        w_scale: Tensor,
        topk_ids: Tensor,
        sorted_ids: Tensor,
        sorted_weights: Tensor,
        sorted_expert_ids: Tensor,
        num_valid_ids: Tensor,
        block_size_m: int = 32,
        bias: Tensor | None = None,
        doweight: bool = True,
        inter_dim_pad: int = 0,
        config: Tiling | None = None,
    ) -> Tensor:
        (tokens, top_k, inter_dim), model_dim, tiling = a.shape, w.shape[1], config or self.tiling
        out = w.new_zeros((tokens, model_dim), dtype=torch.float32 if self.atomic else torch.bfloat16)
        routes = out if self.atomic else self.workspace(out, (tokens, top_k, model_dim))
        _launch(
            tiling,
            (routes, None),
            (a, a_scale, w, w_scale),
            bias,
            (sorted_ids, sorted_weights, sorted_expert_ids, num_valid_ids),
            block_size_m,
            doweight,
            inter_dim if tiling.fault == "sums padded columns" else inter_dim - inter_dim_pad,
            model_dim,
        )
        if tokens and not self.atomic:
            ids = topk_ids.contiguous()
            with self.reduce_stream():
                _sum_slots[(triton.cdiv(tokens, _REDUCE_TOKENS) * triton.cdiv(model_dim, _REDUCE_COLUMNS),)](
                    out, routes, ids, tokens, top_k, len(w), model_dim, _REDUCE_TOKENS, _REDUCE_COLUMNS, tiling.fault
                )
        return out.bfloat16()


@jit_unspecialised
def _sum_slots(
    out: tl.tensor,
    routes: tl.tensor,
    topk_ids: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    num_experts: tl.tensor,
    model_dim: tl.tensor,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    tiles = (model_dim + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // tiles * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (token < tokens) & (column < model_dim)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for slot in range(tl.minimum(top_k, 8) if FAULT == "eight slots" else top_k):
        route = token * top_k + slot
        expert = tl.load(topk_ids + route, token < tokens, -1)
        written = inside & (expert < num_experts)
        if FAULT != "sums dropped slots":
            written = written & (expert >= 0)
        offsets = route * model_dim + column
        if FAULT == "32-bit workspace offsets":
            offsets = offsets.to(tl.int32)
        total += tl.load(routes + offsets, written, 0.0).to(tl.float32)
    tl.store(out + token * model_dim + column, total.to(tl.bfloat16), inside)
