"""The layouts against their offset formulas, one element at a time, and against aiter's own outputs."""

import itertools

import numpy as np
import pytest
import torch

from moeverify_references import layouts, sort_routes


def codes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(sum(shape)))


def weight_offset(n, b, width):
    return (n // 16) * 16 * width + (b // 16) * 256 + (n % 16) * 16 + b % 16


def scale_offset(r, c, width):
    return (r // 32) * 32 * width + (c // 8) * 256 + (c % 4) * 64 + (r % 16) * 4 + (c // 4) % 2 * 2 + (r // 16) % 2


def gfx1250_offset(n, c, width):
    return (n // 32) * 32 * width + (c // 4) * 128 + (n % 32) * 4 + c % 4


def placed(table, offset, shape=None, fill=0):
    rows, width = shape or table.shape
    flat = [fill] * (rows * width)
    for r, row in enumerate(table.tolist()):
        for c, value in enumerate(row):
            flat[offset(r, c, width)] = value
    return torch.tensor(flat, dtype=torch.uint8).view(rows, width)


def placed_per_expert(tables, offset):
    return torch.stack([placed(table, offset) for table in tables])


@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 48, 80), (2, 32, 64)])
def test_weights(shape):
    w = codes(*shape)
    shuffled = layouts.shuffle_weights(w)
    assert torch.equal(shuffled, placed_per_expert(w, weight_offset))
    assert torch.equal(layouts.unshuffle_weights(shuffled), w)


@pytest.mark.parametrize(
    ("shape", "row_multiple", "padded"),
    [((1, 32, 8), None, (32, 8)), ((3, 96, 21), None, (288, 24)), ((45, 3), 32, (64, 8)), ((2, 40, 9), 256, (256, 16))],
)
def test_scales(shape, row_multiple, padded):
    scales = codes(*shape)
    shuffled = layouts.shuffle_scales(scales, row_multiple)
    assert torch.equal(shuffled, placed(scales.flatten(0, -2), scale_offset, padded, fill=0x7F))
    assert torch.equal(layouts.unshuffle_scales(shuffled, shape), scales)


@pytest.mark.parametrize("tile", [16, 1])
@pytest.mark.parametrize("shape", [(2, 96, 5), (3, 64)])
def test_gate_up_interleaves(shape, tile):
    rows, inter_dim = codes(*shape), shape[1] // 2
    interleaved = layouts.interleave_gate_up(rows, tile)
    for h, i in itertools.product(range(2), range(inter_dim)):
        place = 2 * i + h if tile == 1 else 32 * (i // 16) + 16 * h + i % 16
        assert torch.equal(interleaved[:, place], rows[:, h * inter_dim + i])
    assert torch.equal(layouts.deinterleave_gate_up(interleaved, tile), rows)


def test_cdna4_scales():
    scales = codes(3, 96, 24)
    swizzled = layouts.to_cdna4_scales(scales)
    assert torch.equal(swizzled, placed_per_expert(scales, scale_offset).view(3, 3, 32 * 24).mT)
    assert swizzled.stride(1) == 1
    assert torch.equal(layouts.from_cdna4_scales(swizzled), scales)
    assert torch.equal(layouts.from_cdna4_scales(swizzled.contiguous()), scales)


def test_gfx1250_scales():
    scales = codes(3, 96, 12)
    swizzled = layouts.to_gfx1250_scales(scales)
    assert torch.equal(swizzled, placed_per_expert(scales, gfx1250_offset).view(3, 3, 32 * 12))
    assert torch.equal(layouts.from_gfx1250_scales(swizzled), scales)


@pytest.mark.parametrize("shape", [(4, 11), (4, 2, 11)])
def test_activation_scales(shape):
    ids = torch.tensor([[2, 0], [-1, -1], [0, -1], [1, 2]])
    sorted_ids, _, _, num_valid_ids = sort_routes(ids, torch.ones(4, 2), 5, 16)
    sorted_ids[num_valid_ids[0] :] = 1  # Junk that looks like a route.
    scales = codes(*shape)
    by_row = torch.full((len(sorted_ids), 11), 9, dtype=torch.uint8)
    for row, packed in enumerate(sorted_ids[: num_valid_ids[0]].tolist()):
        slot, token = divmod(packed, 1 << 24)
        if token < 4:
            by_row[row] = scales[token, slot] if len(shape) == 3 else scales[token]
    tiled = layouts.tile_activation_scales(scales, sorted_ids, num_valid_ids, 2, fill=9)
    assert torch.equal(tiled, placed(by_row, scale_offset, (96, 16), fill=9))
    routed = ids >= 0 if len(shape) == 3 else (ids >= 0).any(1)
    restored = layouts.untile_activation_scales(tiled, sorted_ids, num_valid_ids, 2, shape, fill=7)
    assert torch.equal(restored, torch.where(routed[..., None], scales, 7))


def test_strided_views_and_other_one_byte_dtypes_keep_their_meaning():
    view = codes(2, 64, 64).mT[..., ::2]
    assert torch.equal(layouts.shuffle_weights(view), placed_per_expert(view, weight_offset))
    shuffled = layouts.shuffle_scales(view.view(torch.float8_e8m0fnu))
    assert shuffled.dtype == torch.float8_e8m0fnu
    assert torch.equal(shuffled.view(torch.uint8), placed(view.flatten(0, 1), scale_offset))


def test_production_sizes_need_no_data_or_indices():
    w = torch.empty((896, 6144, 3584), dtype=torch.uint8, device="meta")
    assert layouts.shuffle_weights(layouts.interleave_gate_up(w)).shape == w.shape
    assert layouts.shuffle_scales(w[..., :220]).shape == (896 * 6144, 224)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: layouts.shuffle_weights(codes(2, 24, 32)), "rows must be a multiple of 16, not 24"),
        (lambda: layouts.unshuffle_weights(codes(2, 16, 40)), "columns must be a multiple of 16, not 40"),
        (lambda: layouts.shuffle_weights(torch.zeros(16, 16)), "one-byte codes, not torch.float32"),
        (lambda: layouts.shuffle_scales(codes(2, 48, 8)), "rows must be a multiple of 32, not 48"),
        (lambda: layouts.shuffle_scales(codes(48, 8), 48), "row_multiple must be"),
        (lambda: layouts.unshuffle_scales(codes(32, 16), (32, 8)), "does not hold scales"),
        (lambda: layouts.unshuffle_scales(codes(32, 8), (2, 32, 8)), "does not hold scales"),
        (lambda: layouts.interleave_gate_up(codes(1, 48, 4)), "gate and up rows must be a multiple of 32"),
        (lambda: layouts.to_cdna4_scales(codes(1, 32, 12)), "columns must be a multiple of 8, not 12"),
        (lambda: layouts.to_gfx1250_scales(codes(1, 32, 6)), "columns must be a multiple of 4, not 6"),
        (lambda: layouts.from_gfx1250_scales(codes(1, 1, 100)), "must be a multiple of 32, not 100"),
        (lambda: layouts.tile_activation_scales(codes(4, 3, 8), codes(8), torch.tensor([8]), 2), r"\[T, 2, C\]"),
        (lambda: layouts.tile_activation_scales(codes(4, 8), codes(8), torch.tensor([16]), 2), "padded total is 16"),
    ],
)
def test_illegal_shapes_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.fixture
def known(aiter_data):
    with np.load(aiter_data / "known-answers" / "shuffles.npz", allow_pickle=False) as arrays:
        return {key: torch.from_numpy(arrays[key]) for key in arrays.files}


@pytest.mark.known_answers
def test_aiters_weights(known):
    w = known["weight.in"]
    assert torch.equal(layouts.shuffle_weights(w), known["weight.plain"])
    assert torch.equal(layouts.shuffle_weights(w), known["weight.a16w4"])
    assert torch.equal(layouts.shuffle_weights(layouts.interleave_gate_up(w)), known["weight.a16w4_gate_up"])
    assert torch.equal(layouts.interleave_gate_up(w, tile=1), known["weight.row_interleave"])


@pytest.mark.known_answers
@pytest.mark.parametrize("key", ["scale", "scale_ragged"])
def test_aiters_scales(known, key):
    scales = known[f"{key}.in"]
    assert torch.equal(layouts.shuffle_scales(scales), known[f"{key}.a16w4"])
    assert torch.equal(layouts.shuffle_scales(layouts.interleave_gate_up(scales)), known[f"{key}.a16w4_gate_up"])
    assert torch.equal(layouts.shuffle_scales(scales, 256, fill=0), known[f"{key}.plain"])
    assert torch.equal(layouts.to_gfx1250_scales(scales), known[f"{key}.n32k4"])


@pytest.mark.known_answers
def test_aiters_cdna4_scales(known):
    assert torch.equal(layouts.to_cdna4_scales(known["scale.in"]), known["scale.triton_cdna4"])


@pytest.mark.known_answers
@pytest.mark.parametrize("key", ["act_scale.per_token", "act_scale.per_route"])
def test_aiters_activation_scales(known, key):
    routing = known["act_scale.sorted_ids"], known["act_scale.num_valid_ids"], known["act_scale.per_route.in"].shape[1]
    scales, tiled = known[f"{key}.in"], known[f"{key}.out"]
    assert torch.equal(layouts.tile_activation_scales(scales, *routing), tiled)
    assert torch.equal(layouts.untile_activation_scales(tiled, *routing, scales.shape), scales)
