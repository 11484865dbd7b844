"""Routes from the metadata that a caller made. If that is invalid, no kernel is to blame for its output."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moeverify.cases.case import Case
from moeverify.outcome import Finding, Status
from moeverify.routing.blocked import BlockedRows
from moeverify.routing.routes import Routes
from moeverify.routing.sorted_rows import MALFORMED, PADDING

COUNTS = ("group_sizes", "group_ends", "group_starts")

_USUAL_BLOCKS = (4, 8, 16, 32, 48, 64, 128, 256, 512)
_UNINITIALISED = "Was the padding left uninitialised?"


class CallersFault(Finding):
    def __init__(self, problem: str) -> None:
        super().__init__(Status.INVALID, f"the caller's routing is invalid, so the kernel is not judged: {problem}")


def routes_of(
    case: Case,
    ids: Tensor | None,
    gates: Tensor | None,
    rows: BlockedRows | None,
    sorted_gates: Tensor | None,
    is_told_total: bool,
) -> Routes:
    if ids is not None and (at := _first(ids.flatten() < -1)) is not None:
        raise CallersFault(f"topk_ids holds {int(ids.flatten()[at])} for {_route(case, at)}; a dropped route is -1")
    if rows is not None:
        if problem := _problem(case, ids, rows, is_told_total):
            raise CallersFault(_wrong_block(case, ids, rows, is_told_total) + problem)
        place = rows.row_of_route(case.routes).reshape(case.T, case.top_k)
        ids = _at(rows.experts, place, -1)
        if sorted_gates is not None:
            found = _at(sorted_gates.float(), place, 1)
            differs = None if gates is None else _first(((found != gates) & (place >= 0) & ~gates.isnan()).flatten())
            if gates is not None and differs is not None:
                slot, theirs = int(place.flatten()[differs]), float(gates.flatten()[differs])
                held = f"sorted_weights[{slot}] is {float(sorted_gates[slot]):.9g}"
                raise CallersFault(f"{held}, but topk_weights has {theirs:.9g} for {_route(case, differs)}")
            gates = found if gates is None else gates
    assert ids is not None
    return Routes(ids.int(), torch.ones_like(ids, dtype=torch.float32) if gates is None else gates.float(), case.E)


def ids_of_groups(arrays: Mapping[str, Tensor], rows: int) -> tuple[Tensor, int]:
    """From some of the COUNTS: (the expert of each row or -1, as a column; the number of experts)."""
    zero = next(iter(arrays.values())).new_zeros(1, dtype=torch.int64)
    readings = {
        "group_sizes": lambda sizes: torch.cat((zero, sizes.cumsum(0))),
        "group_ends": lambda ends: torch.cat((zero, ends)),
        "group_starts": Tensor.long,
    }
    starts, *others = (readings[name](array) for name, array in arrays.items())
    if not all(torch.equal(starts, other) for other in others):
        raise CallersFault(f"{' and '.join(arrays)} disagree")
    if len(starts) < 2 or starts[0] or (starts.diff() < 0).any() or starts[-1] > rows:
        raise CallersFault(f"{next(iter(arrays))} must give groups that follow each other from row 0, in {rows} rows")
    ids = torch.searchsorted(starts, torch.arange(rows, device=starts.device), right=True) - 1
    return ids.masked_fill(ids == len(starts) - 1, -1).int()[:, None], len(starts) - 1


def _problem(case: Case, ids: Tensor | None, rows: BlockedRows, is_told_total: bool) -> str | None:
    name, experts_name, total_name = rows.names
    blocks = rows.total // rows.block
    if not 0 <= rows.total <= len(rows.routes):
        return f"{total_name} is {rows.total}, but {name} has {len(rows.routes)} slots"
    if rows.total % rows.block:
        return f"{total_name} is {rows.total}, which is no multiple of block_size_m = {rows.block}"
    if len(rows.block_experts) < blocks:
        return f"{experts_name} has {len(rows.block_experts)} entries for {blocks} blocks"
    routes, experts = rows.routes[: rows.total], rows.experts[: rows.total]
    real, slots = routes >= 0, torch.arange(rows.total, device=routes.device)
    if (at := _first(routes == MALFORMED)) is not None:
        return f"{name}[{at}] is negative, so it is neither a route nor padding. {_UNINITIALISED}"
    if (at := _first(real & ((experts < -1) | (experts >= case.E)))) is not None:
        block = f"{experts_name}[{at // rows.block}] is {int(experts[at])}, for the block that holds {name}[{at}]"
        return f"{block}, but there are {case.E} experts"
    if ids is not None:
        # A block of expert -1 holds routes that another rank serves.
        owners = ids.flatten()[routes.clamp(min=0)] if case.routes else experts
        if (at := _first(real & (owners != experts) & (experts != -1))) is not None:
            holds = f"{name}[{at}], in a block of expert {int(experts[at])}, holds {_route(case, int(routes[at]))}"
            return f"{holds}, which topk_ids sends to expert {int(owners[at])}. {_UNINITIALISED}"
    earliest = slots.new_full((case.routes + 1,), rows.total).scatter_reduce_(0, routes + 1, slots, "amin")[routes + 1]
    if (at := _first(real & (earliest != slots))) is not None:
        holds = f"{name}[{at}] holds {_route(case, int(routes[at]))}"
        return f"{holds}, as {name}[{int(earliest[at])}] does. {_UNINITIALISED}"
    if (at := _first(real[1:] & (routes[:-1] == PADDING) & (slots[1:] % rows.block != 0))) is not None:
        return f"{name}[{at + 1}] holds a route, but follows padding in its block. {_UNINITIALISED}"
    if ids is not None:
        live = (ids.flatten() >= 0) & (ids.flatten() < case.E)
        if (at := _first(live & (rows.row_of_route(case.routes) < 0))) is not None:
            return f"{_route(case, at)} is in no slot of {name} below the padded total of {rows.total}"
    elif is_told_total and (at := _first(~real[:: rows.block])) is not None:
        return f"{name}[{at * rows.block}] begins a block that holds only padding"
    return None


def _wrong_block(case: Case, ids: Tensor | None, rows: BlockedRows, is_told_total: bool) -> str:
    for block in _USUAL_BLOCKS:
        total = rows.total if is_told_total else len(rows.routes) // block * block
        if not _problem(case, ids, replace(rows, block=block, total=total), is_told_total):
            return f"it was sorted in blocks of {block}, but block_size_m is {rows.block}. As a result, "
    return ""


def _at(values: Tensor, place: Tensor, otherwise: int) -> Tensor:
    return torch.cat((values, values.new_full((1,), otherwise)))[place]


def _first(mask: Tensor) -> int | None:
    return int(mask.nonzero()[0]) if mask.any() else None


def _route(case: Case, flat: int) -> str:
    return "token {}, slot {}".format(*divmod(flat, case.top_k))
