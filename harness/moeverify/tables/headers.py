"""Finding a misspelt column, which would otherwise be taken for an extra one, and the real one for absent."""

import re
from collections.abc import Collection
from functools import lru_cache

from moeverify.tables.columns import COLUMNS, GROUPED_TILING, KERNELS, KEY, OWN_KEY
from moeverify.tables.spelling import meant_by, squashed

# These decide which cases a row gives, so even a rough likeness to one is reported.
_DECISIVE = (*KEY, *KERNELS, "block_m")
# What a case id calls them.
_FIELD_NAMES = {"activation": "act_type", "doweight": "doweight_stage1", "blocksizem": "block_m"}
# As in `block_m (rows)` or `**act_type**`.
_DECORATION = re.compile(r"(?<=.)[(\[].*|\W")
# With fewer letters, ordinary words lie within so many slips: `flag` of `flat`, or `block_id` of `block_m`.
_LETTERS_FOR_ONE_SLIP = 5
_LETTERS_FOR_TWO_SLIPS = 7


@lru_cache(maxsize=1 << 8)
def misspelling(names: tuple[str, ...]) -> tuple[str, str] | None:
    """(a name in the header, the absent column that it seems to stand for). Known names are in aiter's spelling."""
    absent = _absent(names)
    # Beside only one of aiter's two kernel columns, `kernelName` is the other, and not our own `kernel_name`.
    if "kernel_name" in names and len(lacking := [name for name in KERNELS if name in absent]) == 1:
        return "kernelName", lacking[0]
    distinct = [name for name in absent if len(squashed(name)) >= _LETTERS_FOR_ONE_SLIP or name == "gfx"]
    decisive = [name for name in absent if len(squashed(name)) >= _LETTERS_FOR_TWO_SLIPS and name in _DECISIVE]
    for name in (name for name in names if name not in COLUMNS):
        bare = _DECORATION.sub("", name)
        meant = _FIELD_NAMES.get(squashed(bare)) or meant_by(bare, distinct) or meant_by(bare, decisive, 2)
        if meant in absent:
            return name, meant
    return None


def _absent(names: Collection[str]) -> list[str]:
    """The columns of a special kind of table are not missed in the others."""
    foreign = [name for kind in (GROUPED_TILING, OWN_KEY) if not any(name in names for name in kind) for name in kind]
    return [name for name in COLUMNS if name not in names and name not in foreign]
