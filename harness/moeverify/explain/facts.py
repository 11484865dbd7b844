"""What can be shown of a wrong output that fits no known fault: what is lost, doubled or misplaced, and where.

Each statement is tested on the elements that it speaks of, and is made only if chance could hardly give it.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moeverify.explain.error_map import ErrorMap, rows_per_unit
from moeverify.ops.hypothesis import Scene
from moeverify.oracle.allowed import in_full
from moeverify.oracle.expectation import Piece

_MOST_ELEMENTS = 1 << 22
_MOST_ROWS, _MOST_TERMS = 8, 4096
# So many elements must agree, with so many different values among them.
_LEAST_ELEMENTS, _LEAST_VALUES = 8, 4
# A smaller change of a route's weight may be a rounding.
_LEAST_CHANGE = 2.0**-6


@dataclass(frozen=True)
class _Matrix:
    """An output beside its answer. `slack` is how far an element may be from what it should hold."""

    actual: Tensor
    expected: Tensor
    slack: Tensor
    wrong: Tensor

    def transposed(self) -> "_Matrix":
        return _Matrix(self.actual.T, self.expected.T, self.slack.T, self.wrong.T)


def facts(scene: Scene[Any], errors: ErrorMap, places: dict[str, str], pieces: Iterable[Piece]) -> Iterator[str]:
    if not errors.wrong or errors.sample is None:
        return
    form, row, column = scene.form, int(errors.sample.row[0]), int(errors.sample.column[0])
    if narrow := [f"{axis} {text}" for axis, text in places.items() if _is_telling(text)]:
        yield f"the errors lie in {'; '.join(narrow)}"
    if scene.output.scales is None and form.rows * form.width <= _MOST_ELEMENTS:
        dense = {name: each.reshape(form.rows, -1) for name, each in in_full(scene.output, form, pieces).items()}
        actual = scene.output.values.reshape(form.rows, -1).double()
        slack = dense["high"] - dense["low"] + 2 * scene.output.format.unit_roundoff * actual.abs()
        matrix = _Matrix(actual, dense["expected"], slack, dense["wrong"])
        if (
            found := _one_value(matrix)
            or _misplaced(scene, matrix, row, column)
            or _stretch(scene, matrix, row)
            or _reweighted(scene, matrix, row)
        ):
            yield found
    index = torch.unravel_index(torch.tensor(row * form.width + column), scene.output.values.shape)
    if line := scene.stored_by(scene.output.values[tuple(map(int, index))]):
        yield f"the worst element was stored at {line}"


def _is_telling(place: str) -> bool:
    """If it is whole tiles, or at most half of what there is."""
    share = re.search(r"\((\d+) of (\d+)\)", place)
    return share is not None and ("; " in place or 2 * int(share[1]) <= int(share[2]))


def _one_value(matrix: _Matrix) -> str | None:
    actual, expected, slack = (each[matrix.wrong] for each in (matrix.actual, matrix.expected, matrix.slack))
    if not actual.any():
        return "every wrong element is zero"
    for factor, words in ((2, "twice the answer"), (0.5, "half the answer"), (-1, "the answer, negated")):
        if _agree(actual, factor * expected, slack):
            return f"every wrong element is {words}"
    return None


def _misplaced(scene: Scene[Any], matrix: _Matrix, row: int, column: int) -> str | None:
    axis = list(scene.form.axes)[-1]
    if (source := _source_of(matrix, row)) is not None:
        return f"{_row_name(scene, row)} holds the answer for {_row_name(scene, source)}"
    if (source := _source_of(matrix.transposed(), column)) is not None:
        return f"{axis} {column} holds the answer for {axis} {source}"
    return None


def _source_of(matrix: _Matrix, row: int) -> int | None:
    """The one other row whose answer this row's wrong elements are."""
    wrong = matrix.wrong[row]
    actual, expected, slack = matrix.actual[row, wrong], matrix.expected[:, wrong], matrix.slack[:, wrong]
    fitting = ((expected - actual).abs() <= slack + matrix.slack[row, wrong]).all(1).nonzero().flatten().tolist()
    is_shown = len(fitting) == 1 and _agree(actual, expected[fitting[0]], slack[fitting[0]] + matrix.slack[row, wrong])
    return int(fitting[0]) if is_shown and fitting[0] != row else None


def _stretch(scene: Scene[Any], matrix: _Matrix, row: int) -> str | None:
    """One run of a sum's terms that is left out or counted twice, in several wrong rows alike or else in the worst."""
    form, wrong_rows = scene.form, matrix.wrong.any(1).nonzero().flatten()
    per_unit = rows_per_unit(form)
    others = wrong_rows[wrong_rows // per_unit == row // per_unit] if per_unit > 1 else wrong_rows
    several = list(dict.fromkeys([row, *others[:: -(-len(others) // _MOST_ROWS)].tolist()]))
    terms = {one: scene.problem.terms_of(one) for one in several}
    for rows in (several, [row]):
        error, slack = (
            torch.cat([each[one, matrix.wrong[one]] for one in rows])
            for each in (matrix.actual - matrix.expected, matrix.slack)
        )
        for name in (name for name in terms[row] if len(terms[row][name]) <= _MOST_TERMS):
            stacked = torch.cat([terms[one][name][:, matrix.wrong[one]] for one in rows], 1)
            if found := _run_of(stacked.nan_to_num(), error, slack):
                first, last, how = found
                where = _row_name(scene, row) + (f" and {len(rows) - 1} more" if rows[1:] else "")
                run = f"{first} is" if first == last else f"{first} to {last} are"
                return f"in the sum for {where}, {name} {run} {how}"
    return None


def _reweighted(scene: Scene[Any], matrix: _Matrix, row: int) -> str | None:
    """The factors on a token's routes that give its row, if the row is long enough to put them to the test."""
    terms, error = scene.problem.terms_of(row).get("slot"), (matrix.actual - matrix.expected)[row]
    if terms is None or len(error) < _LEAST_ELEMENTS * len(terms) or not (error + terms).isfinite().all():
        return None
    changes = (torch.linalg.pinv(terms.T.cpu()) @ error.cpu()).to(error.device)
    slack = matrix.slack[row] + scene.output.format.unit_roundoff * (changes.abs() @ terms.abs())
    factors = [
        f"slot {slot} counts {round(1 + by, 3) or 0:.3g} times"
        for slot, by in enumerate(changes.tolist())
        if abs(by) > _LEAST_CHANGE
    ]
    if not (factors and _agree(error, changes @ terms, slack)):
        return None
    return f"in the sum for {_row_name(scene, row)}, {' and '.join(factors)}"


def _row_name(scene: Scene[Any], row: int) -> str:
    return scene.form.place(row, 0).rpartition(", ")[0]


def _run_of(terms: Tensor, error: Tensor, slack: Tensor) -> tuple[int, int, str] | None:
    """The shortest run whose sum comes closest to the error, or to its negation."""
    if not error.isfinite().all():
        return None
    sums = torch.cat((terms.new_zeros(1, len(error)), terms.cumsum(0)))
    gram, along = sums @ sums.T, sums @ error
    squares = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    # From a to b, a run is doubled if a < b, and lost if a > b.
    start, end = divmod(int((squares - 2 * (along - along[:, None])).argmin()), len(sums))
    if not _agree(error, sums[end] - sums[start], slack):
        return None
    used = terms[min(start, end) : max(start, end)].any(1).nonzero().flatten() + min(start, end)
    return int(used[0]), int(used[-1]), "counted twice" if start < end else "left out"


def _agree(found: Tensor, foretold: Tensor, slack: Tensor) -> bool:
    is_telling = found.abs() > 4 * slack
    has_enough = int(is_telling.sum()) >= _LEAST_ELEMENTS and len(found[is_telling].unique()) >= _LEAST_VALUES
    return has_enough and bool(((found - foretold).abs() <= slack).all())
