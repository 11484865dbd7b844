"""Operands in the storage order that a kernel declares."""

from collections.abc import Sequence

from torch import Tensor

from moeverify.memory import Poison
from moeverify.outcome import Finding, Status
from moeverify_references import layouts


def preshuffled(name: str, tensor: Tensor, steps: Sequence[str], holds_scales: bool, poison: Poison) -> Tensor:
    """A shape that a layout cannot hold is one that the kernel does not support."""
    for step in steps:
        try:
            tensor = _rearranged(tensor, step, holds_scales, poison)
        except ValueError as error:
            raise Finding(Status.UNSUPPORTED, f"{name} has no {step} layout: {error}") from None
    return tensor


def _rearranged(tensor: Tensor, step: str, holds_scales: bool, poison: Poison) -> Tensor:
    match step:
        case "gate_up_tiles":
            return layouts.interleave_gate_up(tensor)
        case "gate_up_rows":
            return layouts.interleave_gate_up(tensor, tile=1)
        case "shuffled":
            return layouts.shuffle_scales(tensor) if holds_scales else layouts.shuffle_weights(tensor)
        case "tiled":  # It is by sorted row already.
            return layouts.shuffle_scales(tensor, row_multiple=32, fill=poison.byte(tensor.dtype))
        case "cdna4":
            return layouts.to_cdna4_scales(tensor)
        case _:
            return layouts.to_gfx1250_scales(tensor)
