"""The steps of a layer, each judged on what the kernel itself gave that step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moeverify.operands.routes import Routes
from moeverify.ops.problem import Problem
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.expectation import Piece, rows_per_piece
from moeverify.verdict.judge import Verdict, judge
from moeverify.verdict.output import Output, OutputForm
from moeverify.verdict.summation import Numerics


@dataclass(frozen=True)
class Step:
    name: str
    verdict: Verdict
    output: Output
    problem: Problem[Any]

    @staticmethod
    def of_stage(name: str, problem: Problem[Any], output: Output, numerics: Numerics) -> "Step":
        verdict = problem.judge(output, problem.output_form(()), lambda: problem.expected(numerics), numerics)
        return Step(name, verdict, output, problem)


def judge_input(x: Tensor, routes: Routes, quantized: Output) -> Verdict:
    """By decoded value and scale rule, as stage 1's output is. A token with no route need not be quantised."""

    def pieces() -> Iterator[Piece]:
        tokens = routes.live.any(1).nonzero().flatten()
        for rows in tokens.split(rows_per_piece(x.shape[1])) if len(tokens) else ():
            yield Piece(rows, Estimate.exactly(x[rows].to(torch.float64)))

    form = OutputForm({"token": len(x), "d": x.shape[1]}, x.device, None, quantized.values.dtype)
    return judge(quantized, form, pieces(), None)
