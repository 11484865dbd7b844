"""The gated activations: alone, as device functions for stage 1, and backwards."""

import math

import triton
import triton.language as tl
from torch import Tensor

ACTIVATIONS = ("silu", "gelu", "swiglu", "situv2")


_ROWS, _COLUMNS = 16, 256


def moe_activation(
    z: Tensor,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    situ_beta: float = 4.0,
    situ_linear_beta: float = 25.0,
) -> Tensor:
    """[T, I] in z's dtype, from [T, 2I] with the gate half first."""
    if z.dim() != 2 or z.shape[1] % 2:
        raise ValueError(f"z must be [T, 2I], not {list(z.shape)}")
    return _launch(
        z.new_empty((len(z), z.shape[1] // 2)), z, None, activation, swiglu_limit, situ_beta, situ_linear_beta
    )


moe_activation.__dict__["moeverify"] = {"op": "activation", "deterministic": True}


def activation_backward(z: Tensor, dh: Tensor, activation: str, swiglu_limit: float | None) -> Tensor:
    """The gradient of z, from that of the result, which must be contiguous."""
    if activation == "situv2":
        raise NotImplementedError("situv2 has no backward pass")
    return _launch(z.new_empty(z.shape), z, dh, activation, swiglu_limit, 0.0, 0.0)


def _launch(out: Tensor, z: Tensor, dh: Tensor | None, activation: str, limit: float | None, *betas: float) -> Tensor:
    rows, width, limit = len(z), z.shape[1] // 2, clamp_limit(activation, limit)
    if out.numel():
        _activation[(triton.cdiv(rows, _ROWS) * triton.cdiv(width, _COLUMNS),)](
            out, (z, *z.stride()), dh, rows, width, limit, *map(float, betas), activation, _ROWS, _COLUMNS
        )
    return out


def clamp_limit(activation: str, swiglu_limit: float | None) -> float:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    if activation == "swiglu":
        return 7.0 if swiglu_limit is None else float(swiglu_limit)
    return float(swiglu_limit or math.inf)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the exponential form cancels, so the series takes over.
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))))
    return tl.where(tl.abs(x) < 0.125, series, 2.0 * tl.sigmoid(2.0 * x) - 1.0)


@triton.jit
def activate(
    g: tl.tensor,
    u: tl.tensor,
    limit: tl.tensor,
    beta: tl.tensor,
    linear_beta: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    if ACTIVATION == "situv2":
        h = beta * _tanh(g / beta) * tl.sigmoid(g) * (linear_beta * _tanh(u / linear_beta))
    else:
        # Selects, unlike minimum and maximum, let a NaN through.
        g = tl.where(g > limit, limit, g)
        u = tl.where(u > limit, limit, tl.where(u < -limit, -limit, u))
        if ACTIVATION == "silu":
            h = g * tl.sigmoid(g) * u
        elif ACTIVATION == "gelu":
            h = 0.5 * g * (1.0 + tl.erf(g * 0.7071067811865476)) * u
        else:
            h = g * tl.sigmoid(1.702 * g) * (u + 1.0)
    return h


@triton.jit
def _slopes(g: tl.tensor, u: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The derivatives by g and by u."""
    gate, up = tl.minimum(g, limit), tl.minimum(tl.maximum(u, -limit), limit)
    if ACTIVATION == "gelu":
        switch = 0.5 * (1.0 + tl.erf(gate * 0.7071067811865476))
        slope = switch + gate * tl.exp(-0.5 * gate * gate) * 0.3989422804014327
    else:
        alpha: tl.constexpr = 1.702 if ACTIVATION == "swiglu" else 1.0
        switch = tl.sigmoid(alpha * gate)
        slope = switch * (1.0 + alpha * gate * (1.0 - switch))
    if ACTIVATION == "swiglu":
        up += 1.0
    return tl.where(g <= limit, slope * up, 0.0), tl.where(tl.abs(u) <= limit, gate * switch, 0.0)


@triton.jit(do_not_specialize=["rows"])
def _activation(
    out: tl.tensor,
    z: tl.tuple,
    dh: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    beta: tl.tensor,
    linear_beta: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles = (width + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    inside = (row < rows) & (column < width)
    g = tl.load(z[0] + row * z[1] + column * z[2], inside, 0.0).to(tl.float32)
    u = tl.load(z[0] + row * z[1] + (width + column) * z[2], inside, 0.0).to(tl.float32)
    if dh is None:
        h = activate(g, u, limit, beta, linear_beta, ACTIVATION)
        tl.store(out + row * width + column, h.to(out.dtype.element_ty), inside)
    else:
        outer = tl.load(dh + row * width + column, inside, 0.0).to(tl.float32)
        by_g, by_u = _slopes(g, u, limit, ACTIVATION)
        tl.store(out + 2 * row * width + column, (outer * by_g).to(out.dtype.element_ty), inside)
        tl.store(out + (2 * row + 1) * width + column, (outer * by_u).to(out.dtype.element_ty), inside)
