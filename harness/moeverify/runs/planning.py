"""The plan of a run. It is made once, and sent to the workers, so that they all collect the same tests."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from moeverify.cases.case import Case
from moeverify.cases.hashing import stable_hash
from moeverify.errors import UsageError
from moeverify.execution.checker import Checker, describe_kernel, survey_machine, warm_up_for
from moeverify.execution.conditions import Conditions
from moeverify.execution.leases import pinning
from moeverify.execution.sandbox import Sandbox
from moeverify.execution.target import Target
from moeverify.ops import case_type, op_names
from moeverify.results.kernel_info import ROUTING, KernelInfo, known_parameters
from moeverify.results.machine import Machine
from moeverify.results.part import Label, Shard
from moeverify.results.stored import restored
from moeverify.runs.catalogue import built_in_kernel
from moeverify.runs.selection import Selection


@dataclass(frozen=True)
class Plan:
    machine: Machine
    conditions: Conditions
    # By op.
    kernels: dict[str, KernelInfo]
    # One test each: for an ordinary run, case ids.
    items: list[str]
    remarks: list[str] = field(default_factory=list)
    shard: Shard | None = None
    # If the workers are on other hosts. `machine` is then the first.
    hosts: list[Machine] = field(default_factory=list)

    @property
    def labels(self) -> list[Label]:
        return sorted({target.label for target in Target.all_on(self.machine, self.conditions)})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(row: dict[str, Any]) -> "Plan":
        return restored(Plan, row)


class Planner:
    """Asks a child process about the machine and about kernels, since importing either may go wrong."""

    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self._sandbox = Sandbox(pinning(None) if conditions.interpret else None)
        try:
            self.machine = survey_machine(self._sandbox)
            self.target = Target.all_on(self.machine, conditions)[0]
            if self.target.is_interpreted:
                self._sandbox.warm(pinning(None), warm_up_for(self.target))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._sandbox.close()

    def checker(self) -> Checker:
        """With no GPU to be pinned to, it takes over the process that has imported torch already."""
        if self.target.is_interpreted:
            return Checker(self.machine, self.conditions, self._sandbox.warm)
        self.close()
        return Checker(self.machine, self.conditions)

    def kernels(self, spec: str | None, ops: Sequence[str]) -> dict[str, KernelInfo]:
        return kernels_by_op(spec, ops, self._describe)

    def plan(self, spec: str | None, selection: Selection) -> Plan:
        return plan_for(self.machine, self.conditions, self.kernels(spec, selection.implied_ops()), selection)

    def _describe(self, spec: str) -> KernelInfo:
        return describe_kernel(self._sandbox, spec, self.target, self.conditions.timeout)


def make_plan(spec: str | None, selection: Selection, conditions: Conditions) -> Plan:
    selection.check()
    with closing(Planner(conditions)) as planner:
        return planner.plan(spec, selection)


def plan_for(machine: Machine, conditions: Conditions, kernels: dict[str, KernelInfo], selection: Selection) -> Plan:
    items = [case.id for case in cases_for(selection, kernels)]
    remarks = [*Target.all_on(machine, conditions)[0].remarks, *selection.remarks]
    return Plan(machine, conditions, kernels, items, remarks, _shard_of(selection, kernels))


def kernels_by_op(spec: str | None, ops: Sequence[str], describe: Callable[[str], KernelInfo]) -> dict[str, KernelInfo]:
    """The given kernel under its one op, or the built-in kernel of each."""
    if spec is None:
        return {op: describe(built_in_kernel(op)) for op in ops or op_names()}
    kernel = describe(spec)
    if kernel.load_failure:
        return dict.fromkeys(ops or op_names(), kernel)
    op = _op_of(kernel, ops)
    kernel.check_signature(op)
    _check_routing(kernel, op)
    return {op: kernel}


def cases_for(selection: Selection, kernels: dict[str, KernelInfo]) -> list[Case]:
    if selection.shapes and not any(case.op in kernels for case in selection.table.cases):
        raise UsageError(f"{selection.shapes} gives no case of {' or '.join(kernels)}")
    if stray := [case for case in selection.named_cases() if case.op not in kernels]:
        raise UsageError(f"{stray[0]} is not a case of {' or '.join(kernels)}")
    return selection.cases(kernels)


def _shard_of(selection: Selection, kernels: dict[str, KernelInfo]) -> Shard | None:
    if not selection.shard:
        return None
    index, count = map(int, selection.shard.split("/"))
    whole = sorted(case.id for case in replace(selection, shard=None).cases(kernels))
    return Shard(index, count, f"{stable_hash(*whole):x}")


def _op_of(kernel: KernelInfo, asked: Sequence[str]) -> str:
    if len(asked) == 1:
        return asked[0]
    if kernel.op is not None:
        case_type(kernel.op)
        return kernel.op
    fits = {op: _fit(set(kernel.parameters), op) for op in op_names()}
    best = [op for op in fits if fits[op] == max(fits.values())]
    if len(best) > 1:
        raise UsageError(
            f"say with --op whether {kernel.name} is {' or '.join(best)}: its signature fits them alike. "
            "Or declare it, with @moeverify.kernel(op=...)"
        )
    return best[0]


def _fit(parameters: set[str], op: str) -> tuple[int, int]:
    """How many of the parameters the op offers. Routing is common to most, so its own operands break a tie."""
    operands = set(case_type(op).operands)
    offered = set(known_parameters(op)) - _withheld_routing(op)
    return len(parameters & offered), len(operands) * (operands <= parameters)


def _check_routing(kernel: KernelInfo, op: str) -> None:
    """A kernel that makes the sorted arrays must not be handed them."""
    for name in kernel.parameters:
        if name in _withheld_routing(op):
            offered = [known for known in dict.fromkeys(known_parameters(op)) if known not in _withheld_routing(op)]
            raise UsageError(f"{kernel.name} names `{name}`, which is no argument of {op}. Known: {', '.join(offered)}")


def _withheld_routing(op: str) -> set[str]:
    offered = case_type(op).routing_arguments
    return set() if offered is None else set(ROUTING) - set(offered)
