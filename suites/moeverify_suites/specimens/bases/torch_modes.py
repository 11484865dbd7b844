"""Stage 2 in PyTorch, through a buffer of routes, in every output mode. And the reduce of that buffer."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moeverify_references import E4M3FN, decode_e8m0, encode
from moeverify_references.route_out import GROUP, decode_route_out, route_scale_codes
from moeverify_references.routing import SLOT_SHIFT
from moeverify_suites.specimens.bases.torch_products import TorchProducts

_ELEMENTS_AT_ONCE = 1 << 26


def group_maxima(rows: Tensor, size: int = GROUP) -> Tensor:
    return torch.unflatten(rows.abs(), -1, (-1, size)).amax(-1)


@dataclass
class TorchReduce:
    decode: Callable[[Tensor], Tensor] = decode_route_out
    # From fp32 [tokens, top_k, D].
    add: Callable[[Tensor], Tensor] = lambda rows: rows.sum(1)

    def __call__(self, route_out: Tensor, top_k: int, out_mode: str = "bf16") -> Tensor:
        if out_mode == "fp8":
            route_out = torch.unflatten(route_out, 0, (len(route_out) // top_k, top_k))
        parts = route_out.split(max(1, _ELEMENTS_AT_ONCE // top_k // route_out.shape[2]))
        return torch.cat([self.add((self.decode(p) if out_mode == "fp8" else p).float()).bfloat16() for p in parts])


@dataclass
class TorchModes(TorchProducts):
    # From the sorted rows of some routes and their flat ids, which rows of `a` to read under `sorted_rows`.
    row_of: Callable[[Tensor, Tensor], Tensor] = lambda rows, routes: rows
    # Whether each global id is of an expert of this rank.
    is_held: Callable[[Tensor, Tensor], Tensor] = lambda ids, mask: mask[ids.clamp(min=0)] != 0
    scales: Callable[[Tensor], Tensor] = lambda rows: route_scale_codes(group_maxima(rows))
    to_fp8: Callable[[Tensor], Tensor] = lambda scaled: encode(scaled, E4M3FN)
    start: Callable[..., Tensor] = Tensor.new_zeros
    add_atomically: Callable[[Tensor, Tensor], Tensor] = torch.add
    reducer: TorchReduce = field(default_factory=TorchReduce)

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
        block_size_m: int,
        out_mode: str = "bf16",
        sorted_rows: bool = False,
        expert_mask: Tensor | None = None,
        reduce: bool = True,
    ) -> Tensor:
        (tokens, top_k), model_dim = topk_ids.shape, w.shape[1]
        ids = sorted_ids[: int(num_valid_ids[0])].long()
        token, slot = ids & (1 << SLOT_SHIFT) - 1, ids >> SLOT_SHIFT
        experts = sorted_expert_ids.repeat_interleave(block_size_m)[: len(ids)]
        experts = experts.masked_fill((token >= tokens) | (slot >= top_k), -1)
        width, dtype = (model_dim * 9 // 8, torch.uint8) if out_mode == "fp8" else (model_dim, torch.bfloat16)
        buffer = w.new_empty((tokens, top_k, width), dtype=dtype)
        for expert in experts[experts >= 0].unique().tolist():
            weights = self.weights(w, w_scale, expert, a.shape[-1])
            for rows in (experts == expert).nonzero().flatten().split(_ELEMENTS_AT_ONCE // max(weights.shape)):
                route = (token[rows], slot[rows])
                source = (self.row_of(rows, token[rows] * top_k + slot[rows]),) if sorted_rows else route
                y = self.product(self.activations(a, a_scale, source, a.shape[-1]), weights)
                y = (y * sorted_weights[rows, None]).bfloat16()
                buffer[route] = self._in_mxfp8(y) if out_mode == "fp8" else y
        if reduce:
            buffer[~((topk_ids >= 0) & (expert_mask is None or self.is_held(topk_ids, expert_mask)))] = 0
        if out_mode == "atomic":
            out = self.start(buffer, (tokens, model_dim))
            for addend in reversed(buffer.unbind(1)):
                out = self.add_atomically(out, addend)
            return out
        buffer = buffer.flatten(0, 1) if out_mode == "fp8" else buffer
        return self.reducer(buffer, top_k, out_mode) if reduce else buffer

    def _in_mxfp8(self, rows: Tensor) -> Tensor:
        scales = self.scales(rows)
        return torch.cat((self.to_fp8(rows / decode_e8m0(scales).repeat_interleave(GROUP, -1)), scales), -1)
