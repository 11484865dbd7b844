"""The storage layouts of weights and scales that kernels take. AMD's come with their inverses.

Those are permutations of bytes, made by splitting axes and reordering them, so none builds an index per element.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from moeverify_references.formats import E8M0_BIAS, pack_nibbles
from moeverify_references.routing import SLOT_SHIFT

GATE_UP_TILE = 16

# Each layout cuts a table's rows and columns into (tiles, *the factors here), and stores those axes in `order`.
_WEIGHTS = ((16,), (16,), (0, 2, 1, 3))
_SCALES = ((2, 16), (2, 4), (0, 3, 5, 2, 4, 1))
_GFX1250_SCALES = ((32,), (4,), (0, 2, 1, 3))
_SCALE_TILE_ROWS = 32
_SCALE_TILE_COLUMNS = 8

_Tiling = tuple[Sequence[int], Sequence[int], Sequence[int]]


def shuffle_weights(w: Tensor) -> Tensor:
    """[..., N, bytes] in tiles of 16 rows by 16 bytes. The shape is kept."""
    return _retiled(w, _WEIGHTS)


def unshuffle_weights(shuffled: Tensor) -> Tensor:
    return _retiled(shuffled, _WEIGHTS, inverse=True)


def shuffle_scales(scales: Tensor, row_multiple: int | None = None, fill: int = E8M0_BIAS) -> Tensor:
    """[..., N, C] as one table of all its rows, in tiles of 32 rows by 8 columns.

    The columns are padded to whole tiles with `fill`. The rows are padded only to a `row_multiple`.
    """
    _require_bytes(scales)
    if row_multiple is None:
        _require_multiple("rows", scales.shape[-2], _SCALE_TILE_ROWS)
    elif row_multiple < 1 or row_multiple % _SCALE_TILE_ROWS:
        raise ValueError(f"row_multiple must be a positive multiple of {_SCALE_TILE_ROWS}, not {row_multiple}")
    table = scales.view(torch.uint8).flatten(0, -2)
    padding = (0, -table.shape[1] % _SCALE_TILE_COLUMNS, 0, -len(table) % (row_multiple or 1))
    return _retiled(torch.nn.functional.pad(table, padding, value=fill), _SCALES).view(scales.dtype)


def unshuffle_scales(shuffled: Tensor, shape: Sequence[int]) -> Tensor:
    """The scales of this logical shape, without the padding."""
    rows, columns = prod(shape[:-1]), shape[-1]
    if shuffled.dim() != 2 or len(shuffled) < rows or shuffled.shape[1] != columns + -columns % _SCALE_TILE_COLUMNS:
        raise ValueError(f"a table of shape {tuple(shuffled.shape)} does not hold scales of shape {tuple(shape)}")
    return _retiled(shuffled, _SCALES, inverse=True)[:rows, :columns].reshape(*shape)


def interleave_gate_up(gate_then_up: Tensor, tile: int = GATE_UP_TILE) -> Tensor:
    """[E, 2I, ...] with `tile` gate rows and `tile` up rows in turn. gfx1250 and Triton take a tile of 1."""
    tiles = _tiles_per_half(gate_then_up, tile)
    return torch.unflatten(gate_then_up, 1, (2, tiles, tile)).transpose(1, 2).flatten(1, 3)


def deinterleave_gate_up(interleaved: Tensor, tile: int = GATE_UP_TILE) -> Tensor:
    tiles = _tiles_per_half(interleaved, tile)
    return torch.unflatten(interleaved, 1, (tiles, 2, tile)).transpose(1, 2).flatten(1, 3)


def tile_activation_scales(
    scales: Tensor, sorted_ids: Tensor, num_valid_ids: Tensor, top_k: int, fill: int = 0
) -> Tensor:
    """Scales per token [T, C] or per route [T, top_k, C], by sorted row and shuffled. All else holds `fill`."""
    _require_bytes(scales)
    rows, sources = _real_rows(scales.shape, sorted_ids, num_valid_ids, top_k)
    by_row = scales.new_full((len(sorted_ids), scales.shape[-1]), fill, dtype=torch.uint8)
    by_row[rows] = scales.view(torch.uint8)[sources]
    return shuffle_scales(by_row, _SCALE_TILE_ROWS, fill).view(scales.dtype)


def untile_activation_scales(
    tiled: Tensor, sorted_ids: Tensor, num_valid_ids: Tensor, top_k: int, shape: Sequence[int], fill: int = 0
) -> Tensor:
    """The scales of shape [T, C] or [T, top_k, C]. A token or route that has no sorted row gets `fill`."""
    rows, sources = _real_rows(shape, sorted_ids, num_valid_ids, top_k)
    by_row = unshuffle_scales(tiled, (int(num_valid_ids[0]), shape[-1]))
    scales = tiled.new_full(tuple(shape), fill, dtype=torch.uint8)
    scales[sources] = by_row.view(torch.uint8)[rows]
    return scales.view(tiled.dtype)


def to_cdna4_scales(scales: Tensor) -> Tensor:
    """[E, N, C] to Triton's "CDNA4_SCALE": [E, 32C, N/32], a view with stride 1 on the middle axis."""
    return _tile_rows_joined(_retiled(scales, _SCALES)).mT


def from_cdna4_scales(swizzled: Tensor) -> Tensor:
    _require_bytes(swizzled)
    return _retiled(_tile_rows_parted(swizzled.mT), _SCALES, inverse=True)


def to_gfx1250_scales(scales: Tensor) -> Tensor:
    """[E, N, C] to [E, N/32, 32C], in tiles of 32 rows by 4 columns."""
    return _tile_rows_joined(_retiled(scales, _GFX1250_SCALES))


def from_gfx1250_scales(swizzled: Tensor) -> Tensor:
    _require_bytes(swizzled)
    return _retiled(_tile_rows_parted(swizzled), _GFX1250_SCALES, inverse=True)


def _retiled(tables: Tensor, tiling: _Tiling, inverse: bool = False) -> Tensor:
    _require_bytes(tables)
    row_factors, column_factors, order = tiling
    *leading, rows, columns = tables.shape
    _require_multiple("rows", rows, prod(row_factors))
    _require_multiple("columns", columns, prod(column_factors))
    # No tile spans two tables, so they can be stacked.
    axes = [prod(leading) * rows // prod(row_factors), *row_factors, columns // prod(column_factors), *column_factors]
    if inverse:
        axes, order = [axes[axis] for axis in order], [order.index(axis) for axis in range(len(order))]
    moved = tables.view(torch.uint8).reshape(axes).permute(*order).contiguous()
    return moved.view(tables.shape).view(tables.dtype)


def _tile_rows_joined(tables: Tensor) -> Tensor:
    return torch.unflatten(tables, -2, (tables.shape[-2] // _SCALE_TILE_ROWS, _SCALE_TILE_ROWS)).flatten(-2)


def _tile_rows_parted(tables: Tensor) -> Tensor:
    _require_multiple("bytes in a row of tiles", tables.shape[-1], _SCALE_TILE_ROWS)
    return torch.unflatten(tables, -1, (_SCALE_TILE_ROWS, tables.shape[-1] // _SCALE_TILE_ROWS)).flatten(-3, -2)


def _tiles_per_half(tensor: Tensor, tile: int) -> int:
    if tensor.dim() < 2 or tile < 1:
        raise ValueError(f"expected [E, 2I, ...] and a positive tile, not {tuple(tensor.shape)} and {tile}")
    _require_multiple("gate and up rows", tensor.shape[1], 2 * tile)
    return tensor.shape[1] // (2 * tile)


def _real_rows(
    shape: Sequence[int], sorted_ids: Tensor, num_valid_ids: Tensor, top_k: int
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The sorted rows that are not padding, and the index of each one's token or route."""
    if len(shape) < 2 or tuple(shape[1:-1]) not in ((), (top_k,)):
        raise ValueError(f"activation scales must be [T, C] or [T, {top_k}, C], not {tuple(shape)}")
    total = int(num_valid_ids[0])
    if not 0 <= total <= len(sorted_ids):
        raise ValueError(f"the padded total is {total}, but there are {len(sorted_ids)} sorted ids")
    ids = sorted_ids[:total].long()
    tokens, slots = ids & ((1 << SLOT_SHIFT) - 1), (ids >> SLOT_SHIFT) & 0xFF
    rows = ((tokens < shape[0]) & (slots < top_k)).nonzero().flatten()
    return rows, (tokens[rows], slots[rows])[: len(shape) - 1]


def _require_bytes(tensor: Tensor) -> None:
    if tensor.element_size() != 1 or tensor.dim() < 2:
        raise ValueError(f"expected tables of one-byte codes, not {tensor.dtype} of shape {tuple(tensor.shape)}")


def _require_multiple(what: str, count: int, step: int) -> None:
    if count % step:
        raise ValueError(f"the number of {what} must be a multiple of {step}, not {count}")


def pack_rows(codes: Tensor) -> Tensor:
    """4-bit codes [..., N, C] as [..., N / 2, C], with the even row in the low nibble. AWQ's zero points are so."""
    if codes.shape[-2] % 2:
        raise ValueError(f"the number of rows must be even, not {codes.shape[-2]}")
    return (codes[..., 0::2, :] & 0xF) | (codes[..., 1::2, :] << 4)


def to_int32_nibbles(packed: Tensor) -> Tensor:
    """Bytes [..., K / 2] as int32 [..., K / 8]. A word's even elements fill its low half, and its odd ones the high."""
    if packed.dtype != torch.uint8 or packed.shape[-1] % 4:
        raise ValueError(f"rows must be whole words of 4-bit codes, not {packed.shape[-1]} of {packed.dtype}")
    words = packed.unflatten(-1, (packed.shape[-1] // 4, 4))
    return torch.cat((pack_nibbles(words & 0xF), pack_nibbles(words >> 4)), -1).flatten(-2).view(torch.int32)
