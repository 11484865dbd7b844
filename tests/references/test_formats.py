from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from moeverify_references import (
    E2M1,
    E4M3FN,
    E4M3FNUZ,
    ScaleRule,
    decode,
    decode_e8m0,
    dequantize,
    encode,
    quantize,
)
from moeverify_references.formats import BF16, E5M2, FP16, pack_nibbles, round_to, unpack_nibbles
from moeverify_references.mx import scale_codes

TWINS = [
    (E2M1, ml_dtypes.float4_e2m1fn),
    (E4M3FN, ml_dtypes.float8_e4m3fn),
    (E4M3FNUZ, ml_dtypes.float8_e4m3fnuz),
]


def with_midpoints_and_their_neighbours(values):
    values = np.unique(values[np.isfinite(values)]).astype(np.float64)
    midpoints = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    around = [np.nextafter(midpoints, np.float32(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([values.astype(np.float32), midpoints, *around, np.float32([-0.0])])


@pytest.mark.parametrize(("fmt", "twin"), TWINS)
def test_every_code_decodes_as_in_ml_dtypes(fmt, twin):
    codes = np.arange(2 * fmt.sign_bit, dtype=np.uint8)
    expected = codes.view(twin).astype(np.float64)
    decoded = decode(torch.from_numpy(codes), fmt).numpy()
    np.testing.assert_array_equal(decoded, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(decoded[numbers]), np.signbit(expected[numbers]))
    assert np.nanmax(expected) == fmt.largest


def test_every_e8m0_code_decodes_as_in_ml_dtypes():
    codes = np.arange(256, dtype=np.uint8)
    expected = codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    np.testing.assert_array_equal(decode_e8m0(torch.from_numpy(codes)).numpy(), expected)


@pytest.mark.parametrize(("fmt", "twin"), TWINS)
def test_every_value_and_tie_encodes_as_in_ml_dtypes(fmt, twin):
    values = np.arange(2 * fmt.sign_bit, dtype=np.uint8).view(twin).astype(np.float32)
    values = with_midpoints_and_their_neighbours(values)
    np.testing.assert_array_equal(encode(torch.from_numpy(values), fmt), values.astype(twin).view(np.uint8))


@pytest.mark.parametrize("fmt", [E4M3FN, E4M3FNUZ])
def test_overflow_saturates_and_nan_stays_nan(fmt):
    decoded = decode(encode(torch.tensor([1e9, -torch.inf, torch.nan]), fmt), fmt)
    np.testing.assert_array_equal(decoded, [fmt.largest, -fmt.largest, np.nan])


@pytest.mark.parametrize(("fmt", "twin"), [(BF16, ml_dtypes.bfloat16), (FP16, np.float16)])
def test_rounding_to_16_bits_agrees_on_every_tie(fmt, twin):
    values = np.arange(1 << 16, dtype=np.uint16).view(twin).astype(np.float32)
    values = with_midpoints_and_their_neighbours(values)
    np.testing.assert_array_equal(round_to(torch.from_numpy(values), fmt), values.astype(twin).astype(float))


def test_float64_is_rounded_once():
    just_above_a_tie = torch.tensor([1 + 2.0**-8 + 2.0**-40], dtype=torch.float64)
    assert round_to(just_above_a_tie, BF16).item() == 1 + 2.0**-7


def test_the_even_index_is_the_low_nibble():
    codes = torch.tensor([1, 2, 15, 0], dtype=torch.uint8)
    assert pack_nibbles(codes).tolist() == [0x21, 0x0F]
    assert torch.equal(unpack_nibbles(pack_nibbles(codes)), codes)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (ScaleRule.ROUND_DOWN, [0, 127, 127, 127, 127, 255]),
        (ScaleRule.ROUND_UP, [0, 127, 127, 128, 128, 255]),
        (ScaleRule.EVEN, [0, 127, 127, 127, 128, 255]),
        (ScaleRule.CEIL, [0, 127, 128, 128, 128, 255]),
    ],
)
def test_where_each_scale_rule_steps(rule, expected):
    assert scale_codes(torch.tensor([0, 4, 6, 6.5, 7, torch.inf]), E2M1, rule).tolist() == expected


@pytest.mark.parametrize("fmt", [E2M1, E4M3FN, E4M3FNUZ])
def test_quantising_twice_loses_nothing_more(fmt):
    values = torch.randn(5, 96, generator=torch.Generator().manual_seed(0)) * 1e-7
    once = dequantize(*quantize(values, fmt), fmt)
    assert (once - values).norm() < 0.6 * fmt.unit_roundoff * values.norm()
    assert torch.equal(dequantize(*quantize(once, fmt), fmt), once)


def test_a_ragged_block_is_refused():
    with pytest.raises(ValueError, match="multiple of 32, not 40"):
        quantize(torch.ones(40), E2M1)


def test_a_format_with_infinities_decodes_them():
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes.view(torch.float8_e5m2).double()
    for fmt in (E5M2, replace(E5M2, nan_codes=())):
        torch.testing.assert_close(decode(codes, fmt), values, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(encode(values, E5M2)[values.isfinite()], codes[values.isfinite()])
