"""Refusing dropped routes for aiter's reduces, which read a row for every route.

Only the ids tell for certain, and reading them makes the host wait. That would break a graph's capture, and hide a
launch on the wrong stream. Both of those checks call from a side stream, so there the case decides instead.
"""

from typing import Any

import torch
from torch import Tensor

_REASON = "aiter's reduce reads a row for every route, so none can be dropped"
_ON_A_SIDE_STREAM = ("stream", "graph")
_DROPPING_NOTHING = ("uniform", "skewed", "hot", "empty", "balanced", "few")


def require_no_dropped_ids(topk_ids: Tensor, experts: int) -> None:
    if not _is_on_a_side_stream() and bool(((topk_ids < 0) | (topk_ids >= experts)).any()):
        raise NotImplementedError(_REASON)


def supports_routing(case: Any) -> bool:
    """For `supports`. It raises, since False would give no reason."""
    if case.sequence in _ON_A_SIDE_STREAM and case.routing not in _DROPPING_NOTHING:
        raise NotImplementedError(_REASON)
    return True


def _is_on_a_side_stream() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.current_stream() != torch.cuda.default_stream()
