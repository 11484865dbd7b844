"""Device functions for stage 1's gated activations."""

import math

import triton
import triton.language as tl

ACTIVATIONS = ("silu", "gelu", "swiglu", "situv2")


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
