"""Which experts each token goes to, and with which gates."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeverify.cases.case import Case
from moeverify.cases.draws import Draws

LEAST_EXACT_GATE = 0.25

_ENDS = 8
_SCORES_AT_ONCE = 1 << 24
INT32_MAX = (1 << 31) - 1
_NEVER = 1 << 46


@dataclass(frozen=True)
class Routes:
    topk_ids: Tensor
    topk_weights: Tensor
    num_experts: int

    @staticmethod
    def none(rows: Tensor) -> "Routes":
        """For an op that routes nothing."""
        gates = rows.new_zeros((len(rows), 0), dtype=torch.float32)
        return Routes(gates.int(), gates, 0)

    @staticmethod
    def all_live(case: Case, device: torch.device) -> "Routes":
        ids = torch.arange(case.top_k, dtype=torch.int32, device=device).repeat(case.T, 1)
        return Routes(ids, torch.ones_like(ids, dtype=torch.float32), case.E)

    @property
    def top_k(self) -> int:
        return self.topk_ids.shape[1]

    @property
    def live(self) -> Tensor:
        return (self.topk_ids >= 0) & (self.topk_ids < self.num_experts)

    @property
    def anchors(self) -> Tensor:
        """The first live token and the last token. They keep plain data, so that no answer is all zero."""
        live = self.live.any(1)
        anchors = live & (live.cumsum(0) == 1)
        anchors[-1:] = True
        return anchors

    def contributing(self, gated: bool) -> "Routes":
        """Less the routes that a zero gate removes whatever their rows hold."""
        return self.without(self.topk_weights == 0) if gated else self

    def without(self, lost: Tensor) -> "Routes":
        return replace(self, topk_ids=self.topk_ids.masked_fill(lost, -1))

    def gates_of(self, routes: Tensor) -> Tensor:
        """As a float64 column, for these flat ids."""
        return self.topk_weights.flatten()[routes][..., None].double()

    def of_tokens(self, tokens: Tensor) -> "Routes":
        return Routes(self.topk_ids[tokens], self.topk_weights[tokens], self.num_experts)


def draw_routes(case: Case, draws: Draws) -> Routes:
    ids = {"balanced": _balanced, "few": _few}.get(case.routing, _lowest_scores)(case, draws)
    if case.extra == "duplicate_ids":
        ids[::2, -1] = ids[::2, 0]
    ids = torch.where(_dropped(case, draws, ids), -1, ids)
    if case.extra == "large_ids":
        beyond = draws.choice("large ids", [case.E, case.E + 1, 1 << 20, INT32_MAX], *ids.shape)
        ids = torch.where(_all_but_the_last(draws.one_in("has large id", 3, *ids.shape)), beyond, ids)
    ids[case.local_tokens :] = -1
    routes = Routes(ids.int(), _gates(case, draws), case.E)
    if case.data not in ("positive", "constant"):
        zero = draws.one_in("zero gate", 12, *ids.shape)
        if case.extra == "nan_under_zero_gate":
            zero |= draws.one_in("zero token", 3, case.T)[:, None]
        routes.topk_weights[zero & routes.live & ~routes.anchors[:, None]] = 0
    return routes


def with_stale_ids(case: Case, routes: Routes) -> Tensor:
    """The ids, with ones that look real for the tokens that are not in use."""
    stale = _balanced(case, Draws(case.seed, routes.topk_ids.device)).int()
    return torch.cat((routes.topk_ids[: case.local_tokens], stale[case.local_tokens :]))


def in_global_ids(case: Case, routes: Routes) -> tuple[Tensor, Tensor]:
    """For expert parallelism: the same routing in the ids of all ranks' experts, and each one's local id or -1.

    Most dropped routes go to another rank, and the rest stay -1.
    """
    ids, draws = routes.topk_ids.long(), Draws(case.seed, routes.topk_ids.device)
    count = case.E + case.top_k
    # Expert 0 is another rank's, so that no global id is the local one.
    shuffled = draws.permutation("ranks", count - 1) + 1
    ours, theirs = shuffled[: case.E].sort().values, torch.cat((shuffled[case.E :], shuffled.new_zeros(1)))
    elsewhere = torch.where(draws.one_in("stays dropped", 4, *ids.shape), -1, theirs)
    beyond = (ids + case.top_k).clamp(max=torch.iinfo(torch.int32).max)
    global_ids = torch.where(routes.live, ours[ids.clamp(0, case.E - 1)], torch.where(ids < 0, elsewhere, beyond))
    local_ids = ours.new_full((count,), -1).index_put_((ours,), torch.arange(case.E, device=draws.device))
    return global_ids.int(), local_ids.int()


def _balanced(case: Case, draws: Draws) -> Tensor:
    return torch.arange(case.routes, device=draws.device).reshape(case.T, case.top_k) % case.E


def _few(case: Case, draws: Draws) -> Tensor:
    """The tokens share one expert more than each needs, and the last expert is among them."""
    others = draws.permutation("few experts", case.E - 1)[: case.top_k]
    busy = torch.cat((others.new_full((1,), case.E - 1), others))
    first = draws.integers("first expert", 0, len(busy) - 1, case.T, 1)
    first[-1:] = 0
    return busy[(first + torch.arange(case.top_k, device=draws.device)) % len(busy)]


def _lowest_scores(case: Case, draws: Draws) -> Tensor:
    """Each token takes the experts with its top_k lowest scores, in a random order of slots."""
    experts = torch.arange(case.E, device=draws.device)
    rank = draws.permutation("expert rank", case.E)

    def choose(scores: Tensor) -> Tensor:
        if case.routing == "skewed":
            scores = scores * (rank + 1) >> 4
        elif case.routing in ("hot", "single"):
            scores = torch.where(rank == 0, -1, scores)
        elif case.routing == "empty":
            idle = (rank % 3 == 0) | (experts == 0) | ((experts == case.E - 1) & (case.top_k + 1 < case.E))
            scores = scores + idle * (_NEVER + (rank << 32) >> 4)
        # The low bits break ties, which topk would break differently on each device.
        return ((scores << 16) | experts).topk(case.top_k, largest=False).indices

    slabs = [
        choose(draws.mapped(f"scores {first}", (len(tokens), case.E), lambda bits: bits))
        for first, tokens in enumerate(torch.arange(case.T).split(_SCORES_AT_ONCE // case.E))
    ]
    ids = torch.cat(slabs)
    if case.routing == "single":
        ids[:, 1:] = -1
    elif case.routing in ("uniform", "ends") and case.T and not (ids[-1] == case.E - 1).any():
        ids[-1, 0] = case.E - 1  # The highest offsets are always reached.
    turns = draws.integers("slot order", 0, case.top_k - 1, case.T)
    return ids.gather(1, (experts[: case.top_k] + turns[:, None]) % case.top_k)


def _dropped(case: Case, draws: Draws, ids: Tensor) -> Tensor:
    token = torch.arange(case.T, device=draws.device)[:, None]
    if case.routing in ("dropped", "offrank"):
        whole_tokens = draws.one_in("dropped token", 8, case.T)[:, None]
        dropped = draws.one_in("dropped route", 4, *ids.shape) | whole_tokens
        dropped[:1, 0] = case.seed % 2 == 0  # Index 0 is where a careless kernel sends what it drops.
        return _all_but_the_last(dropped)
    if case.routing == "ends":
        return (token >= _ENDS) & (token < case.T - _ENDS)
    return torch.full_like(token, case.routing == "none", dtype=torch.bool)


def _all_but_the_last(routes: Tensor) -> Tensor:
    routes[-1:, -1] = False
    return routes


def _gates(case: Case, draws: Draws) -> Tensor:
    shape = (case.T, case.top_k)
    if case.is_exact:
        # None is 1, so that ignoring a gate or applying it twice always shows.
        magnitudes = [LEAST_EXACT_GATE, 0.5, 2.0] if case.data == "rounding" else [LEAST_EXACT_GATE, 0.5]
        gates = draws.choice("gate", magnitudes, *shape)
    else:
        gates = draws.integers("gate", 1 << 19, 3 << 22, *shape).float() * 2.0**-23
    if case.data in ("positive", "constant"):
        return gates
    return torch.where(draws.one_in("negative gate", 6, *shape), -gates, gates)
