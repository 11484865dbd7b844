"""The user's files on which a kernel's results rest, so that results from before an edit are never taken for fresh."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Source:
    # The same on every runner, such as `my_kernels/moe.py`.
    name: str
    path: str
    # The first 16 digits of its SHA-256.
    digest: str

    @property
    def is_python(self) -> bool:
        """Other files, such as built libraries and tables, may rightly differ between runners."""
        return self.name.endswith(".py")


def hash_of_file(path: str) -> str | None:
    """None unless it is a regular file that can be read."""
    try:
        if not Path(path).is_file():
            return None
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except (OSError, ValueError):
        return None


def hashes_here(paths: list[str]) -> list[str | None]:
    return list(map(hash_of_file, paths))


def differing(sources: Iterable[Source]) -> list[Source]:
    """One for each name that occurs with two contents."""
    first: dict[str, Source] = {}
    found = {source.name: source for source in sources if first.setdefault(source.name, source).digest != source.digest}
    return list(found.values())


def unshared(imports: Iterable[Iterable[Source]]) -> list[Source]:
    """The modules that only some imports of one kernel loaded, as when a fallback stands in for a missing one."""
    known = [found for sources in imports if (found := {one.name: one for one in sources if one.is_python})]
    return [source for found in known for name, source in found.items() if not all(name in other for other in known)]


def listed(sources: Iterable[Source]) -> str:
    first, *others = dict.fromkeys(source.name for source in sources)
    return f"{first} and {len(others)} more" if others else first
