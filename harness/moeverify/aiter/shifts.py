"""Finding the columns that a short row has put out of place.

A spreadsheet pads a short row with empty cells, so the number of cells alone does not show one.
"""

from collections.abc import Mapping, Sequence

from moeverify.aiter.columns import COLUMNS, LAST_COLUMNS, cell_value
from moeverify.aiter.reading import TextRow


def shifted_columns(row: TextRow, decimal_marks: str) -> list[str]:
    """The columns from the first place at which the row may have lost a field, if it has lost one."""
    places = {name: place for name, place in row.header.places.items() if name != "_tag"}
    if misfits := _misfits(row.cells, places, decimal_marks):
        # The columns may have been reordered after the field was lost.
        usual = {name: place for place, name in enumerate(name for name in COLUMNS if name in places)}
        usual_cells = [text_at(row.cells, places[name]) for name in usual]
        shifted = (
            _after_gap(row.cells, places, list(places), len(misfits) - 1, decimal_marks)
            or _after_gap(usual_cells, usual, list(usual), len(misfits) - 1, decimal_marks)
            or (list(places) if len(row.cells) <= max(places.values()) and len(misfits) > 1 else [])
        )
    elif len(row.cells) < row.header.width:
        # Nothing looks moved, but the last flags and figures can pass for one another.
        shifted = _after_gap(row.cells, places, [name for name in places if name in LAST_COLUMNS], 0, decimal_marks)
    else:
        shifted = []
    return [*shifted, "_tag"] if shifted and "_tag" in row.header.places else shifted


def text_at(cells: Sequence[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""


def _after_gap(
    cells: list[str], places: Mapping[str, int], starts: list[str], most_misfits: int, decimal_marks: str
) -> list[str]:
    """Put a gap at one of `starts`, so that the cells end in the last column. The first that fits best counts."""
    width = max(places.values()) + 1
    filled = max((place + 1 for place, text in enumerate(cells[:width]) if text), default=0)
    gap = width - filled
    if not gap:
        return []
    as_they_lie = _misfits(cells, places, decimal_marks)
    if_moved = _misfits(cells, {name: place - gap for name, place in places.items() if place >= gap}, decimal_marks)
    counts = {
        start: sum(place < start for place in as_they_lie) + sum(place >= start for place in if_moved)
        for start in (places[name] for name in starts)
        if start < filled
    }
    if not counts or min(counts.values()) > most_misfits:
        return []
    best = min(counts, key=counts.__getitem__)
    return [name for name, place in places.items() if place >= best]


def _misfits(cells: list[str], places: Mapping[str, int], decimal_marks: str) -> list[int]:
    """The places whose text is no value of its column."""
    found = []
    for name, place in places.items():
        try:
            cell_value(name, text_at(cells, place), decimal_marks)
        except ValueError:
            found.append(place)
    return found
