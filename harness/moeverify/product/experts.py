"""The expert product, in float64 with all that its bounds need, and in plain PyTorch to be timed beside a kernel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from moeverify.cases.case import Slot
from moeverify.formats.operand import EVERYTHING, Operand
from moeverify.oracle.expectation import in_batches, rows_per_piece
from moeverify.oracle.summation import Sums
from moeverify.routing.routes import Routes
from moeverify_references import align_routes
from moeverify_references.routing import routes_by_expert

SumsType = TypeVar("SumsType", bound=Sums)
# From the flat ids of some routes of one expert, and two float64 matrices, the sums of their product. Where the second
# is the weights, all three have a further leading axis, over several experts.
Multiply = Callable[[Tensor, Tensor, Tensor], SumsType]

# So many pieces' worth of decoded operands are held at once.
_DECODED_PIECES = 8
# A CPU has no launches to save, and is slower on a batch that outgrows its caches.
_MOST_BATCHED_ON_CPU = 1 << 20
# torch._grouped_mm wants each group to begin on a 16-byte boundary.
_GROUP_ALIGNMENT = 8


def expert_products(
    rows: Operand, other: Operand, routes: Routes, multiply: Multiply[SumsType], columns: slice = EVERYTHING
) -> Iterator[tuple[Tensor, SumsType]]:
    """Batches of (rows of the result, the sums for these columns of them). Only experts with routes have any.

    If `other` is the experts' weights, the result has a row for each route, and the sum runs along the last axis of
    `rows`. If it has rows too, the result is a matrix for each expert, and the sum runs over that expert's routes.
    """
    products = _with_weights if "expert" in other.slot.axes else _over_routes
    pieces = products(rows, other, routes, multiply, columns)
    for batch in in_batches((piece, piece[1].value.numel()) for piece in pieces):
        indices, sums = zip(*batch, strict=True)
        yield (torch.cat(indices), type(sums[0]).joined(sums)) if len(batch) > 1 else batch[0]


def terms_of_row(rows: Operand, other: Operand, routes: Routes, result: Slot, row: int) -> dict[str, Tensor]:
    """As `Problem.terms_of`, for a product whose gates are in `routes`."""
    ids, top_k, width = routes.topk_ids.flatten(), routes.top_k, result.shape[-1]
    if "expert" in result.axes:
        expert, output = divmod(row, result.shape[1])
        own = (ids == expert).nonzero().flatten()
        factors = rows.decode(row_index(rows.slot, own, top_k))[:, output, None] * routes.gates_of(own)
        return {"the expert's route": factors * other.decode(row_index(other.slot, own, top_k))}
    own = torch.arange(len(ids), device=ids.device).view(-1, 1 if "slot" in result.axes else top_k)[row]
    by_slot = torch.zeros((len(own), width), dtype=torch.float64, device=ids.device)
    by_depth = by_slot.new_zeros((rows.slot.used_width, width))
    for slot, route in enumerate(own[:, None]):
        if routes.live.flatten()[route]:
            left = rows.decode(row_index(rows.slot, route, top_k))
            terms = routes.gates_of(route) * left.T * _matrices(rows, other, ids[route], EVERYTHING)[0]
            by_slot[slot] = terms.sum(0)
            by_depth += terms[: len(by_depth)]
    return {**({"slot": by_slot} if len(own) > 1 else {}), list(rows.slot.axes)[-1]: by_depth}


def row_index(slot: Slot, routes: Tensor, top_k: int) -> Tensor:
    """The row that each of these routes reads."""
    return routes if "slot" in slot.axes else routes // top_k


def _with_weights(
    rows: Operand, weights: Operand, routes: Routes, multiply: Multiply[SumsType], columns: slice
) -> Iterator[tuple[Tensor, SumsType]]:
    """Experts with about as many routes are multiplied together, since a GPU would otherwise wait for each launch."""
    depth, outputs = rows.slot.used_width, weights.slot.shape[1 if _sums_last_axis(rows, weights) else 2]
    width, ids = len(range(outputs)[columns]), routes.topk_ids.flatten()
    most_decoded = _DECODED_PIECES * rows_per_piece(depth)
    waiting = sorted((own for _, own in routes_by_expert(routes.topk_ids, routes.num_experts)), key=len, reverse=True)
    step = min(rows_per_piece(width), most_decoded)
    most_together = most_decoded if ids.is_cuda else min(most_decoded, _MOST_BATCHED_ON_CPU // depth)
    while waiting:
        height = len(waiting[0])
        together = max(1, min(step // height, most_together // (height + width)))
        batch, waiting = waiting[:together], waiting[together:]
        padded = pad_sequence(batch, batch_first=True, padding_value=-1)
        right = _matrices(rows, weights, ids[padded[:, 0]], columns)
        for some in padded.split(step, dim=1):
            # Padding repeats its expert's first route. The count of the rest is known, so nothing waits for the GPU.
            own = torch.where(some < 0, padded[:, :1], some)
            count = sum(map(len, batch)) if together > 1 else some.numel()
            kept = (some.flatten() < 0).argsort(stable=True)[:count]
            left = rows.decode(row_index(rows.slot, own.flatten(), routes.top_k)).unflatten(0, own.shape)
            yield own.flatten()[kept], multiply(own, left, right).rows(kept)


def _matrices(rows: Operand, weights: Operand, experts: Tensor, columns: slice) -> Tensor:
    """These experts' weights for these columns of the result, as [experts, depth, columns]."""
    height = weights.slot.shape[1]
    index = experts[:, None] * height + torch.arange(height, device=experts.device)
    if _sums_last_axis(rows, weights):
        return torch.unflatten(weights.decode(index[:, columns].flatten()), 0, (len(experts), -1)).mT
    return torch.unflatten(weights.decode(index.flatten(), columns), 0, index.shape)


def _over_routes(
    rows: Operand, other: Operand, routes: Routes, multiply: Multiply[SumsType], columns: slice
) -> Iterator[tuple[Tensor, SumsType]]:
    for expert, own in routes_by_expert(routes.topk_ids, routes.num_experts):
        left = rows.decode(row_index(rows.slot, own, routes.top_k)).T
        right = other.decode(row_index(other.slot, own, routes.top_k), columns)
        result_rows = expert * len(left) + torch.arange(len(left), device=left.device)
        step = rows_per_piece(right.shape[1])
        for some_rows, some_left in zip(result_rows.split(step), left.split(step), strict=True):
            yield some_rows, multiply(own, some_left, right)


def _sums_last_axis(rows: Operand, weights: Operand) -> bool:
    return list(rows.slot.axes)[-1] == list(weights.slot.axes)[-1]


@dataclass(frozen=True)
class Groups:
    """For baselines: flat route ids in order of expert, which of them are padding, and where each expert's end."""

    routes: Tensor
    padding: Tensor
    ends: Tensor

    @staticmethod
    def of(routes: Routes) -> "Groups":
        ids, experts, total = align_routes(routes.topk_ids, routes.num_experts, _GROUP_ALIGNMENT)
        ids = ids[: int(total)].long()
        padding = ids == routes.topk_ids.numel()
        blocks = experts[: int(total) // _GROUP_ALIGNMENT].bincount(minlength=routes.num_experts)
        return Groups(ids.masked_fill(padding, 0), padding, (blocks.cumsum(0) * _GROUP_ALIGNMENT).int())

    def gates(self, routes: Routes) -> Tensor:
        """As a bf16 column, with zeros for the padding."""
        return routes.topk_weights.flatten()[self.routes].masked_fill(self.padding, 0).bfloat16()[:, None]

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        return torch._grouped_mm(left, right, offs=self.ends)


def in_bf16(operand: Operand) -> Tensor:
    """For baselines: a matrix, or one for each expert. It keeps its padding, and is decoded a part at a time."""
    if operand.scales is None:
        return operand.values.bfloat16()
    whole, shape = replace(operand, slot=replace(operand.slot, padding=0)), operand.slot.shape
    result = operand.values.new_empty(shape, dtype=torch.bfloat16).flatten(0, -2)
    step = rows_per_piece(shape[-1])
    for first in range(0, len(result), step):
        result[first : first + step] = whole.decode(slice(first, first + step))
    return result.view(shape) if "expert" in operand.slot.axes else result
