"""PyTorch routers, each with one fault."""

import torch
from torch import Tensor

from moeverify_suites.specimens.bases.torch_router import TorchRouter


def _padded(scores: Tensor) -> Tensor:
    """With zeros up to a power of two."""
    experts = scores.shape[1]
    return torch.nn.functional.pad(scores, (0, (1 << (experts - 1).bit_length()) - experts))


def _by_repeated_argmax(choice: Tensor, top_k: int) -> Tensor:
    """It rules out a winner by its value, and so every expert that ties with it."""
    ids = []
    for _ in range(top_k):
        best, at = choice.max(1, keepdim=True)
        choice = choice.masked_fill(choice == best, -torch.inf)
        ids.append(at)
    return torch.cat(ids, 1)


router_keeps_its_maximum = TorchRouter(softmax=lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True))
router_pads_its_softmax_with_zeros = TorchRouter(
    softmax=lambda logits: _padded(logits).softmax(1)[:, : logits.shape[1]]
)
router_chooses_its_padding = TorchRouter(choose=lambda choice, top_k: _padded(choice).topk(top_k).indices)
router_rules_out_ties = TorchRouter(choose=_by_repeated_argmax)
router_scans_512_experts = TorchRouter(choose=lambda choice, top_k: choice[:, :512].topk(top_k).indices)
router_rounds_logits_to_bf16 = TorchRouter(read=lambda logits: logits.bfloat16().float())
router_biases_its_gates = TorchRouter(gates_from=lambda scores, choice: choice)
router_ranks_groups_by_their_best = TorchRouter(group_terms=lambda has_bias: 1)
router_zeroes_the_other_groups = TorchRouter(outside_groups=0.0)
router_scales_before_renormalizing = TorchRouter(finish=lambda gates, norm, by: norm(gates * by))
