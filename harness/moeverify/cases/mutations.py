"""Changing a case at random, for the fuzzer. Sizes are drawn on a log scale, since kernels dispatch on that."""

import math
from random import Random

from moeverify.cases.case import SORT_BLOCKS, Case
from moeverify.cases.domains import Size
from moeverify.cases.grids import levels_of, meaningful
from moeverify.cases.strategies import LEAST_CHANCES

_MOST_SIZE = {"T": 1 << 17, "E": 1024, "top_k": 16}
_MOST_DIMENSION = 1 << 14
_THIN = {"T": 8, "E": 2, "top_k": 1}
_THIN_DIMENSION = 32
_MANY_TOKENS = 1024
_MOST_BYTES_PER_STEP = 1 << 14


def resized(case: Case, random: Random, most_steps: int, keeping: tuple[str, ...] = ()) -> Case | None:
    """With some sizes drawn afresh. If that costs too much, the others give way as far as they can."""
    sizes = [
        name for name, kind in case.domains().items() if isinstance(kind, Size) and name not in (*case.lacks, *keeping)
    ]
    random.shuffle(sizes)
    count = random.randint(1, 3)
    changed = {name: _size(case, name, random) for name in sizes[:count]}
    if changed.get("T", 0) > _MANY_TOKENS:
        case = case.near(block_size_m=max(SORT_BLOCKS))
    for name in (None, *sizes[count:]):
        if name:
            changed[name] = min(getattr(case, name), _THIN.get(name, max(_THIN_DIMENSION, case.step_of(name))))
        experts = max(changed.get("E", case.E), changed.get("top_k", case.top_k))
        if (found := meaningful(case, **{**changed, "E": experts})) and _is_fit(found, most_steps):
            return found
    return None


def mutated(case: Case, random: Random, most_steps: int) -> Case:
    """With another seed, and one other field changed."""
    case, levels = case.but(seed=random.randrange(1 << 20)), levels_of(type(case))
    name = random.choice(list(levels))
    if isinstance(case.domains()[name], Size):
        return resized(case, random, most_steps) or case
    found = meaningful(case, **{name: random.choice(levels[name])})
    return found if found and _is_fit(found, max(most_steps, case.cost().steps)) else case


def _size(case: Case, name: str, random: Random) -> int:
    """Half of them are round, as real models' are, or next to that."""
    size = 2 ** random.uniform(0, math.log2(_MOST_SIZE.get(name, _MOST_DIMENSION)))
    if random.random() < 0.5:
        unit = 2 ** max(0, int(math.log2(size)) - random.randint(0, 2))
        size = round(size / unit) * unit + random.choice((-1, 0, 0, 1))
    return max(1, round(size / case.step_of(name))) * case.step_of(name)


def _is_fit(case: Case, most_steps: int) -> bool:
    cost = case.cost()
    is_small = cost.steps <= most_steps and cost.operand_bytes + cost.output_bytes <= most_steps * _MOST_BYTES_PER_STEP
    return is_small and (case.chances >= LEAST_CHANCES or not case.has_bounds)
