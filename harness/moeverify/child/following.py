"""Following a kernel's calls through its own source: the branches that a check takes, and the conditions in a probe."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from moeverify.child.blame import is_kernels_code, is_users_file, library_folders
from moeverify.child.source_watch import loaded_sources
from moeverify.hooks.observer import Observer
from moeverify.reach.branches import branches_reached
from moeverify.reach.launchers import LineTracer
from moeverify.reach.reading import Conditions
from moeverify.records.branches import Branch


def launch_reader(observer: Observer, found: Conditions) -> Any:
    """Its module needs Triton, which is there once something is launched."""
    return import_module("moeverify.reach.launches").LaunchReader(observer, found, is_users_file)


class Follower:
    """Of all the calls of one check. The interpreter notes each line itself, and other launches are read."""

    def __init__(self, is_interpreted: bool) -> None:
        self._is_interpreted = is_interpreted
        self._lines: defaultdict[str, set[int]] = defaultdict(set)

    @contextmanager
    def following(self, observer: Observer) -> Iterator[None]:
        def read(*launch: Any) -> None:
            if not self._is_interpreted:
                launch_reader(observer, Conditions(is_wanted=False)).launch(*launch)

        observer.lines, observer.on_launch = self._lines, read
        with _tracer().tracing():
            yield

    def reached(self) -> tuple[dict[str, list[int]], list[Branch]]:
        """As a Result has them."""
        sources = (source for source in loaded_sources() if source.is_python and is_kernels_code(source.path))
        names = {os.path.realpath(source.path): source.name for source in sources}
        lines = defaultdict(set, _tracer().take_lines(names.__contains__))
        for path, more in self._lines.items():
            lines[os.path.realpath(path)] |= more
        found = {name: branches_reached(path, name, lines[path]) for path, name in names.items() if lines[path]}
        taken = {name: points for name, (_, points) in found.items() if points}
        return taken, [branch for branches, _ in found.values() for branch in branches]


@cache
def _tracer() -> LineTracer:
    return LineTracer(library_folders())
