"""[tool.moeverify], in the user's pyproject.toml. Whoever reads one key of it has them all checked."""

from pathlib import Path
from typing import Any

from moeverify.errors import UsageError, meant_by, squashed
from moeverify.project.files import LIST, NUMBER, SWITCH, TEXT, TEXTS, WHOLE, checked, read_toml, reading, text_of

_KEYS = {
    "kernels": LIST,
    "suites": TEXTS,
    "regressions": TEXT,
    "known-failures": TEXT,
    "history": TEXT,
    "fuzz-minutes": NUMBER,
    "compile": TEXTS,
    "bench": SWITCH,
    "bench-cases": TEXTS,
    "bench-shapes": TEXT,
    "bench-seconds": NUMBER,
    "shrink-seconds": NUMBER,
    "arch": TEXT,
    "simulate": SWITCH,
    "timeout": NUMBER,
    "calibration": TEXT,
    "workers": WHOLE,
}


def settings_in(pyproject: Path) -> dict[str, Any] | None:
    """With the keys as Python spells them. None if there is no such table."""
    document = _document(pyproject)
    if name := _misnamed_table(document):
        raise UsageError(f"{pyproject}: nothing reads [{name}]. Did you mean [tool.moeverify]?")
    tools = document.get("tool")
    if not isinstance(tools, dict) or "moeverify" not in tools:
        return None
    with reading(f"{pyproject}, [tool.moeverify]"):
        return checked(tools["moeverify"], _KEYS)


def _document(pyproject: Path) -> dict[str, Any]:
    """A broken file that does not mention moeverify is not ours to find fault with."""
    if not pyproject.is_file():
        return {}
    try:
        return read_toml(pyproject)
    except UsageError:
        if "moeverify" in squashed(text_of(pyproject)):
            raise
        return {}


def _misnamed_table(document: dict[str, Any]) -> str | None:
    """Such as [tool.moe-verify], [tools.moeverify] or [moeverify]."""
    for outer, table in document.items():
        if not isinstance(table, dict):
            continue
        if meant_by(outer, ["moeverify", "tool.moeverify"]):
            return outer
        for inner in table if meant_by(outer, ["tool"]) else ():
            if meant_by(inner, ["moeverify"]) and (outer, inner) != ("tool", "moeverify"):
                return f"{outer}.{inner}"
    return None
