"""Which shards belong together, and which of them are missing or doubled."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from moeverify.results.part import Part

_MOST_LISTED = 8


def family(part: Part) -> Hashable:
    """Shards complete each other only if they divide the same cases, for the same code and architecture."""
    assert part.shard is not None
    code = tuple((op, kernel.name, kernel.source_hash) for op, kernel in sorted(part.kernels.items()))
    return tuple(sorted(part.labels)), part.commit, code, part.shard.count, part.shard.whole


def shard_faults(parts: Iterable[Part]) -> Iterator[str]:
    families: dict[Hashable, list[Part]] = {}
    for part in parts:
        if part.shard:
            families.setdefault(family(part), []).append(part)
    for members in families.values():
        shards = [part.shard for part in members if part.shard]
        seen, count = Counter(shard.index for shard in shards), shards[0].count
        place = " and ".join(map(str, members[0].labels))
        if missing := [index for index in range(1, count + 1) if not seen[index]]:
            yield f"{_listed(missing, count)} missing on {place}"
        if doubled := sorted(index for index in seen if seen[index] > 1):
            yield f"{_listed(doubled, count)} doubled on {place}"


def _listed(indices: list[int], count: int) -> str:
    names = " ".join(f"{index}/{count}" for index in indices[:_MOST_LISTED])
    more = f" and {len(indices) - _MOST_LISTED} more" if len(indices) > _MOST_LISTED else ""
    return f"shard {names} is" if len(indices) == 1 else f"shards {names}{more} are"
