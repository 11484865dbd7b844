"""A router in fp32 PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class TorchRouter:
    read: Callable[[Tensor], Tensor] = Tensor.float
    softmax: Callable[[Tensor], Tensor] = lambda logits: logits.softmax(1)
    sigmoid: Callable[[Tensor], Tensor] = torch.sigmoid
    # From the scores and what the choice was made by.
    gates_from: Callable[[Tensor, Tensor], Tensor] = lambda scores, choice: scores
    # From whether there is a bias, how many of a group's best scores rank it.
    group_terms: Callable[[bool], int] = lambda has_bias: 1 + has_bias
    outside_groups: float = -torch.inf
    choose: Callable[[Tensor, int], Tensor] = lambda choice, top_k: choice.topk(top_k).indices
    # From the gates, the function that renormalises them if asked, and the scaling factor.
    finish: Callable[[Tensor, Callable[[Tensor], Tensor], float], Tensor] = lambda gates, norm, by: norm(gates) * by

    def __call__(
        self,
        logits: Tensor,
        top_k: int,
        scoring: str,
        score_after_top_k: bool,
        bias: Tensor | None,
        num_groups: int,
        topk_groups: int,
        renormalize: bool,
        scaling_factor: float,
    ) -> tuple[Tensor, Tensor]:
        score = {"softmax": self.softmax, "sigmoid": self.sigmoid}.get(scoring, _sqrt_softplus)
        scores = self.read(logits) if score_after_top_k else score(self.read(logits))
        choice = masked = scores if bias is None else scores + bias
        if num_groups > 1:
            groups = choice.view(len(choice), num_groups, choice.shape[1] // num_groups)
            best = groups.topk(self.group_terms(bias is not None)).values.sum(2).topk(topk_groups).indices
            is_out = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, best, False)
            masked = groups.masked_fill(is_out[..., None], self.outside_groups).flatten(1)
        ids = self.choose(masked, top_k)
        gates = self.gates_from(scores, choice).gather(1, ids.clamp(max=logits.shape[1] - 1))
        norm = (lambda gates: gates / (gates.sum(1, keepdim=True) + 1e-20)) if renormalize else Tensor.clone
        return self.finish(score(gates) if score_after_top_k else gates, norm, scaling_factor).float(), ids


def _sqrt_softplus(logits: Tensor) -> Tensor:
    return torch.nn.functional.softplus(logits).sqrt()
