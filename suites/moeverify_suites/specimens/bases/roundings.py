"""Roundings other than to nearest even. Each returns float64 values that the format holds exactly."""

from torch import Tensor

from moeverify_references.formats import FloatFormat, spacing


def toward_zero(values: Tensor, fmt: FloatFormat) -> Tensor:
    gap = spacing(values, fmt)
    return (values / gap).trunc() * gap


def ties_away(values: Tensor, fmt: FloatFormat) -> Tensor:
    gap = spacing(values, fmt)
    return ((values.abs() / gap + 0.5).floor() * gap).copysign(values)
