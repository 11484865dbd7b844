"""Completing an earlier run, if its results still hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from moeverify.errors import UsageError
from moeverify.outcome import Status
from moeverify.results.judged import sources_of
from moeverify.results.run import Run
from moeverify.results.sources import Source, differing, listed

# From paths to their files' hashes, on the machine that runs the kernels.
Hasher = Callable[[list[str]], list[str | None]]


def resumed(earlier: Run, fresh: Run, hashes_of: Hasher) -> Run:
    """The earlier run, less the results that were no verdict. It must be the same run."""
    before, now = earlier.all_parts, fresh.all_parts
    differences = {
        "kernels": [part.kernels for part in before] != [part.kernels for part in now],
        "conditions": earlier.remarks != fresh.remarks,
        "commits": earlier.commit != fresh.commit,
        "cases": [part.planned for part in before] != [part.planned for part in now],
        "architectures": any(result.label not in fresh.labels for result in earlier.results),
    }
    if different := [name for name, differs in differences.items() if differs]:
        raise UsageError(f"--resume: the earlier run had other {' and '.join(different)}. It was: {earlier.command}")
    recorded = sources_of((kernel for part in before for kernel in part.kernels.values()), earlier.results)
    imported = sources_of((kernel for part in now for kernel in part.kernels.values()), ())
    refuse_edits(recorded, imported, datetime.fromisoformat(earlier.started).timestamp() + 1, hashes_of)
    results = [result for result in earlier.results if result.status is not Status.INVALID]
    asked = {name: getattr(fresh, name) for name in ("kernels", "labels", "shard", "named", "tables", "parts")}
    return replace(earlier, finished=None, results=results, **asked)


def refuse_edits(recorded: Sequence[Source], imported: Sequence[Source], since: float, hashes_of: Hasher) -> None:
    """`recorded` is all that the earlier work loaded, and `imported` what the kernels load now before any call."""
    hashes = hashes_of([source.path for source in recorded])
    changed = [source for source, digest in zip(recorded, hashes, strict=True) if digest != source.digest]
    # The path may lead to another checkout now.
    changed += [source for source in imported if differing([source, *(s for s in recorded if s.name == source.name)])]
    if recorded:
        changed += [source for source in imported if source.is_python and source.name not in {s.name for s in recorded}]
    else:  # An older moeverify kept none.
        paths = ((source, Path(source.path)) for source in imported)
        changed += [source for source, path in paths if path.exists() and path.stat().st_mtime > since]
    if changed:
        raise UsageError(
            f"--resume: {listed(changed)} changed since the earlier results, so start afresh in another --out"
        )
