"""What the compiled launches need of an architecture."""

from collections import Counter
from collections.abc import Callable, Iterable

from moeverify.records.build import Build
from moeverify.records.result import Result
from moeverify.reports.figures import Table
from moeverify.reports.summary import grouped

_FIGURES = ("registers", "spills", "scratch, B", "LDS, B", "of LDS limit", "occupancy")


def flag_counts(results: Iterable[Result]) -> Counter[str]:
    return Counter(flag for result in results for build in result.builds for flag in build.flags)


def resource_tables(results: list[Result]) -> list[Table]:
    built = [(result, build) for result in results for build in result.builds]
    functions = grouped(built, lambda pair: (pair[0].kernel, pair[1].name))
    worst = [(*key, *_summary([build for _, build in pairs])) for key, pairs in sorted(functions.items())]
    # Many cases lead to the same launch.
    launches = grouped(built, lambda pair: (pair[0].kernel, repr(pair[1]))).values()
    each = [_launch(*pairs[0], len(pairs)) for pairs in sorted(launches, key=lambda pairs: not pairs[0][1].flags)]
    explanation = (
        "Each figure is the worst of the function's launches. Registers, spills and scratch are for each thread, "
        "and LDS for each workgroup. Occupancy is waves on each SIMD, or warps on each quarter of an SM."
    )
    columns = ("kernel", "function", "flags", *_FIGURES, "matrix instructions")
    details = ("declared config", "error", "first case", "command")
    return [
        Table("Compile resources", columns, worst, explanation),
        Table("Launches", (*columns, "config", "cases", *details), each, details=len(details)),
    ]


def _launch(result: Result, build: Build, cases: int) -> tuple[str, ...]:
    config = (
        build.config
        + (", operands over 2 GiB" if build.over_2gib else "")
        + (", autotuned" if build.is_autotuned else "")
    )
    details = (build.declared_config or "", build.error or "", result.case, result.repro or "")
    return result.kernel, build.name, *_summary([build]), config, str(cases), *details


def _summary(builds: list[Build]) -> tuple[str, ...]:
    def worst(values: Iterable[float | None], pick: Callable[[list[float]], float] = max, form: str = ".10g") -> str:
        known = [value for value in values if value is not None]
        return format(pick(known), form) if known else "-"

    return (
        ", ".join(dict.fromkeys(flag for build in builds for flag in build.flags)) or "-",
        *(worst(getattr(build, name) for build in builds) for name in ("registers", "spills", "scratch", "lds")),
        worst(
            (build.lds / build.lds_limit for build in builds if build.lds is not None and build.lds_limit), form=".0%"
        ),
        worst((build.occupancy for build in builds), min, ".3g"),
        ", ".join(sorted({name for build in builds for name in build.matrix_instructions})) or "-",
    )
