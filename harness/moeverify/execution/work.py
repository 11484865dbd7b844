"""The arithmetic and the memory traffic that a problem really needs, under the routing that it drew."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moeverify.cases.case import Case
from moeverify.formats import FORMATS
from moeverify.ops.problem import Problem


@dataclass(frozen=True)
class Work:
    flops: int
    # Each needed input read once, and each output written once.
    useful_bytes: int
    is_fp8: bool

    @staticmethod
    def of(problem: Problem[Any], output_bytes: int) -> "Work":
        case, routes = problem.case, problem.routes
        is_fp8 = any(FORMATS[name].is_fp8 for name in case.formats)
        if not routes.topk_ids.numel():  # Not every op routes its tokens.
            inputs = sum(operand.nbytes for operand in problem.operands.values())
            return Work(case.cost().flops, inputs + output_bytes, is_fp8)
        routing = routes.topk_ids.nbytes + (routes.topk_weights.nbytes if problem.applies_gates else 0)
        operands = problem.operands.items()
        return Work(
            case.cost().flops * int(routes.live.sum()) // case.routes,
            sum(_needed_bytes(problem, name, operand) for name, operand in operands) + routing + output_bytes,
            is_fp8,
        )


def _needed_bytes(problem: Problem[Any], name: str, operand: Tensor) -> int:
    """FP4 is stored two to a byte, so a tensor's own size counts it rightly."""
    case: Case = problem.case
    live = problem.routes.live
    if name in problem.token_operands:
        needed = live if operand.shape[:-1].numel() == case.routes else live.any(1)
        return operand.nbytes * int(needed.sum()) // needed.numel()
    if operand.shape[:1] == (case.E,):
        return operand.nbytes * len(torch.unique(problem.routes.topk_ids[live])) // case.E
    return operand.nbytes
