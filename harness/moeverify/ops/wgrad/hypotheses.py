"""What a wgrad kernel in particular may be doing wrong."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partialmethod

import torch
from torch import Tensor

from moeverify.causes import Cause
from moeverify.operands.routes import Routes
from moeverify.operands.sorted_rows import PADDING, SortedRows
from moeverify.ops._gradients.hypotheses import MOST_GATHERED_ELEMENTS, gradient_hypotheses, truncated_gatings
from moeverify.ops.hypothesis import TILES, Hypothesis, Scene, varied, with_fields, with_operands
from moeverify.ops.narrowing import DECLARE_ACCUMULATION, Summation, narrow_summations
from moeverify.ops.wgrad.problem import WgradProblem
from moeverify.verdict.expectation import Piece, rows_per_piece, zero_pieces
from moeverify.verdict.summation import Numerics
from moeverify_references.routing import routes_by_expert

# Beyond this, a hypothesis would cost more than the case itself.
_MOST_PARTIAL_SUMS = 300


def hypotheses(scene: Scene[WgradProblem]) -> Iterator[Hypothesis]:
    problem, case = scene.problem, scene.problem.case
    yield from gradient_hypotheses(problem)
    yield from _narrow_sums(scene)
    if case.routes * (case.N + case.K) <= MOST_GATHERED_ELEMENTS:
        yield from _truncated_gating(problem)
        if scene.sorted_rows and case.routes:
            yield from _padding(problem, scene.sorted_rows)
            yield from _other_blocks(problem, scene.sorted_rows)


def _summing(problem: WgradProblem, routes: Tensor, experts: Tensor, gates: Tensor | None = None) -> WgradProblem:
    """The problem in which these routes, each as a token of its own, go to these experts."""
    operands = {name: problem.rows_of(name, routes) for name in problem.operands}
    gates = problem.routes.topk_weights.flatten()[routes] if gates is None else gates
    plain = with_fields(problem, T=len(routes), top_k=1, grad_per_route=False, input_per_route=False)
    return replace(plain, routes=Routes(experts[:, None], gates[:, None], problem.case.E), operands=operands)


def _truncated_gating(problem: WgradProblem) -> Iterator[Hypothesis]:
    if not problem.case.gated or problem.case.is_exact:
        return
    gates = problem.routes.topk_weights.reshape(-1, 1)
    routes = torch.arange(problem.case.routes, device=problem.device)
    spread = _summing(problem, routes, problem.routes.topk_ids.flatten(), torch.ones_like(gates[:, 0]))
    for name, rows in spread.operands.items():
        for words, gated in truncated_gatings(name, rows, gates, problem.format):
            yield Hypothesis(Cause.TRUNCATION, words, with_fields(with_operands(spread, **{name: gated}), gated=False))


def _padding(problem: WgradProblem, rows: SortedRows) -> Iterator[Hypothesis]:
    routes, experts, last = rows.routes[: rows.total], rows.experts[: rows.total], problem.case.routes - 1
    padding = routes == PADDING
    if not padding.any():
        return
    for words, stand_in in (("the first token", 0), ("the last token", last)):
        filled = routes.masked_fill(padding, stand_in).clamp(min=0)
        summed = _summing(problem, filled, experts)
        yield Hypothesis(Cause.PADDING_SUMMED, f"padding rows are summed as {words}", summed)
        if problem.case.gated:
            ungated = _summing(problem, filled, experts, summed.routes.topk_weights[:, 0].masked_fill(padding, 1))
            yield Hypothesis(Cause.PADDING_SUMMED, f"padding rows are summed as {words}, with a gate of 1", ungated)


def _other_blocks(problem: WgradProblem, rows: SortedRows) -> Iterator[Hypothesis]:
    def summing(sorted_rows: Tensor, experts: Tensor) -> WgradProblem:
        routes = rows.routes[sorted_rows.clamp(max=len(rows.routes) - 1)]
        real = (routes >= 0) & (sorted_rows < len(rows.routes))
        return _summing(problem, routes[real], experts[real])

    everything = torch.arange(len(rows.experts), device=problem.device)
    for words, end in (("the block at", rows.total + rows.block), ("every block from", len(everything))):
        beyond = summing(everything[:end], rows.experts[:end])
        yield Hypothesis(Cause.OTHER_BLOCKS_SUMMED, f"{words} the padded total is summed too", beyond)
    owners = rows.block_experts[: rows.total // rows.block]
    spans = {"sort block": (owners, torch.ones_like(owners)), "expert": owners.unique_consecutive(return_counts=True)}
    for words, (experts, blocks) in spans.items():
        first = (blocks.cumsum(0) - blocks) * rows.block
        for tile in (tile for tile in TILES[:4] if tile > rows.block):
            lengths = (blocks * rows.block + tile - 1) // tile * tile
            shifts = (first - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
            read = shifts + torch.arange(len(shifts), device=problem.device)
            yield Hypothesis(
                Cause.OTHER_BLOCKS_SUMMED,
                f"whole tiles of {tile} sorted rows are summed, past the end of each {words}",
                summing(read, experts.repeat_interleave(lengths)),
            )


def _narrow_sums(scene: Scene[WgradProblem]) -> Iterator[Hypothesis]:
    problem, routes = scene.problem, scene.problem.routes
    most = int(routes.topk_ids[routes.live].bincount(minlength=1).max())
    order = scene.sorted_rows and scene.sorted_rows.row_of_route(problem.case.routes)
    for size in (size for size in TILES if size < most <= size * _MOST_PARTIAL_SUMS):
        for words, summation in narrow_summations(-(-most // size)):
            yield Hypothesis(
                Cause.NARROW_ACCUMULATION,
                f"routes are summed {size} at a time, and {words.format(problem.format.name)}. {DECLARE_ACCUMULATION}",
                varied(problem, expected=partialmethod(_in_partial_sums, size, summation, order)),
            )


def _in_partial_sums(
    problem: WgradProblem, size: int, summation: Summation, order: Tensor | None, numerics: Numerics
) -> Iterator[Piece]:
    case = problem.case
    for expert, routes in routes_by_expert(problem.routes.topk_ids, case.E):
        parts = (routes if order is None else routes[order[routes].argsort()]).split(size)
        step = max(1, rows_per_piece(case.K) // (8 * len(parts)))
        for first in range(0, case.N, step):
            rows = slice(first, first + step)
            total = summation([problem.partial_sum(part, rows, numerics) for part in parts], problem.format)
            yield Piece(expert * case.N + first + torch.arange(len(total.value), device=problem.device), total)
    yield from zero_pieces(problem.idle_rows(problem.routes.topk_ids), case.K)
