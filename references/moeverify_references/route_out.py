"""Stage 2's route-out: a row for each route, in bf16 or MXFP8, and the reduce that sums a token's rows."""

import torch
from torch import Tensor

from moeverify_references.formats import BF16, E4M3FN, decode, decode_e8m0, encode, round_to

GROUP = 8

# A group's largest magnitude is scaled into [2**7, 2**8), which E4M3 holds without overflow.
_TOP_EXPONENT = 7


def route_scale_codes(amax: Tensor) -> Tensor:
    """The E8M0 code for groups whose largest magnitude, a bf16 value, is `amax`."""
    exponent = (amax.float().view(torch.int32) >> 23) & 0xFF
    return torch.where(amax == 0, 0, (exponent - _TOP_EXPONENT).clamp(min=1)).to(torch.uint8)


def encode_route_out(routes: Tensor) -> Tensor:
    """[..., D] as uint8 [..., D + D/8]: D E4M3FN codes, then the scales. The values are first rounded to bf16."""
    if routes.dim() < 1 or routes.shape[-1] % GROUP:
        raise ValueError(f"the last axis must be a multiple of {GROUP}, but the shape is {tuple(routes.shape)}")
    groups = _in_groups(_rounded_to_bf16(routes).double())
    scales = route_scale_codes(groups.abs().amax(-1))
    codes = encode(groups / decode_e8m0(scales)[..., None], E4M3FN)
    return torch.cat((codes.flatten(-2), scales), dim=-1)


def split_route_out(buffer: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the codes [..., D] and the scales [..., D/8]."""
    if buffer.dtype != torch.uint8 or buffer.dim() < 1 or buffer.shape[-1] % (GROUP + 1):
        raise ValueError(f"MXFP8 route-out is uint8 [rows, D + D/8], not {buffer.dtype} {tuple(buffer.shape)}")
    width = buffer.shape[-1] // (GROUP + 1) * GROUP
    return buffer[..., :width], buffer[..., width:]


def decode_route_out(buffer: Tensor) -> Tensor:
    """The float64 values [..., D]."""
    codes, scales = split_route_out(buffer)
    return (_in_groups(decode(codes, E4M3FN)) * decode_e8m0(scales)[..., None]).flatten(-2)


def reduce_routes(routes: Tensor, top_k: int) -> Tensor:
    """out[t] = the sum over j of row t * top_k + j, as float64 [T, D]. A uint8 buffer is MXFP8.

    It applies no gates and reads every row. A kernel sums in fp32, and rounds the sum to bf16.
    """
    if routes.dim() not in (2, 3) or top_k < 1 or routes.shape[-2] % top_k or routes.shape[1:-1] not in ((), (top_k,)):
        raise ValueError(f"routes of shape {tuple(routes.shape)} are not top_k={top_k} rows for each token")
    rows = (decode_route_out(routes) if routes.dtype == torch.uint8 else routes.double()).flatten(0, -2)
    return torch.unflatten(rows, 0, (len(rows) // top_k, top_k)).sum(1)


def add_atomically(routes: Tensor) -> Tensor:
    """bf16 [T, D] from [T, top_k, D], by bf16 atomics that happen to come in the order of the slots."""
    total = routes.new_zeros((len(routes), routes.shape[2]), dtype=torch.bfloat16)
    for route in routes.unbind(1):
        total = _rounded_to_bf16(total.double() + _rounded_to_bf16(route))
    return total


def _rounded_to_bf16(values: Tensor) -> Tensor:
    # The cast is exact after round_to, except that it takes an overflow to infinity.
    return round_to(values, BF16).to(torch.bfloat16)


def _in_groups(values: Tensor) -> Tensor:
    return torch.unflatten(values, -1, (values.shape[-1] // GROUP, GROUP))
