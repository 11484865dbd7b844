"""Letting a kernel resize a buffer that lies between guard bands, as it may any other that it allocates.

Such a buffer's storage is a slice of a larger one. torch gives a slice all that it needs to be resized, an allocator
included, but clears the flag that permits it and offers no way to set it. So that one byte is set in place. The flag
is looked for, not assumed, and where it is not found a slice stays as torch made it.
"""

import ctypes
from functools import cache

import torch

# Of c10::StorageImpl, the part in which to look. Its flags follow the pointer and the size.
_BYTES_SEARCHED = 72
_SAMPLES = 8


def make_resizable(storage: torch.UntypedStorage) -> None:
    if (offset := _flag_offset()) is not None:
        ctypes.c_bool.from_address(storage._cdata + offset).value = True


@cache
def _flag_offset() -> int | None:
    """The only byte that is 1 in every ordinary storage, and 0 in a slice of each."""
    wholes = [torch.UntypedStorage(512) for _ in range(_SAMPLES)]
    slices = [whole[:] for whole in wholes]
    in_wholes, in_slices = (
        [ctypes.string_at(one._cdata, _BYTES_SEARCHED) for one in kind] for kind in (wholes, slices)
    )
    found = [
        offset
        for offset in range(_BYTES_SEARCHED)
        if all(one[offset] == 1 for one in in_wholes) and all(one[offset] == 0 for one in in_slices)
    ]
    return found[0] if len(found) == 1 else None
