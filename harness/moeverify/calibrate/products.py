"""One tile of Triton's matrix product, for each type of operand."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify.architectures import architecture
from moeverify.calibrate.device import Calibrate
from moeverify.calibrate.experiments import DEPTH_STEP, TILE, TileProduct, measure
from moeverify.records.calibration import Measurement
from moeverify_references import E2M1, E4M3FN, dequantize, quantize


def measure_all(request: Calibrate) -> dict[str, Measurement]:
    fp8, device = getattr(torch, architecture(request.arch).fp8), request.device
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": fp8}
    products = {name: _plain(dtype, device) for name, dtype in dtypes.items()}
    if fp8 == torch.float8_e4m3fn:  # dot_scaled takes no FNUZ.
        products["mxfp8 x mxfp4"] = _block_scaled(device)
    return {name: measure(product) for name, product in products.items()}


def _plain(dtype: torch.dtype, device: str) -> TileProduct:
    def multiply(a: Tensor, b: Tensor) -> Tensor:
        result = torch.empty((TILE, TILE), device=device)
        _dot[(1,)](result, a.float().to(dtype).to(device), b.float().to(dtype).to(device), a.shape[1], TILE)
        return result.cpu().double()

    def representable(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a.float().to(dtype).double(), b.float().to(dtype).double()

    return TileProduct(multiply, representable, has_wide_operands=dtype == torch.float32)


def _block_scaled(device: str) -> TileProduct:
    def multiply(a: Tensor, b: Tensor) -> Tensor:
        (a_codes, a_scales), (b_codes, b_scales) = quantize(a, E4M3FN), quantize(b, E2M1)
        operands = (a_codes, a_scales.clamp(min=1), b_codes, b_scales.clamp(min=1))
        result = torch.empty((TILE, TILE), device=device)
        _dot_scaled[(1,)](result, *(operand.to(device) for operand in operands), a.shape[1], TILE, DEPTH_STEP)
        return result.cpu().double()

    def representable(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return dequantize(*quantize(a, E4M3FN), E4M3FN), dequantize(*quantize(b, E2M1), E2M1)

    return TileProduct(multiply, representable, is_block_scaled=True)


@triton.jit
def _tile(
    matrix: tl.tensor, width: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    return matrix + tl.arange(0, ROWS)[:, None] * width + first + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _dot(result: tl.tensor, a: tl.tensor, b: tl.tensor, depth: tl.tensor, TILE: tl.constexpr) -> None:
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, depth, TILE):
        left, right = tl.load(_tile(a, depth, k, TILE, TILE)), tl.trans(tl.load(_tile(b, depth, k, TILE, TILE)))
        # An MX kernel must leave the FP8 instruction after each block of 32, to apply the scales.
        total = tl.dot(left, right, total, max_num_imprecise_acc=32)
    tl.store(_tile(result, TILE, 0, TILE, TILE), total)


@triton.jit
def _dot_scaled(
    result: tl.tensor,
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    depth: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, depth, STEP):
        left = tl.load(_tile(a, depth, k, TILE, STEP))
        right = tl.trans(tl.load(_tile(b, depth // 2, k // 2, TILE, STEP // 2)))
        left_scale = tl.load(_tile(a_scale, depth // 32, k // 32, TILE, STEP // 32))
        right_scale = tl.load(_tile(b_scale, depth // 32, k // 32, TILE, STEP // 32))
        total = tl.dot_scaled(left, left_scale, "e4m3", right, right_scale, "e2m1", total)
    tl.store(_tile(result, TILE, 0, TILE, TILE), total)
