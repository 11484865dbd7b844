"""The public interface is what interface.txt lists. A line may be added to that file, but never changed or removed."""

import inspect
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import typer

from moeverify import plugin
from moeverify.cli import app

LISTED = set((Path(__file__).parent / "interface.txt").read_text().splitlines())
PACKAGES = ("moeverify", "moeverify_references", "moeverify_kernels")


def options():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"moeverify {name}"
        shown = (one for one in command.params if not one.hidden)
        yield from (f"moeverify {name} {flag}" for one in shown for flag in one.opts if flag[0] == "-")
    flags = []
    plugin.pytest_addoption(
        SimpleNamespace(getgroup=lambda *_: SimpleNamespace(addoption=lambda f, **_: flags.append(f)))
    )
    yield from (f"pytest {flag}" for flag in flags)


def lines_of(location):
    """A parameter's place and its default are promises too."""
    module, name = location.split(":")
    found = getattr(import_module(module), name)
    yield location
    for place, one in enumerate(inspect.signature(found).parameters.values() if inspect.isfunction(found) else ()):
        where = "keyword" if one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD) else place
        yield f"{location} {where} {one.replace(annotation=one.empty)}"


def interface():
    exported = {f"{package}:{name}" for package in PACKAGES for name in import_module(package).__all__}
    locations = exported | {line.split()[0] for line in LISTED if ":" in line.split()[0]}
    return {*options(), *(line for location in locations for line in lines_of(location))}


def test_nothing_public_is_lost_and_nothing_becomes_public_unlisted():
    assert interface() == LISTED
