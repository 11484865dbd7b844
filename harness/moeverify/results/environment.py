"""How the circumstances of two runs differ."""

from moeverify.results.machine import Machine
from moeverify.results.run import Run


def gpu_kinds(machine: Machine, arch: str | None = None) -> list[str]:
    """A partitioned card keeps its name, but not its compute units."""
    gpus = (gpu for gpu in machine.gpus if arch in (None, gpu.arch))
    return sorted({f"{gpu.name} ({gpu.arch}, {gpu.compute_units} CUs)" for gpu in gpus})


def environment_changes(base: Run, new: Run) -> dict[str, list[str]]:
    before, after = _facts(base), _facts(new)
    both = {name: [before.get(name) or "none", after.get(name) or "none"] for name in before | after}
    return {name: values for name, values in both.items() if values[0] != values[1]}


def _facts(run: Run) -> dict[str, str | None]:
    machine = run.machine
    facts = {"commit": run.commit, "host": machine.host, "GPUs": ", ".join(gpu_kinds(machine)), **machine.versions}
    facts["accumulation model"] = " ".join(remark for remark in run.remarks if remark.startswith("Accumulation model"))
    for op, first in run.kernels.items():
        kernels = [first, *run.rivals.get(op, ())]
        facts[f"{op} kernel"] = ", ".join(kernel.spec for kernel in kernels)
        for kernel in kernels:
            facts[f"source of {kernel.name}"] = kernel.source_hash
            facts[f"caveats of {kernel.name}"] = " ".join(kernel.caveats(op))
    return facts
