"""Operands in the storage order that a kernel declares, or that a case asks for."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moeverify.operands.poison import Poison, as_bits
from moeverify.operands.sorted_rows import SortedRows
from moeverify.outcome import Finding, Status
from moeverify_references import layouts


def by_sorted_row(rows: Tensor, order: SortedRows, top_k: int, poison: Poison) -> Tensor:
    """From a row for each token [T, C] or route [T, top_k, C], one for each row of every block. Padding is poison."""
    place = order.row_of_route(len(rows) * top_k)
    routes = (place >= 0).nonzero().flatten()
    shape = (len(order.block_experts) * order.block, rows.shape[-1])
    result = torch.full(shape, poison.bits(rows.dtype), dtype=as_bits(rows).dtype, device=rows.device)
    result[place[routes]] = as_bits(rows)[(routes // top_k, routes % top_k)[: rows.dim() - 1]]
    return result.view(rows.dtype)


def preshuffled(
    name: str, steps: Sequence[str], arguments: Mapping[str, Any], order: SortedRows | None, top_k: int, poison: Poison
) -> Tensor:
    """A shape that a layout cannot hold is one that the kernel does not support."""
    tensor: Tensor = arguments[name]
    for step in steps:
        try:
            if step == "tiled":
                assert order is not None
                by_row = by_sorted_row(tensor, order, top_k, poison)
                tensor = layouts.shuffle_scales(by_row, row_multiple=32, fill=poison.byte(tensor.dtype))
            else:
                tensor = _rearranged(tensor, step, is_scale=name.endswith("_scale"))
        except ValueError as error:
            raise Finding(Status.UNSUPPORTED, f"{name} has no {step} layout: {error}") from None
    return tensor


def _rearranged(tensor: Tensor, step: str, is_scale: bool) -> Tensor:
    match step:
        case "gate_up_tiles":
            return layouts.interleave_gate_up(tensor)
        case "gate_up_rows":
            return layouts.interleave_gate_up(tensor, tile=1)
        case "shuffled":
            return layouts.shuffle_scales(tensor) if is_scale else layouts.shuffle_weights(tensor)
        case "cdna4":
            return layouts.to_cdna4_scales(tensor)
        case _:
            return layouts.to_gfx1250_scales(tensor)
