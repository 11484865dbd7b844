"""Noting each of the user's files that a kernel's code imports, runs or reads, whether at import or in a call."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from moeverify.execution.blame import is_pythons_file, is_users_file
from moeverify.results.sources import Source, hash_of_file

_LOADER = str(Path(__file__).with_name("loading.py"))
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")

_is_watching = False
_sources: dict[str, Source] = {}
# Files that are not the kernel's source: what torch and Triton load for themselves, and what the kernel writes.
_others: set[str] = set()


def loaded_sources() -> list[Source]:
    """All that this process has loaded so far, each as it was when first loaded."""
    return [source for path, source in _sources.items() if path not in _others]


@contextmanager
def watching_sources() -> Iterator[None]:
    global _is_watching
    _install()
    was_watching, _is_watching = _is_watching, True
    try:
        yield
    finally:
        _is_watching = was_watching


@cache
def _install() -> None:
    is_users_file(__file__)  # It looks for the libraries at its first call, which the hook must not do.
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _is_watching:
        return
    if event == "exec":
        _note(getattr(arguments[0], "co_filename", None))
    elif event == "import":  # It has a file's name only for an extension module.
        _note(arguments[1])
    elif event == "ctypes.dlopen":
        _note(arguments[0], whoever_asks=True)
    elif event == "open" and isinstance(arguments[0], str | os.PathLike):
        path, _, flags = arguments
        if flags & (os.O_WRONLY | os.O_RDWR):
            _others.add(os.path.abspath(path))  # noqa: PTH100
        elif not str(path).endswith(".pyc"):
            _note(path)


def _note(file: object, whoever_asks: bool = False) -> None:
    global _is_watching
    if not isinstance(file, str | os.PathLike) or str(file).startswith("<"):
        return
    path = os.path.abspath(file)  # noqa: PTH100
    if path in _sources or path in _others or path.startswith(_SYSTEM) or not is_users_file(path):
        return
    if not (whoever_asks or _is_asked_for_by_the_kernel()):
        if path.endswith(".py"):
            _others.add(path)
        return
    _is_watching = False  # Hashing opens the file again.
    try:
        if digest := hash_of_file(path):
            _sources[path] = Source(_portable_name(Path(path)), path, digest)
    finally:
        _is_watching = True


def _is_asked_for_by_the_kernel() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_filename == __file__ or is_pythons_file(frame.f_code.co_filename)):
        frame = frame.f_back
    asker = frame.f_code.co_filename if frame else _LOADER
    return asker == _LOADER or (is_users_file(asker) and asker not in _others)


def _portable_name(path: Path) -> str:
    """Runners keep a checkout in different places, so a file goes by its path from the nearest import folder."""
    folders = [folder for entry in sys.path if (folder := Path(entry).absolute()) in path.parents]
    return str(path.relative_to(max(folders, key=lambda folder: len(folder.parts)))) if folders else str(path)
