"""Noting each of the user's files that a kernel's code imports, runs or reads, whether at import or in a call."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

from moeverify.child.blame import is_installed, is_pythons_file, is_users_file
from moeverify.records.sources import Source, hash_of_file

_LOADER = str(Path(__file__).with_name("loading.py"))
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")
# The libraries' modules that open a file only because their caller names it.
_READERS = ("numpy.", "torch.serialization", "torch.utils.cpp_extension", "torch.utils._cpp_extension_versioner")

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
        elif str(path).endswith(".pyc"):
            _drop_if_stale(Path(path))
        else:
            _note(path)


def _drop_if_stale(cached: Path) -> None:
    """Python trusts bytecode if the source's size and time agree, and a copy can keep both."""
    with suppress(OSError, ValueError):
        source = source_from_cache(cached)
        is_edited_here = is_users_file(source) and not is_installed(source)
        if is_edited_here and Path(source).stat().st_ctime_ns > cached.stat().st_mtime_ns:
            cached.unlink()


def _note(file: object, whoever_asks: bool = False) -> None:
    global _is_watching
    if not isinstance(file, str | os.PathLike) or str(file).startswith("<"):
        return
    path = os.path.abspath(file)  # noqa: PTH100
    if path in _sources or path in _others or path.startswith(_SYSTEM) or not is_users_file(path):
        return
    if not (whoever_asks or _is_asked_for_by_the_kernel(is_data=not path.endswith(".py"))):
        if path.endswith(".py"):
            _others.add(path)
        return
    _is_watching = False  # Hashing opens the file again.
    try:
        if digest := hash_of_file(path):
            _sources[path] = Source(_portable_name(Path(path)), path, digest)
    finally:
        _is_watching = True


def _is_asked_for_by_the_kernel(is_data: bool) -> bool:
    def only_reads(frame: FrameType) -> bool:
        is_reader = is_data and str(frame.f_globals.get("__name__")).startswith(_READERS)
        return is_reader or frame.f_code.co_filename == __file__ or is_pythons_file(frame.f_code.co_filename)

    frame: FrameType | None = sys._getframe()
    while frame and only_reads(frame):
        frame = frame.f_back
    asker = frame.f_code.co_filename if frame else _LOADER
    return asker == _LOADER or (is_users_file(asker) and asker not in _others)


def _portable_name(path: Path) -> str:
    """Runners keep a checkout in different places, so a file goes by its path from the nearest import folder."""
    folders = [folder for entry in sys.path if (folder := Path(entry).absolute()) in path.parents]
    nearest = max(folders, key=lambda folder: len(folder.parts), default=None)
    names = (str(path.relative_to(folder)) for folder in ((nearest, *nearest.parents) if nearest else ()))
    taken = {source.name for source in _sources.values()}
    return next((name for name in names if name not in taken), str(path))
