"""MX quantisation in PyTorch, by frexp and torch's own casts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify_references import E2M1, decode_e8m0, encode
from moeverify_references.formats import FORMAT_OF_DTYPE, FloatFormat, pack_nibbles
from moeverify_references.mx import in_blocks

_ELEMENTS_AT_ONCE = 1 << 24


def by_frexp(amax: Tensor, fmt: FloatFormat, rule: str) -> Tensor:
    if rule == "even":
        fraction, exponent = torch.frexp(amax.double())
        amax = torch.where(fraction >= 1 - fmt.unit_roundoff / 2, amax.double() / fraction, amax)
    quotient = (amax.double() / (fmt.largest if rule == "round_up" else 2.0**fmt.largest_exponent)).float()
    fraction, exponent = torch.frexp(quotient.double())
    if rule in ("round_up", "ceil"):
        codes = (exponent + 126 + (fraction > 0.5)).clamp(min=1)
    else:
        codes = (exponent + 126).clamp(min=0)
    return (codes * (quotient > 0)).byte()


def by_casting(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    return scaled.float().to(dtype).view(torch.uint8)


@dataclass
class TorchQuantize:
    block_maximum: Callable[[Tensor], Tensor] = lambda blocks: blocks.abs().amax(-1)
    scale_rule: Callable[[Tensor, FloatFormat, str], Tensor] = by_frexp
    to_fp8: Callable[[Tensor, torch.dtype], Tensor] = by_casting
    to_fp4: Callable[[Tensor], Tensor] = lambda scaled: encode(scaled, E2M1)

    def __call__(
        self,
        x: Tensor,
        mx_format: str = "mxfp8",
        scale_rule: str = "round_up",
        fnuz: bool = False,
    ) -> tuple[Tensor, Tensor]:
        fp8_dtype = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
        fmt = E2M1 if mx_format == "mxfp4" else FORMAT_OF_DTYPE[fp8_dtype]
        values, scales = [], []
        for rows in x.split(_ELEMENTS_AT_ONCE // x.shape[1]):
            blocks = in_blocks(rows.float())
            scales.append(self.scale_rule(self.block_maximum(blocks), fmt, scale_rule))
            scaled = (blocks / decode_e8m0(scales[-1])[..., None]).flatten(1)
            values.append(pack_nibbles(self.to_fp4(scaled)) if fmt == E2M1 else self.to_fp8(scaled, fp8_dtype))
        return torch.cat(values).view(torch.uint8 if fmt == E2M1 else fp8_dtype), torch.cat(scales)
