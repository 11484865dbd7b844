"""The grids from which suites are made. They work for any op, from what its fields say of themselves.

Where an op lacks a field or a value, `near` leaves it out, and a suite drops the duplicates that this makes.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

from moeverify.cases.case import SORT_BLOCKS, STRIDED_LAYOUTS, Case
from moeverify.cases.domains import Choice, Size
from moeverify.errors import UsageError

# Two large sizes meet in some case, but there is no need for all of them to meet in one.
_AFFORDABLE_STEPS = 80
# More than fit a signed byte, and no power of two.
_MANY_EXPERTS = 136

Pair = frozenset[tuple[str, Any]]


def each_level(case_type: type[Case]) -> Iterator[Case]:
    """The default case with one field changed, so that a kernel which refuses much is still well tried."""
    for name, domain in case_type.domains().items():
        if not isinstance(domain, Size):
            for level in (*domain.levels, *domain.edges):
                base = case_type().near(data="normal" if domain.option else "exact")
                if case := nearest_holding(base, {name: level}, levels_of(case_type)):
                    yield case
    yield case_type().near(routing="none", data="exact")


def boundaries(case_type: type[Case]) -> Iterator[Case]:
    """Sizes at and either side of tile multiples."""
    domains, narrow = case_type.domains(), _narrow(case_type)
    sentinels = cycle(domains["sentinel"].levels or [case_type.sentinel])
    for tokens in domains["T"].edges:
        # One expert has exactly T routes, so that the sort block is just filled, or just not.
        block = min(SORT_BLOCKS, key=lambda block: abs(block - tokens))
        yield narrow.near(T=tokens, routing="hot", block_size_m=block, sentinel=next(sentinels))
    for experts in domains["E"].edges:
        yield narrow.near(T=12, E=experts, top_k=min(2, experts), block_size_m=16)
    yield narrow.near(T=12, E=1040, block_size_m=16, sequence="cold")
    yield narrow.near(T=1060, E=3, routing="skewed", block_size_m=64)
    yield narrow.near(T=35, E=70, routing="balanced", block_size_m=16)
    for top_k in domains["top_k"].edges:
        yield narrow.near(T=11, E=top_k + 3, top_k=top_k, block_size_m=16)
    for experts in (4, 33):
        yield narrow.near(T=5, E=experts, top_k=experts, block_size_m=16)
    for name in case_type.dimensions():
        for size in domains[name].edges:
            yield case_type().near(T=13, E=3, data="rounding").but(**{name: size})


def many_tiles(case_type: type[Case]) -> Iterator[Case]:
    """Eight tiles of 256, a ragged ten, and three by three. Kernels deal tiles out to eight XCDs, and in groups."""
    base, names = _narrow(case_type).near(T=13, E=3, data="rounding", sequence="once"), case_type.dimensions()
    alone = [{name: size} for name in names for size in (2048, 2312)]
    for sizes in [*alone, dict.fromkeys(names, 520)] if names else []:
        yield base.near(**base.rounded_up(sizes))


def dense(case_type: type[Case]) -> Iterator[Case]:
    """Ragged counts of live routes, and of tokens, just past 2**15 and 2**16."""
    for tokens, experts, top_k in ((4099, 8, 8), (32_771, 3, 1), (65_539, 2, 1)):
        yield _narrow(case_type).near(T=tokens, E=experts, top_k=top_k, block_size_m=128, sequence="once")


def thin(case_type: type[Case], tokens: int, experts: int, top_k: int) -> Case:
    """As cheap as a case of these counts can be."""
    block = next((block for block in SORT_BLOCKS if block >= tokens), SORT_BLOCKS[-1])
    return _narrow(case_type).near(T=tokens, E=experts, top_k=top_k, block_size_m=block, routing="few", sequence="once")


def aligned(case_type: type[Case]) -> Iterator[Case]:
    """Round sizes and no options, for kernels that refuse everything else."""
    base = case_type().near(T=24, E=3).but(**dict.fromkeys(case_type.dimensions(), 256))
    levels = levels_of(case_type)
    varied = {name: values for name, values in levels.items() if name in ("routing", "data", "sentinel")}
    if "tail" in levels:
        varied["tail"] = levels["tail"][::-1]
    for turn in range(max(map(len, varied.values()))):
        yield base.but(**{name: values[turn % len(values)] for name, values in varied.items()})


def crossed(case_type: type[Case]) -> Iterator[Case]:
    """Every pair of levels on plain inputs. Then, with every level, each of the things that a kernel may refuse."""
    levels = levels_of(case_type)
    yield from pairwise(case_type(), levels)
    yield from pairwise(case_type(), {"layout": ("odd", "transposed"), **levels}, involving="layout")
    if extras := _opt_ins_of(case_type):
        yield from pairwise(case_type(), {"extra": extras, **levels}, involving="extra")
    if "E" not in case_type.lacks:
        thin_levels = {name: values for name, values in levels.items() if name not in case_type.dimensions()}
        # One token would reach few of them.
        thin_levels |= {"E": (_MANY_EXPERTS,), "T": [tokens for tokens in levels["T"] if tokens > 1]}
        yield from pairwise(_narrow(case_type).but(sequence="once"), thin_levels, involving="E")


def layouts(case_type: type[Case]) -> Iterator[Case]:
    """Each layout on all tensors at once, and each tensor strided alone."""
    base = _with_every_flag(case_type().near(T=21, data="rounding"))
    for layout in STRIDED_LAYOUTS:
        yield base.near(layout=layout)
        yield case_type().near(T=21, data="rounding", layout=layout)
    for seed in range(3):
        yield base.near(layout="mixed", seed=seed)
    strided = case_type.domains()["strided"]
    assert isinstance(strided, Choice)
    for name in strided.choices[1:]:
        for layout in ("padded", "transposed"):
            yield base.near(layout=layout, strided=name)


def far_offsets(case_type: type[Case], layout: str) -> Iterator[Case]:
    """Each operand spread past 2**31 elements and 2**32 bytes."""
    for name in case_type.operands:
        yield case_type().near(T=16, E=8, routing="balanced", data="rounding", layout=layout, strided=name)


def sequences(case_type: type[Case]) -> Iterator[Case]:
    ragged = dict.fromkeys(case_type.dimensions(), 160)
    for base in (case_type().near(data="exact"), _with_every_flag(case_type().near(routing="dropped", seed=2))):
        for sequence in ("refill", "cold", "grow", "stream", "graph"):
            yield base.near(sequence=sequence)
    yield case_type().near(data="exact", routing="empty", E=8, sequence="refill")
    yield case_type().near(data="exact", routing="dropped", sequence="refill")
    yield case_type().near(data="exact", sequence="recycled")
    yield case_type().near(data="rounding", sequence="configs")
    base = case_type().near(T=70, E=3, routing="offrank", data="rounding", sequence="configs")
    yield _with_every_flag(base.but(**ragged))
    yield _narrow(case_type).near(routing="empty", sequence="configs", data="normal")


def opt_ins(case_type: type[Case]) -> Iterator[Case]:
    for name in _opt_ins_of(case_type):
        flagged = _with_every_flag(case_type().near(E=8, top_k=3, seed=1))
        # With duplicates, one of two experts then has more routes than there are tokens, and than fill whole blocks.
        crowded = _narrow(case_type).near(T=max(SORT_BLOCKS), E=2, top_k=2)
        for base in (case_type().near(data="exact"), case_type(), flagged, crowded):
            if case := meaningful(base, extra=name):
                yield case


def _opt_ins_of(case_type: type[Case]) -> Sequence[str]:
    extra = case_type.domains()["extra"]
    assert isinstance(extra, Choice)
    return extra.choices[1:]


def _narrow(case_type: type[Case]) -> Case:
    return case_type().near(data="exact").but(**dict.fromkeys(case_type.dimensions(), 32))


def _with_every_flag(case: Case) -> Case:
    return case.but(**{name: True for name, domain in case.domains().items() if domain.levels == (False, True)})


def levels_of(case_type: type[Case]) -> dict[str, Sequence[Any]]:
    return {name: domain.levels for name, domain in case_type.domains().items() if domain.levels}


def pairs_in(case: Case, names: Sequence[str]) -> set[Pair]:
    return set(map(frozenset, itertools.combinations(((name, getattr(case, name)) for name in names), 2)))


def pairwise(base: Case, levels: Mapping[str, Sequence[Any]], involving: str | None = None) -> Iterator[Case]:
    """A few cases in which every two levels of every two fields meet, or only the pairs `involving` one field.

    It is greedy, with no randomness. A pair that no meaningful case can hold, such as top_k=6 with E=3, is left out.
    """
    names = list(levels)
    wanted = [
        ((first, a), (second, b))
        for first, second in itertools.combinations(sorted(names, key=lambda name: -len(levels[name])), 2)
        if involving in (None, first, second)
        for a in levels[first]
        for b in levels[second]
    ]
    missing: set[Pair] = set(map(frozenset, wanted))
    off_level = [name for name in names if getattr(base, name) not in levels[name]]
    start = base.but(**{name: levels[name][(len(levels[name]) - 1) // 2] for name in off_level})
    for turn, pair in enumerate(wanted):
        if frozenset(pair) in missing and (case := nearest_holding(start, dict(pair), levels)):
            case = _improved(case, [name for name in names if name not in dict(pair)], levels, missing, turn)
            missing -= pairs_in(case, names)
            yield case


def meaningful(case: Case, **changes: Any) -> Case | None:
    try:
        changed = case.but(**changes)
    except UsageError:
        return None
    return changed if changed.is_meaningful() else None


def nearest_holding(start: Case, fixed: dict[str, Any], levels: Mapping[str, Sequence[Any]]) -> Case | None:
    """A case with these values, changing as few other fields as it takes."""
    others = [(name, level) for name in levels if name not in fixed for level in levels[name]]
    for count in range(3):
        for changes in itertools.combinations(others, count):
            if case := meaningful(start, **dict(changes), **fixed):
                return case
    return None


def _improved(case: Case, free: list[str], levels: Mapping[str, Sequence[Any]], missing: set[Pair], turn: int) -> Case:
    def gain(name: str, level: Any) -> int:
        return sum(frozenset(((name, level), (other, getattr(case, other)))) in missing for other in levels)

    for name in free * 2:
        # Ties go to a different level each time, which spreads the cases over the triples too.
        shift = turn % len(levels[name])
        rotated = [*levels[name][shift:], *levels[name][:shift]]
        ranked = sorted(rotated, key=lambda level: -gain(name, level))
        most_steps = max(_AFFORDABLE_STEPS, case.cost().steps)
        candidates = filter(None, (meaningful(case, **{name: level}) for level in ranked))
        case = next(candidate for candidate in candidates if candidate.cost().steps <= most_steps)
    return case
