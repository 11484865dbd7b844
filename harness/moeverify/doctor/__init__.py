"""Whether this machine can give verdicts, and if not, why.

`diagnose` is the way in. `libraries` has `probe` load torch and the rest in a process that may abort, `gpus` compares
what that saw with what a run would see, and last a kernel is checked.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from moeverify.child.fork_safety import AskForkHazard
from moeverify.child.sandbox import Death
from moeverify.child.target import GIB, Conditions
from moeverify.doctor.gpus import gpu_settings, lost_gpus, mispinned_gpus, unserved_gpus
from moeverify.doctor.libraries import Libraries, load_libraries, triton_problems
from moeverify.errors import UsageError
from moeverify.machine.leases import worker_count
from moeverify.machine.triton_install import is_interpreter_selected
from moeverify.machine.unseen_gpus import unseen_gpus
from moeverify.ops import case_type
from moeverify.outcome import Status
from moeverify.records.machine import Machine
from moeverify.runner.checker import Checker
from moeverify.runner.planning import Planner

# Whether it is fine, and what was found.
Line = tuple[bool, str]


def diagnose(spec: str | None, ops: Sequence[str], conditions: Conditions) -> Iterator[Line]:
    for op in ops:
        case_type(op)
    libraries = load_libraries()
    problems = [*libraries.failures.values(), *triton_problems()]
    if libraries.gpu_count == 0:
        reasons = unseen_gpus(libraries.cuda, libraries.hip, libraries.gpu_error)
        problems += [f"{reason}. To use the interpreter, set TRITON_INTERPRET=1" for reason in reasons]
    yield from ((False, problem) for problem in problems)
    if libraries.failures.keys() - {"triton"}:
        return
    try:
        planner = Planner(conditions)
    except UsageError as error:
        yield False, str(error)
        return
    with closing(planner):
        machine, target = planner.machine, planner.target
        yield True, ", ".join(f"{name} {version}" for name, version in machine.versions.items() if version)
        yield from _hardware(machine, libraries)
        if not (conditions.interpret or is_interpreter_selected()):
            yield from ((False, it) for it in [*lost_gpus(machine.gpus, libraries), *mispinned_gpus(machine.gpus)])
        yield True, f"results will be labelled {target.arch}, {target.evidence}, with the formats of {target.formats}"
        yield from ((True, remark) for remark in target.remarks if remark != target.unused_gpu)
        # Each case would only say so again. A user's own kernel may do without Triton, if it is absent.
        if libraries.failures or not (spec or machine.versions["triton"]):
            return
        kernels = planner.kernels(spec, ops)
    with closing(Checker(machine, conditions)) as checker:
        with suppress(Death):  # The cases will say why.
            if hazard := checker.sandbox.run(AskForkHazard()):
                yield True, f"{hazard}, so a kernel's process is not forked but started afresh, which takes seconds"
        for op, kernel in kernels.items():
            result = checker.check(kernel, case_type(op)())
            line = f"{kernel.name} on the default case: {result.status} {result.message}"
            yield result.status is Status.PASSED, line.strip()


def _hardware(machine: Machine, libraries: Libraries) -> Iterator[Line]:
    memory, workers = machine.memory / GIB, worker_count(machine)
    yield True, f"{machine.cores} cores and {memory:.0f} GiB; -n auto means -n {workers}"
    if settings := gpu_settings():
        yield True, f"the environment has {settings}"
    for gpu in machine.gpus:
        yield True, f"GPU {gpu.selector}: {gpu.name}, {gpu.arch}, {gpu.compute_units} CUs, {gpu.memory / GIB:.0f} GiB"
    yield from ((False, problem) for problem in unserved_gpus(machine.gpus, libraries))
    if not machine.gpus:
        yield True, "no GPU is in use, so kernels run in Triton's interpreter"
