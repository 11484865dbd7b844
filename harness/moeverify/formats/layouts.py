"""Operands in the storage order that a kernel declares."""

from collections.abc import Sequence

from torch import Tensor

from moeverify.formats import Format
from moeverify.memory import Poison, as_bits
from moeverify.outcome import Finding, Status
from moeverify_references import layouts

_BY_ROW = ("gate_up_tiles", "gate_up_rows")


def preshuffled(name: str, tensor: Tensor, steps: Sequence[str], fmt: Format, poison: Poison) -> Tensor:
    """A shape that a layout cannot hold is one that the kernel does not support."""
    for step in steps:
        if step in _BY_ROW and fmt.block[0] != 1:
            raise Finding(Status.UNSUPPORTED, f"{name} has no {step} layout: rows of {fmt.name} share their scales")
        try:
            tensor = _rearranged(tensor, step, fmt, name.endswith("_scale"), poison)
        except ValueError as error:
            raise Finding(Status.UNSUPPORTED, f"{name} has no {step} layout: {error}") from None
    return tensor


def _rearranged(tensor: Tensor, step: str, fmt: Format, holds_scales: bool, poison: Poison) -> Tensor:
    match step:
        case "gate_up_tiles":
            return layouts.interleave_gate_up(tensor)
        case "gate_up_rows":
            return layouts.interleave_gate_up(tensor, tile=1)
        case "shuffled":
            return layouts.shuffle_scales(tensor) if holds_scales else layouts.shuffle_weights(tensor)
        case "tiled":  # It is by sorted row already.
            return layouts.shuffle_scales(tensor, row_multiple=32, fill=poison.byte(tensor.dtype))
        case "column_major":
            return as_bits(tensor).mT.contiguous().mT.view(tensor.dtype)
        case "packed_rows":  # Zero points of 8 bits are not packed, so one declaration serves both widths.
            return layouts.pack_rows(tensor) if fmt.packing == 2 else tensor
        case "int32_nibbles":
            return layouts.to_int32_nibbles(tensor)
        case "cdna4":
            return layouts.to_cdna4_scales(tensor)
        case _:
            return layouts.to_gfx1250_scales(tensor)
