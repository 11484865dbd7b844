"""Without a GPU a kernel runs in a tool of ours, whose own faults must not be taken for the kernel's.

So each tool is held against another: the interpreter against the compiler, and the simulator against the interpreter.
"""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from moeverify.cases.case import Case
from moeverify.child.blame import WHILE_BUILDING
from moeverify.child.target import Conditions, Target
from moeverify.outcome import TOO_LARGE, Status
from moeverify.records.grouping import symptom
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.result import Result
from moeverify.simulator.chips import CHIPS


def may_simulate_unasked(target: Target, conditions: Conditions) -> bool:
    return target.is_interpreted and target.arch in CHIPS and not conditions.avoids_gpus and not conditions.emulated


def simulated_in_place(refusal: Result, simulated: Result) -> Result:
    """For a case that the interpreter cannot run.

    Nobody asked for the simulation, and the kernel may be for another GPU. So it counts only if the code ran.
    """
    did_not_run = simulated.status is Status.ERROR and (simulated.traceback or WHILE_BUILDING in simulated.message)
    if simulated.has_verdict and not did_not_run:
        note = f"Simulated, because the interpreter cannot run it: {_first_line(refusal)}"
        return replace(simulated, notes=[note, *simulated.notes], replaces_interpreted=True)
    remark = f"Simulating it for {simulated.arch} gave no verdict either: {simulated.message}"
    return replace(refusal, message=f"{refusal.message}\n{remark}", sources=[*refusal.sources, *simulated.sources])


def held_against_interpreter(failure: Result, interpreted: Result) -> Result:
    """For a case that failed in the simulator."""
    status = failure.status
    if status is Status.TIMEOUT and TOO_LARGE in interpreted.message:
        status = Status.INVALID
        remark = "The launch is very large, so the simulator may only be slow. Try a longer --timeout."
    elif not interpreted.has_verdict:
        remark = f"The interpreter has no second opinion: {_first_line(interpreted)}"
    elif interpreted.status.is_failure:
        remark = f"The interpreter agrees that it fails ({interpreted.status})."
    elif status is Status.TIMEOUT:
        status = Status.INVALID
        remark = "The interpreter passes this case, so the simulator may only be slow. Try a longer --timeout."
    else:
        remark = (
            "The interpreter disagrees, and passes this case. So the fault shows only in the compiled code, "
            "or it is the simulator's. A GPU can settle that."
        )
    return replace(failure, status=status, message=f"{failure.message}\n{remark}")


def _first_line(result: Result) -> str:
    return result.message.partition("\n")[0]


class CompilersOpinion:
    """Whose fault an exception in Triton's interpreter is. The compiler says what the language allows, so it is asked.

    Its process starts only when first needed.
    """

    def __init__(self) -> None:
        self._builder: Any = None
        self._rejected: set[tuple[str, tuple[str, str]]] = set()

    def close(self) -> None:
        if self._builder:
            self._builder.close()

    def on(self, error: Result, kernel: KernelInfo, case: Case) -> Result:
        key = (kernel.spec, symptom(error))
        if key in self._rejected:
            return error
        # By name, because compiling is built on this package.
        self._builder = self._builder or resolve_name("moeverify.compile.builder:Builder")()
        # Another case may take another branch, so only a rejection is remembered.
        built = self._builder.build(kernel, case, error.arch)
        if built.status.is_failure:
            self._rejected.add(key)
            return error
        if built.status is Status.PASSED:
            doubt = f"It compiles for {error.arch}, so this is a defect of moeverify's interpreter, not of the kernel."
        else:
            doubt = f"This may be a defect of the interpreter, and the compiler could not be asked: {built.message}."
        return replace(error, status=Status.INVALID, message=f"{error.message}\n{doubt} A GPU can give a verdict.")
