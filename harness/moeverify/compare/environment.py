"""How the circumstances of two runs differ."""

from collections.abc import Iterable, Iterator

from moeverify.records.machine import Gpu
from moeverify.records.part import Part
from moeverify.records.run import Run


def gpu_kinds(gpus: Iterable[Gpu]) -> list[str]:
    """A partitioned card keeps its name, but not its compute units."""
    return sorted({f"{gpu.name} ({gpu.arch}, {gpu.compute_units} CUs)" for gpu in gpus})


def environment_changes(base: Run, new: Run) -> dict[str, list[str]]:
    before, after = _facts(base), _facts(new)
    both = {name: [before.get(name, "none"), after.get(name, "none")] for name in before | after}
    return {name: values for name, values in both.items() if values[0] != values[1]}


def _facts(run: Run) -> dict[str, str]:
    """The parts of a merged run may differ among themselves."""
    models = [("accumulation", remark) for remark in run.remarks if remark.startswith("Accumulation model")]
    values: dict[str, set[str]] = {}
    for name, value in [*(fact for part in run.all_parts for fact in _facts_of(part)), *models]:
        if value:
            values.setdefault(name, set()).add(value)
    return {name: ", ".join(sorted(found)) for name, found in values.items()}


def _facts_of(part: Part) -> Iterator[tuple[str, str | None]]:
    yield from (("commit", part.commit), ("host", part.machine.host), *part.machine.versions.items())
    yield from (("GPUs", kind) for kind in gpu_kinds(part.machine.gpus))
    for op, kernel in part.all_kernels:
        yield f"{op} kernel", kernel.spec
        yield f"source of {kernel.name}", kernel.source_hash
        yield f"caveats of {kernel.name}", " ".join(kernel.caveats(op))
