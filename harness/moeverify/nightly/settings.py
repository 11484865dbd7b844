"""A night's settings, from [tool.moeverify]. Every mistake in them is found before the night begins."""

import math
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moeverify.aiter.shapes import read_shapes
from moeverify.architectures import ARCHITECTURES, architecture
from moeverify.cases.case import Case
from moeverify.cases.layers import Shapes
from moeverify.child.target import Conditions
from moeverify.errors import UsageError
from moeverify.nightly.ledger import LedgerEntry, read_ledger
from moeverify.ops import case_type, op_names, parse_case
from moeverify.project.files import TEXT, checked, project_folders, reading
from moeverify.project.pyproject import settings_in
from moeverify.project.regressions import read_regressions
from moeverify.runner.recording import RUNS
from moeverify.suites import suite_cases


@dataclass(frozen=True)
class Named:
    """With no spec, the built-in kernel of each op."""

    spec: str | None = None
    op: str | None = None


@dataclass(frozen=True)
class Settings:
    # Relative paths start here, those in specs too.
    root: Path
    history: Path
    conditions: Conditions
    ledger: Sequence[LedgerEntry] = ()
    kernels: Sequence[Named] = (Named(),)
    suites: Sequence[str] = ("nightly",)
    fuzz_minutes: float = 10
    compile: Sequence[str] = tuple(ARCHITECTURES)
    bench: bool = True
    # With none, the bench suite is timed.
    bench_cases: Sequence[Case] = ()
    bench_seconds: float = 1
    # On the rows of bench-shapes that were passed over.
    remarks: Sequence[str] = ()
    shrink_seconds: float = 120
    workers: int | None = None


def read_settings() -> Settings:
    """From the nearest pyproject.toml that has any."""
    files = [folder / "pyproject.toml" for folder in project_folders()]
    pyproject = next((file for file in files if settings_in(file) is not None), files[-1])
    with chdir(pyproject.parent):
        given = settings_in(pyproject) or {}
        with reading(f"{pyproject}, [tool.moeverify]"):
            _check_values(given)
            ledger = given.pop("known_failures", None)
            settings = _settings(given)
        read_regressions(None)
        return replace(settings, ledger=read_ledger(ledger and Path(ledger)))


def _settings(given: dict[str, Any]) -> Settings:
    given.pop("regressions", None)
    keys = ("arch", "timeout", "calibration", "simulate")
    conditions = Conditions(**{key: given.pop(key) for key in keys if key in given})
    if "kernels" in given:
        given["kernels"] = list(dict.fromkeys(map(_named, given["kernels"])))
    shapes = read_shapes(Path(given.pop("bench_shapes"))) if "bench_shapes" in given else Shapes([], [])
    rows = [case for case in shapes.cases if all(map(case.is_default, case.declared_fields()))]
    if shapes.cases and not rows:
        raise UsageError("bench-shapes has no A8W4 row, and a night times only those")
    given["bench_cases"] = [*map(parse_case, given.get("bench_cases", ())), *rows]
    given["remarks"] = (*shapes.remarks, *(["A night times only the A8W4 rows."] if rows != shapes.cases else []))
    return Settings(Path.cwd(), Path(given.pop("history", RUNS)).expanduser().absolute(), conditions, **given)


def _check_values(given: dict[str, Any]) -> None:
    for key in ("kernels", "suites"):
        if given.get(key) == []:
            raise UsageError(f"{key} is empty, so nothing would be checked")
    for key in ("fuzz_minutes", "shrink_seconds", "workers"):
        if not 0 <= given.get(key, 0) < math.inf:
            raise UsageError(f"{key.replace('_', '-')} must be 0 or more, not {given[key]}")
    for key in ("bench_seconds", "timeout"):
        if not 0 < given.get(key, 1) < math.inf:
            raise UsageError(f"{key.replace('_', '-')} must be a positive number, not {given[key]}")
    for suite in given.get("suites", ()):
        suite_cases(suite, op_names()[0])
    for arch in given.get("compile", ()):
        architecture(arch)


def _named(entry: object) -> Named:
    with reading("in kernels"):
        table = {"spec": entry} if isinstance(entry, str) else entry
        named = Named(**checked(table, {"spec": TEXT, "op": TEXT}, required=("spec",)))
        if named.op is not None:
            case_type(named.op)
    return named
