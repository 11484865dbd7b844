"""Hypothesis strategies for the cases of any op."""

from typing import Any

from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st

from moeverify.cases.case import EXACT_DATA, PROPERTIES, STRIDED_LAYOUTS, Case
from moeverify.cases.domains import Size
from moeverify.cases.grids import meaningful

_MOST_RANDOM_SIZE = {"T": 300, "E": 40, "top_k": 8}
_MOST_RANDOM_DIMENSION = 320
# With fewer outputs, chance may leave no element that can be told from zero.
LEAST_CHANCES = 64


@st.composite
def cases(draw: st.DrawFn, case_type: type[Case], most_steps: int) -> Case:
    domains = case_type.domains()
    sizes: dict[str, Any] = {
        name: draw(_sizes(name, domain))
        for name, domain in domains.items()
        if isinstance(domain, Size) and name not in case_type.lacks
    }
    if "E" in sizes:
        sizes["E"] = max(sizes["E"], sizes["top_k"])
    case = case_type(**sizes).but(seed=draw(st.integers(0, 1 << 20)))
    choices: dict[str, tuple[Any, ...]] = {
        **{name: domain.levels for name, domain in domains.items() if domain.levels and name not in sizes},
        "layout": ("contiguous", "contiguous", "contiguous", "mixed", *STRIDED_LAYOUTS),
        "sequence": ("repeat", "repeat", "refill"),
    }
    for name, levels in choices.items():
        case = meaningful(case, **{name: draw(st.sampled_from(levels))}) or case
    assume(case.cost().steps <= most_steps and (case.chances >= LEAST_CHANCES or not case_type.has_bounds))
    return case


def properties_of(case_type: type[Case]) -> list[str]:
    """The names that `property_cases` takes for this op."""
    domains = case_type.domains()
    sequences = list(filter(domains["sequence"].allows, PROPERTIES))
    return ["constant", *sequences] if domains["data"].allows("constant") else sequences


@st.composite
def property_cases(draw: st.DrawFn, case_type: type[Case], most_steps: int, name: str) -> Case:
    """`name` is a sequence that relates two calls, or "constant" for an input whose answer is a count."""
    case = draw(cases(case_type, most_steps))
    assume(case.T > 1)
    if name not in PROPERTIES:
        return case.with_defaults(case.options()).but(data=name)
    data = case.data if name == "resorted" else draw(st.sampled_from(EXACT_DATA[:2]))
    found = meaningful(case, sequence=name, data=data)
    assume(found is not None)
    return found or case


def examples(strategy: st.SearchStrategy[Case], count: int, random_seed: int) -> list[Case]:
    """About `count` distinct cases. The same seed gives the same ones only under one version of Hypothesis."""
    found: dict[Case, None] = {}

    @seed(random_seed)
    @settings(
        max_examples=count + 1,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        deadline=None,
    )
    @given(strategy)
    def collect(case: Case) -> None:
        found.setdefault(case)

    collect()
    # Hypothesis always begins with the simplest example.
    return list(found)[1:]


def _sizes(name: str, domain: Size) -> st.SearchStrategy[int]:
    most = _MOST_RANDOM_SIZE.get(name, _MOST_RANDOM_DIMENSION)
    steps = st.integers(domain.least // domain.step, most // domain.step)
    return st.one_of(steps.map(lambda count: count * domain.step), st.sampled_from(domain.edges))
