import torch


def moe_wgrad(
    grad, input, sorted_token_ids, expert_ids, num_tokens_post_padded, num_experts, top_k, weight_shape, block_size_m=64
):
    assert weight_shape == (num_experts, grad.shape[1], input.shape[1])
    dw = torch.zeros(weight_shape, dtype=grad.dtype, device=grad.device)
    for block in range(int(num_tokens_post_padded) // block_size_m):
        ids = sorted_token_ids[block * block_size_m :][:block_size_m].long()
        tokens = ids[ids < len(grad) * top_k] // top_k
        if expert_ids[block] != -1:
            dw[expert_ids[block]] += (grad[tokens].double().T @ input[tokens].double()).to(dw.dtype)
    return dw
