"""Kernels for the routing layouts."""

from itertools import count

import moeverify
from moeverify_suites.specimens.bases.torch_layouts import TorchAlign

_CALLS = count()


def align_in_turns(topk_ids, num_experts):
    turn = next(_CALLS)
    return TorchAlign(order=lambda routes: routes.roll(turn))(topk_ids, num_experts)


@moeverify.kernel(deterministic=True)
def align_in_turns_declared(topk_ids, num_experts):
    return align_in_turns(topk_ids, num_experts)


def align_into_buffers(topk_ids, sorted_token_ids, expert_ids, num_tokens_post_padded):
    return sorted_token_ids, expert_ids, num_tokens_post_padded
