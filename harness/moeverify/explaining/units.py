"""A unit is the part of an output that one route can reach: an expert's matrix, a token's row, or its own row."""

import torch
from torch import Tensor

from moeverify.operands.routes import Routes
from moeverify.verdict.output import OutputForm


def rows_per_unit(form: OutputForm) -> int:
    return form.rows // form.axes["expert"] if "expert" in form.axes else 1


def unit_of_routes(routes: Routes, form: OutputForm) -> Tensor:
    """Of the shape of topk_ids. What it holds for a dropped route has no meaning."""
    ids = routes.topk_ids
    if "expert" in form.axes:
        return ids.long().clamp(0, routes.num_experts - 1)
    flat = torch.arange(ids.numel(), device=ids.device).reshape(ids.shape)
    return flat if "slot" in form.axes else flat // ids.shape[1]


def by_unit(rows: Tensor, form: OutputForm) -> Tensor:
    """From a mask of rows, the mask of the units that have any."""
    return rows.reshape(-1, rows_per_unit(form)).any(1)
