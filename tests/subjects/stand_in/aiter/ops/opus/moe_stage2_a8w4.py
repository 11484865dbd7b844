import torch

from moeverify_kernels.opus_plans import STAGE2_PLANS
from moeverify_references.route_out import encode_route_out, reduce_routes

from .storage import activations_of, blocks, weights_of


def stage2_launch_config(kernel_id):
    return next(plan for plan in STAGE2_PLANS if plan.kernel_id == kernel_id)


def opus_moe_stage2_a8w4_decode_fwd(
    inter_states,
    w2,
    a2_scale,
    w2_scale,
    sorted_token_ids,
    sorted_weights,
    sorted_expert_ids,
    num_valid_ids,
    *,
    block_m,
    inter_dim_pad,
    kernel_id=-1,
    return_per_slot=False,
    token_num=None,
    topk=None,
):
    plan, codes, size = stage2_launch_config(kernel_id), inter_states.view(torch.uint8), w2.shape[1]
    assert (inter_states.dtype, block_m) == (torch.float8_e4m3fn, plan.sort_block_m)
    assert return_per_slot == (plan.out_mode != "atomic")
    assert not plan.objections(size, codes.shape[-1], inter_dim_pad)
    tokens, top_k = codes.shape[:2] if codes.dim() == 3 else (token_num, topk)
    depth = codes.shape[-1] - inter_dim_pad
    if plan.out_mode == "fp8":
        out = codes.new_empty((tokens * top_k, size + size // 8))
    elif plan.out_mode == "bf16":
        out = codes.new_empty((tokens, top_k, size), dtype=torch.bfloat16)
    else:
        out = codes.new_zeros((tokens, size), dtype=torch.bfloat16)
    for expert, rows, token, slot in blocks(sorted_token_ids, sorted_expert_ids, num_valid_ids, block_m, tokens, top_k):
        h = activations_of(codes[token, slot] if codes.dim() == 3 else codes[rows], a2_scale, rows, depth)
        y = h @ weights_of(w2, w2_scale, expert, depth).T
        y = (y if sorted_weights is None else y * sorted_weights[rows, None]).bfloat16()
        if plan.out_mode == "fp8":
            out[token * top_k + slot] = encode_route_out(y)
        elif plan.out_mode == "bf16":
            out[token, slot] = y
        else:
            out[token] += y
    return out


def opus_moe_stage2_reduce_token_slot_route_output_fwd(route_out, out=None, *, topk=None, block_n=None):
    assert (out, route_out.dim()) == (None, 2 if route_out.dtype == torch.uint8 else 3)
    assert block_n in {plan.reduce_width for plan in STAGE2_PLANS}
    return reduce_routes(route_out, topk).float().bfloat16()


def opus_moe_stage2_a8w4_fwd(*operands, launch, inter_dim_pad, token_num=None, topk=None):
    is_atomic = launch.out_mode == "atomic"
    out = opus_moe_stage2_a8w4_decode_fwd(
        *operands,
        block_m=launch.sort_block_m,
        inter_dim_pad=inter_dim_pad,
        kernel_id=launch.kernel_id,
        return_per_slot=not is_atomic,
        token_num=token_num,
        topk=topk,
    )
    if is_atomic:
        return out
    return opus_moe_stage2_reduce_token_slot_route_output_fwd(out, topk=topk, block_n=launch.reduce_width)
