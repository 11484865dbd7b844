"""The documented layouts, by their offset formulas, so that they share nothing with the references' reshapes."""

import torch

from moeverify_references import E2M1, E4M3FN, dequantize


def scale_offsets(rows, columns, pitch):
    r, c = rows[:, None], torch.arange(columns, device=rows.device)
    return (r // 32) * 32 * pitch + (c // 8) * 256 + (c % 4) * 64 + (r % 16) * 4 + ((c // 4) % 2) * 2 + (r // 16) % 2


def scales_of(table, rows, columns):
    assert (table.dtype, table.dim(), table.shape[1] % 8, len(table) % 32) == (torch.float8_e8m0fnu, 2, 0, 0)
    return table.view(torch.uint8).flatten()[scale_offsets(rows, columns, table.shape[1])]


def weights_of(w, w_scale, expert, depth, interleaved=False):
    assert w.dtype == torch.float4_e2m1fn_x2
    n, b = torch.arange(w.shape[1], device=w.device), torch.arange(depth // 2, device=w.device)
    if interleaved:
        half, i = n // (len(n) // 2), n % (len(n) // 2)
        n = 32 * (i // 16) + 16 * half + i % 16
    offsets = (n[:, None] // 16) * 16 * w.shape[2] + (b // 16) * 256 + (n[:, None] % 16) * 16 + b % 16
    codes = w.view(torch.uint8)[expert].flatten()[offsets]
    return dequantize(codes, scales_of(w_scale, expert * len(n) + n, depth // 32), E2M1).float()


def activations_of(codes, table, rows, depth):
    return dequantize(codes[:, :depth], scales_of(table, rows, depth // 32), E4M3FN).float()


def blocks(ids, experts, counts, block, tokens, top_k):
    """For each block: its expert, and its real rows with their tokens and slots."""
    assert ids.dtype == experts.dtype == counts.dtype == torch.int32
    assert (counts.shape, int(counts[0]) % block, len(experts)) == ((2,), 0, -(-len(ids) // block))
    for first in range(0, int(counts[0]), block):
        rows = torch.arange(first, first + block, device=ids.device)
        token, slot = ids[rows] & 0xFFFFFF, ids[rows] >> 24
        real = (token < tokens) & (slot < top_k)
        yield int(experts[first // block]), rows[real], token[real], slot[real]
