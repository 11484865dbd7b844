import torch

from moeverify_kernels.opus_plans import stage1_plan
from moeverify_references import E4M3FN, Activation, quantize

from .storage import activations_of, blocks, scale_offsets, weights_of


def opus_moe_stage1_a8w4_fwd(
    hidden_states,
    w1,
    hidden_scale,
    w1_scale,
    sorted_token_ids,
    sorted_expert_ids,
    num_valid_ids,
    *,
    topk,
    inter_dim_pad,
    block_m,
    kernelName,
    activation=0,
    bias=None,
    swiglu_limit=None,
    situ_beta=4.0,
    situ_linear_beta=25.0,
):
    (tokens, depth), size, plan = hidden_states.shape, w1.shape[1] // 2, stage1_plan(kernelName)
    assert (hidden_states.dtype, block_m) == (torch.float8_e4m3fn, plan.block_m)
    assert not plan.objections(depth, size, inter_dim_pad)
    activate = Activation({0: "silu", 2: "swiglu", 3: "situv2"}[activation], swiglu_limit, situ_beta, situ_linear_beta)
    width, out = size - inter_dim_pad, hidden_states.new_empty((tokens, topk, size), dtype=torch.uint8)
    scales = out.new_zeros((-(-len(sorted_expert_ids) * block_m // 256) * 256, -(-size // 256) * 8))
    for expert, rows, token, slot in blocks(sorted_token_ids, sorted_expert_ids, num_valid_ids, block_m, tokens, topk):
        a = activations_of(hidden_states.view(torch.uint8)[token], hidden_scale, rows, depth)
        z = a @ weights_of(w1, w1_scale, expert, depth, interleaved=True).T + (0 if bias is None else bias[expert])
        h = activate(z[:, :width].double(), z[:, size : size + width].double()).float()
        out[token, slot, :width], scales.view(-1)[scale_offsets(rows, width // 32, scales.shape[1])] = quantize(
            h, E4M3FN
        )
    return out.view(torch.float8_e4m3fn), scales.view(torch.float8_e8m0fnu)
