import math

import ml_dtypes
import numpy as np
import pytest
import torch

from moeverify_references.route_out import decode_route_out, encode_route_out, reduce_routes, split_route_out


def slow_encoding(row):
    codes, scales = [], []
    for group in row.view(-1, 8).tolist():
        largest = max(map(abs, group))
        scales.append(max(math.frexp(largest)[1] - 1 + 127 - 7, 1) if largest else 0)
        scaled = np.array([math.ldexp(value, 127 - scales[-1]) for value in group], dtype=np.float32)
        codes += scaled.astype(ml_dtypes.float8_e4m3fn).view(np.uint8).tolist()
    return codes + scales


def test_the_worked_example():
    row = torch.tensor([[3, -0.3125, 0, 0, 0, 0, 0, 0]])
    buffer = encode_route_out(row)
    assert buffer.tolist() == [[0x74, 0xDA, 0, 0, 0, 0, 0, 0, 121]]
    assert torch.equal(decode_route_out(buffer), row.double())


@pytest.mark.parametrize("shuffled", [False, True])
def test_every_finite_bf16_value_against_a_slow_twin(shuffled):
    values = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    values = values[values.isfinite()]
    if shuffled:  # Within a few binades, so that the small ones in a group neither all vanish nor all stay normal.
        order = torch.randperm(1920, generator=torch.Generator().manual_seed(0))
        values = values.view(-1, 1920)[:, order]
    rows = values.reshape(-1, 24)
    assert encode_route_out(rows).tolist() == [slow_encoding(row) for row in rows.double()]


def test_a_zero_group_has_scale_0_and_a_tiny_one_scale_1():
    rows = torch.tensor([0.0, 2.0**-133, 2.0**-119, 2.0**-118], dtype=torch.float64)[:, None].expand(4, 8)
    buffer = encode_route_out(rows)
    assert split_route_out(buffer)[1].flatten().tolist() == [0, 1, 1, 2]
    assert torch.equal(decode_route_out(buffer), rows)


def test_values_are_rounded_to_bf16_before_the_scale_is_chosen():
    below_two = torch.full((1, 8), 2 - 2.0**-10)
    assert torch.equal(encode_route_out(below_two), encode_route_out(torch.full((1, 8), 2.0)))


def test_the_reduce_sums_each_tokens_rows_in_either_format():
    routes = (torch.arange(6 * 16) % 13 - 6).view(6, 16).bfloat16()
    expected = torch.stack([routes[3 * t] + routes[3 * t + 1] + routes[3 * t + 2] for t in range(2)]).double()
    for form in (routes, routes.view(2, 3, 16), encode_route_out(routes)):
        assert torch.equal(reduce_routes(form, 3), expected)
    assert reduce_routes(encode_route_out(routes[:0]), 3).shape == (0, 16)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: encode_route_out(torch.zeros(2, 12)), "multiple of 8"),
        (lambda: decode_route_out(torch.zeros(2, 16, dtype=torch.uint8)), r"D \+ D/8"),
        (lambda: decode_route_out(torch.zeros(2, 9)), "not torch.float32"),
        (lambda: reduce_routes(torch.zeros(5, 8), 2), "not top_k=2 rows"),
        (lambda: reduce_routes(torch.zeros(2, 4, 8), 2), "not top_k=2 rows"),
    ],
)
def test_illegal_buffers_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
