"""Where cases run, under which of the user's choices, and which of them fit there."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moeverify.architectures import DEFAULT_INTERPRETED, IEEE, Accumulator, architecture
from moeverify.cases.case import FAR_LAYOUTS, GPU_SEQUENCES, Case
from moeverify.errors import UsageError
from moeverify.ops import op_of
from moeverify.outcome import Status
from moeverify.records.calibration import load_calibration
from moeverify.records.machine import Gpu, Machine
from moeverify.records.part import Label
from moeverify.records.result import INTERPRETED, SIMULATED, Result
from moeverify.records.stored import restored
from moeverify.simulator.chips import CHIPS

GIB = 1 << 30

_MOST_STEPS_ON_CPU = 30_000
_MOST_ORACLE_BYTES = 6 * GIB
_FAR_OPERAND_BYTES = 11 * GIB


@dataclass(frozen=True)
class Conditions:
    # The architecture whose number formats are used. None means the GPU's own.
    arch: str | None = None
    timeout: float | None = None
    emulated: bool = False
    calibration: str | None = None
    # Use the interpreter even if there is a GPU.
    interpret: bool = False
    # Execute the compiled code on the CPU, even if there is a GPU.
    simulate: bool = False

    def __post_init__(self) -> None:
        if self.arch is not None:
            architecture(self.arch)
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout must be a positive number of seconds, not {self.timeout:g}")
        if self.calibration is not None:
            load_calibration(Path(self.calibration))
        if self.simulate and (self.interpret or self.emulated):
            raise UsageError(f"--simulate does not go with {'--interpret' if self.interpret else '--emulated'}")
        if self.simulate and self.arch not in (None, *CHIPS):
            raise UsageError(f"--simulate knows {', '.join(CHIPS)}, and not {self.arch}")

    @property
    def avoids_gpus(self) -> bool:
        return self.interpret or self.simulate


@dataclass(frozen=True)
class Target:
    """`arch` is what does the arithmetic, and `formats` the architecture whose number formats are used."""

    arch: str
    formats: str
    evidence: str
    memory: int
    accumulator: Accumulator
    # How the device falls short of its architecture's built-in model, if it was measured.
    shortfalls: str = ""
    # The machine's warning, if the user did not ask for the interpreter.
    unused_gpu: str = ""

    @staticmethod
    def on(machine: Machine, gpu: Gpu | None, conditions: Conditions) -> "Target":
        name = conditions.arch or DEFAULT_INTERPRETED
        if conditions.simulate:
            # Where no model is published, the simulator sums at least as well as IEEE does.
            published = architecture(name).accumulator
            return Target(name, name, SIMULATED, machine.memory, published if published.source == "published" else IEEE)
        if gpu is None:
            unused_gpu = "" if conditions.interpret else machine.unused_gpu
            return Target(name, name, INTERPRETED, machine.memory, IEEE, unused_gpu=unused_gpu)
        evidence = "emulated" if conditions.emulated else "device"
        target = Target(gpu.arch, conditions.arch or gpu.arch, evidence, gpu.memory, architecture(gpu.arch).accumulator)
        if conditions.calibration is None:
            return target
        measured = load_calibration(Path(conditions.calibration))
        if measured.arch != gpu.arch:
            raise UsageError(f"{conditions.calibration} was measured on {measured.arch}, but this GPU is {gpu.arch}")
        return replace(target, accumulator=measured.accumulator, shortfalls="; ".join(measured.shortfalls))

    @staticmethod
    def all_on(machine: Machine, conditions: Conditions) -> list["Target"]:
        """One for each GPU, or else the CPU."""
        return [Target.on(machine, gpu, conditions) for gpu in machine.gpus] or [Target.on(machine, None, conditions)]

    @staticmethod
    def from_json(row: dict[str, Any]) -> "Target":
        return restored(Target, row)

    def result(self, case_id: str, kernel: str, status: Status, message: str = "") -> Result:
        return Result(case_id, op_of(case_id), kernel, *self.label, status, message)

    @property
    def label(self) -> Label:
        return Label(self.arch, self.formats, self.evidence)

    @property
    def is_interpreted(self) -> bool:
        return self.evidence == INTERPRETED

    @property
    def is_simulated(self) -> bool:
        return self.evidence == SIMULATED

    @property
    def is_on_cpu(self) -> bool:
        return self.is_interpreted or self.is_simulated

    @property
    def device(self) -> str:
        return "cpu" if self.is_on_cpu else "cuda:0"

    @property
    def remarks(self) -> list[str]:
        """On what the results and their bounds rest."""
        model = self.accumulator
        remarks = [f"Accumulation model: {model.source}."]
        if self.is_simulated:
            rounding = "by the published model" if model.source == "published" else "once, which is an assumption"
            remarks = [f"The simulated matrix instructions of {self.arch} round {rounding}."]
        elif not self.is_interpreted:
            bits = f"sums keep {model.kept_bits} bits, and FP8 sums {model.fp8_kept_bits}"
            advice = " `moeverify calibrate` measures it." if model.source == "assumed" else ""
            remarks = [f"Accumulation model of {self.arch}: {model.source} ({bits}).{advice}"]
        if self.shortfalls:
            remarks.append(f"This device is worse than the built-in model, so the bounds are wider: {self.shortfalls}.")
        if self.unused_gpu:
            remarks.insert(0, self.unused_gpu)
        return [*remarks, *architecture(self.formats).assumptions]

    def memory_needed(self, case: Case) -> int:
        """The operands twice, as drawn and as placed, a few outputs, the kernel's scratch and the oracle's."""
        cost = case.cost()
        tensors = 3 * (cost.operand_bytes + cost.output_bytes) + cost.scratch_bytes + 16 * case.routes
        far_operands = 0
        if case.layout in FAR_LAYOUTS and not self.is_on_cpu:
            far_operands = len(case.operands) if case.strided == "all" else 1
        return tensors + min(64 * tensors, _MOST_ORACLE_BYTES) + far_operands * _FAR_OPERAND_BYTES

    def obstacle(self, case: Case) -> str | None:
        """Why this case is skipped here."""
        if self.is_on_cpu and case.sequence in GPU_SEQUENCES:
            return f"sequence={case.sequence} needs a GPU"
        if self.is_on_cpu and case.cost().steps > _MOST_STEPS_ON_CPU:
            return f"too large for the {'simulator' if self.is_simulated else 'interpreter'}: it needs a GPU"
        if self.memory_needed(case) > 0.9 * self.memory:
            return f"it needs about {self.memory_needed(case) / GIB:.0f} GiB, of {self.memory / GIB:.0f} GiB here"
        return None
