"""Small kernels with known answers, one for each repair."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from moeverify.hooks.observer import Observer, observing
from moeverify.hooks.probing import failures_of
from moeverify.memory import as_bits
from moeverify.outcome import Finding
from moeverify_references import E2M1, E4M3FN, dequantize

_TIES_AND_EDGES = [1.97, -500.0, 1 + 2.0**-8, 1 + 3 * 2.0**-8, 1.0625, 1.1875, 2.0**-9, 0.3]


def failures() -> list[str]:
    probes = (_casts, _bf16_arithmetic, _bf16_dot, _bf16_atomics, _scaled_dot, _integers, _language, _maths, _bounds)
    return list(failures_of(*probes))


@triton.jit
def _copy(source: tl.tensor, destination: tl.tensor, COUNT: tl.constexpr) -> None:
    lanes = tl.arange(0, COUNT)
    tl.store(destination + lanes, tl.load(source + lanes).to(tl.float32).to(destination.dtype.element_ty))


def _casts() -> bool:
    def converted(values: Tensor, dtype: torch.dtype) -> Tensor:
        result = torch.empty(len(values), dtype=dtype)
        _copy[(1,)](values, result, len(values))
        return result

    values = torch.tensor(_TIES_AND_EDGES)
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        largest = torch.finfo(dtype).max
        if not torch.equal(as_bits(converted(values, dtype)), as_bits(values.clamp(-largest, largest).to(dtype))):
            return False
        codes = torch.arange(256, dtype=torch.uint8).view(dtype)
        if not torch.allclose(converted(codes, torch.float32), codes.float(), rtol=0, atol=0, equal_nan=True):
            return False
    return True


@triton.jit
def _mixed_arithmetic(source: tl.tensor, destination: tl.tensor) -> None:
    x = tl.load(source + tl.arange(0, 4))
    tl.store(destination + tl.arange(0, 4), tl.where(x < 0, -x, x * 1.5) + tl.sum(x))


def _bf16_arithmetic() -> bool:
    result = torch.empty(4, dtype=torch.bfloat16)
    _mixed_arithmetic[(1,)](torch.tensor([-2, 0.5, 3, 4]).bfloat16(), result)
    return result.tolist() == [7.5, 6.25, 10, 11.5]


@triton.jit
def _square(source: tl.tensor, destination: tl.tensor) -> None:
    tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(destination + tile, tl.dot(tl.load(source + tile), tl.load(source + tile)))


def _bf16_dot() -> bool:
    matrix, result = (torch.arange(256.0) % 13 - 6).reshape(16, 16), torch.empty(16, 16)
    _square[(1,)](matrix.bfloat16(), result)
    return torch.equal(result, matrix @ matrix)


@triton.jit
def _add_in_turn(source: tl.tensor, destination: tl.tensor) -> None:
    lanes = tl.arange(0, 4)
    tl.atomic_add(destination + lanes // 2, tl.load(source + lanes))


def _bf16_atomics() -> bool:
    result = torch.tensor([256, 1]).bfloat16()
    _add_in_turn[(1,)](torch.tensor([1, 1, 2, 3]).bfloat16(), result)
    return result.tolist() == [256, 6]


@triton.jit
def _scaled_product(a: tl.tensor, w: tl.tensor, scales: tl.tensor, destination: tl.tensor) -> None:
    rows = tl.arange(0, 16)[:, None]
    a_tile = tl.load(a + rows * 64 + tl.arange(0, 64)[None, :])
    w_tile = tl.load(w + rows * 32 + tl.arange(0, 32)[None, :])
    scale_tile = scales + rows * 2 + tl.arange(0, 2)[None, :]
    product = tl.dot_scaled(a_tile, tl.load(scale_tile), "e4m3", tl.trans(w_tile), tl.load(scale_tile + 32), "e2m1")
    tl.store(destination + rows * 16 + tl.arange(0, 16)[None, :], product)


def _scaled_dot() -> bool:
    a = (torch.arange(1024) * 7 % 24 + 48).byte().reshape(16, 64)
    w = (torch.arange(512) * 37 % 256).byte().reshape(16, 32)
    scales = (torch.arange(64) % 3 + 126).byte().reshape(2, 16, 2)
    scales[0, 0], scales[0, 1], scales[1, 0] = 0, 255, 200
    result = torch.empty(16, 16)
    _scaled_product[(1,)](a, w, scales, result)
    expected = dequantize(a, scales[0], E4M3FN) @ dequantize(w, scales[1], E2M1).T
    return torch.allclose(result, expected.float(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def _wrap_and_widen(destination: tl.tensor, steps: tl.tensor, large: tl.tensor) -> None:
    for step in range(steps):
        tl.store(destination + step, tl.cast(step * (1 << 30), tl.int64) + large * 2)


def _integers() -> bool:
    result = torch.empty(3, dtype=torch.int64)
    _wrap_and_widen[(1,)](result, 3, 1 << 31)
    return result.tolist() == [1 << 32, 5 << 30, 1 << 31]


@triton.jit
def _unlike_python(destination: tl.tensor) -> None:
    lanes = tl.arange(0, 4)
    odd, two = -7, 2
    tl.store(destination + lanes, odd // two, mask=lanes > 0 and lanes < 3)


def _language() -> bool:
    result = torch.zeros(4, dtype=torch.int32)
    _unlike_python[(1,)](result)
    return result.tolist() == [0, -3, -3, 0]


@triton.jit
def _limited_tanh(source: tl.tensor, destination: tl.tensor) -> None:
    lanes = tl.arange(0, 2)
    tl.store(destination + lanes, tl.minimum(libdevice.tanh(tl.load(source + lanes)), 0.75))


def _maths() -> bool:
    result = torch.empty(2)
    _limited_tanh[(1,)](torch.tensor([0.5, torch.nan]), result)
    return torch.allclose(result, torch.tensor([0.46211716, 0.75]))


def _bounds() -> bool:
    try:
        with observing(Observer()):
            _copy[(1,)](torch.zeros(3), torch.zeros(4), 4)
    except Finding:
        return True
    return False
