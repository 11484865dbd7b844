"""The words that every form of the report shares."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from moeverify.records.grouping import Group, groups_of
from moeverify.records.machine import Machine
from moeverify.records.part import Label
from moeverify.records.result import COMPILED
from moeverify.records.run import Run
from moeverify.reports.figures import Table
from moeverify.reports.text import counted

# The strongest first.
EVIDENCE = {
    "device": "ran on this hardware",
    "emulated": "ran on an emulator, by the user's word",
    "simulated": "ran this architecture's compiled code in a simulator on a CPU, not on a GPU",
    "interpreted": "ran on a CPU with this architecture's number formats, not on a GPU",
    COMPILED: "were built for this architecture, and never run",
}

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def labels(run: Run) -> list[Label]:
    """Those that were planned count too, so that an architecture with no result is not forgotten."""
    planned = (label for part in run.all_parts for label in part.labels)
    strength = {evidence: rank for rank, evidence in enumerate(EVIDENCE)}
    # A kernel may have been simulated unasked on all its cases.
    replaced = {result.planned_label for result in run.results if result.replaces_interpreted}
    idle = replaced if replaced and not run.missing else set()
    found = {*(set(planned) - idle), *(result.label for result in run.results)}
    # With the length, gfx950 comes before gfx1250.
    return sorted(found, key=lambda label: (strength.get(label.evidence, len(strength)), len(label.arch), label))


def title(label: Label) -> str:
    return f"{label.arch}, {label.evidence}" + (
        f", with the formats of {label.formats}" if label.formats != label.arch else ""
    )


def meaning(label: Label) -> str:
    return EVIDENCE.get(label.evidence, "have evidence that this moeverify does not know")


def caveats(run: Run) -> list[str]:
    kernels = (pair for part in run.all_parts for pair in part.kernels.items())
    return list(dict.fromkeys(f"{kernel.name}: {caveat}" for op, kernel in kernels for caveat in kernel.caveats(op)))


def failure_lists(run: Run) -> dict[str, list[Group]]:
    """By their headings."""
    lists = (("Failed shapes", run.failures), ("Cases with no verdict", run.invalid))
    found = ((heading, len(results), groups_of(results)) for heading, results in lists if results)
    return {f"{heading} ({count}), in {counted(len(groups), 'group')}": groups for heading, count, groups in found}


def environment(run: Run) -> Table:
    rows = [
        (
            " and ".join(map(str, part.labels)),
            _hardware(part.machine),
            ", ".join(f"{name} {version}" for name, version in part.machine.versions.items() if version),
            part.commit or "none",
            part.started,
            part.command,
        )
        for part in run.all_parts
    ]
    return Table("Environment", ("results", "hardware", "versions", "commit", "started", "command"), rows)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _hardware(machine: Machine) -> str:
    gpus = Counter(f"{gpu.name} ({gpu.arch}, {gpu.compute_units} CUs)" for gpu in machine.gpus)
    return ", ".join([*(f"{count} x {gpu}" for gpu, count in gpus.items()), f"{machine.cores} CPU cores"])
