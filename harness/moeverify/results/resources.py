"""How the builds of a compiled case changed."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from moeverify.results.build import Build
from moeverify.results.comparison import Difference
from moeverify.results.pairing import paired
from moeverify.results.result import Result

# The same launch, and then the same function under other tiles.
_LIKENESSES: Sequence[Callable[[Build], Hashable]] = (
    lambda build: build.key,
    lambda build: (build.name, build.declared_config, build.over_2gib),
    lambda build: (build.name, build.over_2gib),
)


def resource_changes(before: Result, after: Result) -> Iterator[Difference]:
    if before.builds == after.builds:
        return
    for old, new in paired(before.builds, after.builds, _LIKENESSES):
        if old and new:
            was, now = _figures(old), _figures(new)
            changed = (name for name in was if was[name] != now[name])
            yield from (Difference.at(after, f"{name} of {_title(new)}", was[name], now[name]) for name in changed)
        elif build := old or new:
            configs = (one.config if one else "none" for one in (old, new))
            yield Difference.at(after, f"launch of {_title(build)}", *configs)


def _title(build: Build) -> str:
    return (
        build.name + f" under {build.declared_config}" * bool(build.declared_config) + " over 2 GiB" * build.over_2gib
    )


def _figures(build: Build) -> dict[str, object]:
    instructions = ", ".join(f"{count} x {name}" for name, count in sorted(build.matrix_instructions.items()))
    return {
        "config": build.config,
        "registers": build.registers,
        "spills": build.spills,
        "scratch": build.scratch,
        "LDS": build.lds,
        "occupancy": build.occupancy,
        "matrix instructions": instructions or "none",
        "flags": ", ".join(build.flags) or "none",
    }
