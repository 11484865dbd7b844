"""The plan of a run. It is made once, and sent to the workers, so that they all collect the same tests."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from moeverify.cases.case import Case, stable_hash
from moeverify.child.op_inference import ops_for_signature, withheld_routing
from moeverify.child.requests import WarmUp
from moeverify.child.sandbox import Sandbox
from moeverify.child.target import Conditions, Target
from moeverify.errors import UsageError
from moeverify.machine.leases import pinning
from moeverify.ops import case_type, op_names, op_of, parse_case
from moeverify.records.kernel_info import KernelInfo, known_parameters
from moeverify.records.machine import Machine
from moeverify.records.part import Label, Shard
from moeverify.records.stored import restored
from moeverify.runner.checker import Checker, describe_kernel, discover_machine
from moeverify.runner.learning import taught
from moeverify.runner.second_opinions import may_simulate_unasked
from moeverify.runner.selection import Selection
from moeverify.suites import built_in_kernel

# By op: one kernel of the user's, or the built-in kernel of each op.
Kernels = dict[str, KernelInfo]


@dataclass(frozen=True)
class Assignment:
    """What one `--kernel` is to be checked on. It becomes a Part of the run, whose fields these are."""

    kernels: Kernels
    planned: list[str]
    named: list[str]
    tables: dict[str, list[str]]
    shard: Shard | None


@dataclass(frozen=True)
class RunPlan:
    machine: Machine
    conditions: Conditions
    # Each op's first.
    kernels: Kernels
    # One test each. For an ordinary run they are case ids, each followed by its kernel's name if several were given.
    items: list[str]
    remarks: list[str] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)
    # If the workers are on other hosts. `machine` is then the first.
    hosts: list[Machine] = field(default_factory=list)

    @property
    def labels(self) -> list[Label]:
        return sorted({target.label for target in Target.all_on(self.machine, self.conditions)})

    def item_for(self, kernel: KernelInfo, case_id: str) -> str:
        return f"{case_id} {kernel.name}" if len(self.assignments) > 1 else case_id

    def subject_of(self, item: str) -> tuple[KernelInfo, Case]:
        case_id, _, name = item.partition(" ")
        case = parse_case(case_id)
        kernels = (kernel for one in self.assignments if (kernel := one.kernels.get(case.op)) and kernel.name == name)
        return next(kernels, self.kernels[case.op]), case

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(row: dict[str, Any]) -> "RunPlan":
        return restored(RunPlan, row)


class Planner:
    """Asks a child process about the machine and about kernels, since importing either may go wrong."""

    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self._sandbox = Sandbox(pinning(None) if conditions.avoids_gpus else None)
        try:
            self.machine = discover_machine(self._sandbox)
            self.target = Target.all_on(self.machine, conditions)[0]
            if self.target.unused_gpu:
                print(f"moeverify: {self.target.unused_gpu}", file=sys.stderr, flush=True)
            if self.target.is_on_cpu:
                self._sandbox.warm(pinning(None), WarmUp(self.target))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._sandbox.close()

    def checker(self) -> Checker:
        """With no GPU to be pinned to, it takes over the process that has imported torch already."""
        if self.target.is_on_cpu:
            return Checker(self.machine, self.conditions, self._sandbox.warm)
        self.close()
        return Checker(self.machine, self.conditions)

    def kernels(self, spec: str | None, ops: Sequence[str]) -> Kernels:
        return kernels_by_op(spec, ops, self._describe)

    def kernels_of_each(self, specs: Sequence[str], ops: Sequence[str], learns: bool) -> list[Kernels]:
        """With no spec, the built-in kernels."""
        given = [self.kernels(spec, ops) for spec in dict.fromkeys(specs)] or [self.kernels(None, ops)]
        return self.with_learned_cases(given) if learns else given

    def with_learned_cases(self, given: Sequence[Kernels]) -> list[Kernels]:
        pairs = [pair for kernels in given for pair in kernels.items()]
        learned = iter(taught(pairs, self._sandbox, self.target, self.machine, self.conditions))
        return [{op: next(learned) for op in kernels} for kernels in given]

    def plan(self, specs: Sequence[str], selection: Selection) -> RunPlan:
        given = self.kernels_of_each(specs, selection.implied_ops(), selection.learns)
        return plan_for(self.machine, self.conditions, given, selection)

    def _describe(self, spec: str) -> KernelInfo:
        kernel = describe_kernel(self._sandbox, spec, self.target, self.conditions.timeout)
        if not (kernel.lacked_gpu and may_simulate_unasked(self.target, self.conditions)):
            return kernel
        with closing(Checker(self.machine, replace(self.conditions, simulate=True))) as checker:
            simulated = checker.describe(spec)
        return kernel if simulated.load_failure else simulated


def make_plan(specs: Sequence[str], selection: Selection, conditions: Conditions) -> RunPlan:
    selection.check()
    with closing(Planner(conditions)) as planner:
        return planner.plan(specs, selection)


def plan_for(machine: Machine, conditions: Conditions, given: Sequence[Kernels], selection: Selection) -> RunPlan:
    firsts = {op: next(kernels[op] for kernels in given if op in kernels) for kernels in given for op in kernels}
    require_kernels_for(selection, firsts)
    assignments = [assignment_for(selection, kernels) for kernels in _told_apart(given)]
    remarks = [*Target.all_on(machine, conditions)[0].remarks, *selection.remarks]
    if conditions.calibration and not machine.gpus:
        remarks.append(f"{conditions.calibration} is not used, because it describes a GPU, and none is in use.")
    if idle := [op for op in selection.ops if op not in firsts]:
        remarks.append(f"Not checked, because no kernel that was given is of that op: {', '.join(idle)}.")
    plan = RunPlan(machine, conditions, firsts, [], remarks, assignments)
    items = [plan.item_for(one.kernels[op_of(case)], case) for one in assignments for case in one.planned]
    return replace(plan, items=items)


def assignment_for(selection: Selection, kernels: Kernels) -> Assignment:
    whole = replace(selection, shard=None).cases(kernels)
    if not whole:
        raise UsageError(f"there is no case of {' or '.join(kernels)} for {next(iter(kernels.values())).name} to run")
    planned = [case.id for case in once_if_unloadable(whole, kernels, selection.in_shard(whole))]
    shard = (
        Shard(*selection.shard_numbers(), f"{stable_hash(*sorted(c.id for c in whole)):x}") if selection.shard else None
    )
    return Assignment(kernels, planned, *asked_for(selection, planned, kernels), shard)


def asked_for(
    selection: Selection, planned: Sequence[str], kernels: Kernels | None = None
) -> tuple[list[str], dict[str, list[str]]]:
    """Of the planned cases, those that the user named, and those of each table."""

    def among_planned(cases: Sequence[Case]) -> list[str]:
        return sorted({case.id for case in cases} & set(planned))

    rows = {path: selection.rows(path, kernels) if kernels else table.cases for path, table in selection.tables.items()}
    return among_planned(selection.named_cases()), {str(path): among_planned(cases) for path, cases in rows.items()}


def once_if_unloadable(whole: Sequence[Case], kernels: Kernels, wanted: Sequence[Case]) -> list[Case]:
    """A kernel that did not load gets one case, in every shard, since the others would only say the same."""
    broken = {kernels[case.op].spec: case for case in reversed(whole) if kernels[case.op].load_failure}
    return [*reversed(broken.values()), *(case for case in wanted if not kernels[case.op].load_failure)]


def require_kernels_for(selection: Selection, ops: Collection[str]) -> None:
    for path, table in selection.tables.items():
        if not any(case.op in ops for case in table.cases):
            raise UsageError(f"{path} gives no case of {' or '.join(ops)}")
    if stray := [case for case in selection.named_cases() if case.op not in ops]:
        raise UsageError(f"{stray[0]} is not a case of {' or '.join(ops)}")


def kernels_by_op(spec: str | None, ops: Sequence[str], describe: Callable[[str], KernelInfo]) -> Kernels:
    """The given kernel under its one op, or the built-in kernel of each."""
    if spec is None:
        return {op: describe(built_in_kernel(op)) for op in ops or op_names()}
    kernel = describe(spec)
    if kernel.load_failure:
        return dict.fromkeys(ops or op_names(), kernel)
    op = _inferred_op(kernel, ops)
    kernel.check_signature(op)
    _check_routing(kernel, op)
    return {op: kernel}


def _told_apart(given: Sequence[Kernels]) -> list[Kernels]:
    names = Counter(name for kernels in given for name in {kernel.name for kernel in kernels.values()})
    return [{op: replace(k, has_namesake=names[k.name] > 1) for op, k in kernels.items()} for kernels in given]


def _inferred_op(kernel: KernelInfo, asked: Sequence[str]) -> str:
    if len(asked) == 1:
        return asked[0]
    if kernel.op is not None:
        case_type(kernel.op)
        return kernel.op
    best = ops_for_signature(kernel.parameters, kernel.required)
    if len(best) > 1:
        raise UsageError(
            f"say with --op whether {kernel.name} is {' or '.join(best)}: its signature fits them alike. "
            "Or declare it, with @moeverify.kernel(op=...)"
        )
    return best[0]


def _check_routing(kernel: KernelInfo, op: str) -> None:
    """A kernel that makes the sorted arrays must not be handed them."""
    for name in kernel.parameters:
        if name in withheld_routing(op):
            offered = [known for known in dict.fromkeys(known_parameters(op)) if known not in withheld_routing(op)]
            raise UsageError(
                f"{kernel.name} takes `{name}`, which is not an argument of {op}. Known: {', '.join(offered)}"
            )
