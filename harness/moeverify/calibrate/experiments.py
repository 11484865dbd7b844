"""Products whose results reveal how they were summed. They work on any matrix product."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify.architectures import FP32_FRACTION_BITS
from moeverify.cases.draws import Draws
from moeverify.records.calibration import Measurement
from moeverify_references.formats import power_of_two
from moeverify_references.mx import BLOCK

TILE = 64
DEPTH_STEP = 128

_MOST_BITS = 30
# Within one MX block, FP8 and FP4 values span only so many bits.
_MOST_BITS_IN_A_BLOCK = 16
_DEPTHS = (512, 7168)


@dataclass(frozen=True)
class TileProduct:
    """`multiply` takes [TILE, K] and [TILE, K] and returns a @ b.T. `representable` rounds them for it."""

    multiply: Callable[[Tensor, Tensor], Tensor]
    representable: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    is_block_scaled: bool = False
    has_wide_operands: bool = False


def measure(product: TileProduct) -> Measurement:
    kept = _kept_bits(product)
    return Measurement(
        kept_bits=kept,
        rounding=_rounding(product, min(kept, FP32_FRACTION_BITS)),
        operand_bits=_operand_bits(product) if product.has_wide_operands else None,
        errors={str(depth): [_largest_error(product, depth, sign) for sign in (False, True)] for depth in _DEPTHS},
    )


def _kept_bits(product: TileProduct) -> int:
    """1 + 2**-b - 1 is 2**-b for as long as the small term survives beside the large ones."""

    def survivors(apart: int, most: int) -> int:
        small = power_of_two(-torch.arange(1, most + 1))
        terms = torch.stack((torch.ones_like(small), small, -torch.ones_like(small)), dim=1)
        return _leading(_sums(product, terms, apart) == small)

    if not product.is_block_scaled:
        return survivors(1, _MOST_BITS)
    within_a_block = survivors(1, _MOST_BITS_IN_A_BLOCK)
    return within_a_block if within_a_block < _MOST_BITS_IN_A_BLOCK else survivors(BLOCK, _MOST_BITS)


def _rounding(product: TileProduct, bits: int) -> str:
    """2 + 2 leaves a last place of 4 * 2**-bits, and three quarters of that are added."""
    terms = torch.tensor([1, 1, 1, 1, 3 * 2.0**-bits], dtype=torch.float64)
    if product.is_block_scaled and bits > _MOST_BITS_IN_A_BLOCK:
        terms = torch.cat((terms[:-1], terms.new_zeros(BLOCK - 4), terms[-1:]))
    above, below = _sums(product, torch.stack((terms, -terms)), apart=1).tolist()
    if above == terms.sum():
        return "exact"
    directions = {(True, True): "nearest", (False, False): "toward zero", (False, True): "down", (True, False): "up"}
    return directions[above > 4, below < -4]


def _operand_bits(product: TileProduct) -> int:
    operands = 1 + power_of_two(-torch.arange(1, FP32_FRACTION_BITS + 1))
    a, b = torch.zeros(2, TILE, DEPTH_STEP, dtype=torch.float64)
    a[: len(operands), 0], b[:, 0] = operands, 1
    return _leading(product.multiply(a, b)[: len(operands), 0] == operands)


def _largest_error(product: TileProduct, depth: int, of_one_sign: bool) -> float:
    a, b = (Draws(0, torch.device("cpu")).bell(name, TILE, depth).double() for name in "ab")
    a, b = product.representable(*((a.abs(), b.abs()) if of_one_sign else (a, b)))
    errors = (product.multiply(a, b) - a @ b.T).abs() / (a.abs() @ b.abs().T)
    return round(float(errors.max()) * 2**24, 1)


def _sums(product: TileProduct, terms: Tensor, apart: int) -> Tensor:
    """Have each row of terms summed, `apart` places from each other along K."""
    a, b = torch.zeros(2, TILE, DEPTH_STEP, dtype=torch.float64)
    places = slice(0, terms.shape[1] * apart, apart)
    # Both factors begin at 2**7 and share each term's exponent, so that even FP8 holds them.
    exponents = torch.frexp(terms).exponent - 1
    share = torch.ones_like(terms) if product.is_block_scaled else power_of_two(exponents // 2)
    a[: len(terms), places], b[: len(terms), places] = 128 * terms / share, 128 * share
    return product.multiply(a, b).diagonal()[: len(terms)] / 128**2


def _leading(successes: Tensor) -> int:
    return int(successes.long().cumprod(0).sum())
