"""Where the errors are: by expert, token, slot, sorted block and tile."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from moeverify.explain.error_map import ErrorMap, by_unit, rows_per_unit, unit_of_routes
from moeverify.ops.hypothesis import Scene

_MOST_RANGES = 8
_TILES = (1024, 512, 256, 128, 64, 32, 16)


def places(scene: Scene[Any], errors: ErrorMap) -> dict[str, str]:
    if not errors.wrong:
        return {}
    found = dict(_by_route(scene, errors))
    form, axes = scene.form, list(scene.form.axes)
    if rows_per_unit(form) > 1 or "expert" in axes:
        within = (rows.reshape(-1, rows_per_unit(form)).any(0) for rows in (errors.wrong_rows, errors.judged_rows))
        found[axes[1]] = _in_tiles(*within)
    return found | {axes[-1]: _in_tiles(errors.wrong_columns, errors.judged_columns)}


def _by_route(scene: Scene[Any], errors: ErrorMap) -> Iterator[tuple[str, str]]:
    problem, form = scene.problem, scene.form
    wrong_units = by_unit(errors.wrong_rows, form)
    live, unit = problem.routes.live.flatten(), unit_of_routes(problem.routes, form).flatten()
    flat = torch.arange(len(live), device=form.device)
    labels = {
        "expert": problem.routes.topk_ids.flatten().long(),
        "token": flat // problem.case.top_k,
        "slot": flat % problem.case.top_k,
    }
    if scene.sorted_rows:
        name = "sorted block" if scene.sorted_rows.block > 1 else "sorted row"
        labels[name] = scene.sorted_rows.row_of_route(len(live)) // scene.sorted_rows.block
    if "slot" in form.axes:  # Each route has a row of its own.
        yield from ((name, _among(label[live & wrong_units], label[live])) for name, label in labels.items())
        return

    own_axis, units = next(iter(form.axes)), torch.arange(len(wrong_units), device=form.device)
    idle = ~torch.isin(units, unit[live])
    remark = "" if (wrong_units & ~idle).any() else "; none of them has a route"
    yield own_axis, _among(units[wrong_units], units) + remark
    del labels[own_axis]
    assert errors.sample is not None
    worst = int(errors.sample.row[0]) // rows_per_unit(form)
    if (blamed := problem.misweighted_routes(scene.output, worst)) is not None:
        among = live & (unit == worst)
        for name, label in labels.items():
            yield name, f"{_among(label[blamed], label[among])} in {own_axis} {worst}, by least squares"
        return
    for name, label in labels.items():
        # A sum is wrong if any of its routes is, so a suspect must have no route into a right one.
        suspect = live & ~torch.isin(label, label[live & ~wrong_units[unit]])
        if (live & ~suspect).any() and torch.isin(units[wrong_units], unit[suspect]).all():
            yield name, f"{_among(label[suspect], label[live])}, used by every wrong {own_axis} and no right one"


def _among(wrong: Tensor, everything: Tensor) -> str:
    values, count = wrong.unique().tolist(), len(everything.unique())
    return f"all {count}" if len(values) == count > 1 else f"{_ranges(values)} ({len(values)} of {count})"


def _in_tiles(wrong: Tensor, judged: Tensor) -> str:
    """Adds the widest tiling whose tiles are each wrong throughout or right throughout."""
    index = torch.arange(len(wrong), device=wrong.device)
    text, size = _among(index[wrong], index[judged]), int(judged.sum())
    if text.startswith("all"):
        return text
    for tile in (tile for tile in _TILES if tile < size):
        tiles = (index[wrong] // tile).unique()
        if torch.equal(torch.isin(index // tile, tiles) & judged, wrong):
            partial = ", the last and partial one" if tiles.tolist() == [size // tile] else ""
            return f"{text}; tile {_ranges(tiles.tolist())} of width {tile}{partial}"
    return text


def _ranges(values: list[int]) -> str:
    runs = [[value for _, value in run] for _, run in groupby(enumerate(values), lambda pair: pair[1] - pair[0])]
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(texts if len(texts) <= _MOST_RANGES else [*texts[: _MOST_RANGES - 1], "...", texts[-1]])
