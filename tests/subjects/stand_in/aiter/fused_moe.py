import torch


def moe_sorting(
    topk_ids, topk_weights, num_experts, model_dim, moebuf_dtype, block_size=32, expert_mask=None, num_local_tokens=None
):
    tokens, top_k = topk_ids.shape
    assert (topk_ids.dtype, topk_weights.dtype, topk_weights.shape) == (torch.int32, torch.float32, topk_ids.shape)
    assert topk_ids.is_contiguous()
    assert topk_weights.is_contiguous()
    assert all(isinstance(size, int) and size > 0 for size in (num_experts, model_dim, block_size))
    assert isinstance(moebuf_dtype, torch.dtype)
    assert expert_mask is None or (expert_mask.dtype, expert_mask.shape) == (torch.int32, (num_experts,))
    in_use = tokens if num_local_tokens is None else int(num_local_tokens)
    length = tokens * top_k + num_experts * block_size - top_k
    ids, weights = topk_ids.new_empty(length), topk_weights.new_empty(length)
    experts = topk_ids.new_empty(-(-length // block_size))
    total = 0
    for local, expert in enumerate(e for e in range(num_experts) if expert_mask is None or expert_mask[e]):
        token, slot = (topk_ids[:in_use] == expert).nonzero().T
        end = total + -(-len(token) // block_size) * block_size
        ids[total:end], weights[total:end] = top_k << 24 | tokens, 0
        ids[total : total + len(token)] = slot << 24 | token
        weights[total : total + len(token)] = topk_weights[token, slot]
        experts[total // block_size : end // block_size] = local
        total = end
    buffer = topk_ids.new_zeros((tokens, model_dim), dtype=moebuf_dtype)
    return ids, weights, experts, topk_ids.new_tensor([total, in_use]), buffer
