"""The steps of which every call sequence is made: stage, call, judge."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from moeverify.architectures import architecture
from moeverify.cases.case import Case
from moeverify.child.allocator import Allocation, HostileAllocator
from moeverify.child.exceptions import finding_for_exception, only_raised_here, summary
from moeverify.child.following import Follower
from moeverify.child.given import Given
from moeverify.child.kernel_state import state_of
from moeverify.child.loading import LoadedKernel
from moeverify.child.phases import Phase, finishing, users_code
from moeverify.child.staging import Staged, arguments_for, input_hashes, posed_to
from moeverify.child.target import Target
from moeverify.hooks.as_if_on_gpu import AsIfOnGpu
from moeverify.hooks.observer import Observer, observing
from moeverify.memory import Geometry, Poison
from moeverify.ops.problem import Problem, draw_problem
from moeverify.oracle.digests import digest_of_arrays
from moeverify.oracle.expectation import PIECE_ELEMENTS, Piece
from moeverify.oracle.output import Arrays, Output
from moeverify.oracle.peers import PeerMetrics, paired_with_reference
from moeverify.oracle.summation import Numerics
from moeverify.outcome import Accuracy, Finding, Status
from moeverify.records.work import LaunchCounts, Work
from moeverify.routing import forms_named
from moeverify.routing.sorted_rows import SortedRows, read_sorted_rows


@dataclass(frozen=True)
class Setting:
    """Which declared config a call gets, and which of an autotuner's. See Observer.pick."""

    config: int
    pick: int | None


@dataclass(frozen=True)
class Call:
    label: str
    output: Output
    observer: Observer
    arena_sizes: set[int]
    setting: Setting
    # None if staging the problem and calling the kernel would not give this output again.
    poison: Poison | None = None
    # The kernel's own tensors, if `output` is a copy of them in logical order.
    sorted_output: Output | None = None

    def with_output(self, change: Callable[[Output], Output]) -> "Call":
        return replace(self, output=change(self.output), poison=None)


class Trial:
    """One kernel on one case. A step that finds a fault raises a Finding."""

    def __init__(self, kernel: LoadedKernel, case: Case, target: Target, given: Given | None = None) -> None:
        """With `given`, those tensors stand in for the case's own."""
        self.kernel, self.case, self.target, self.given = kernel.for_case(case), case, target, given
        self.device = torch.device(target.device)
        self.numerics = Numerics.of(kernel.declaration, target.accumulator, architecture(target.arch).tf32_by_default)
        self.conventions = kernel.declaration.conventions
        # A token without a route has no sorted row.
        if any(form.sorts_result(kernel.parameters) for form in forms_named(kernel.parameters)):
            self.conventions = replace(self.conventions, leaves_unwritten=True)
        # A sequence also calls the kernel on other shapes than the case's own.
        self.staged_case = case
        self.accuracy: Accuracy | None = None
        self.output_digest: str | None = None
        self.reference_digest: str | None = None
        self.notes: dict[str, None] = {}
        self.launches: dict[str, None] = {}
        # By declared config, what the first call did in the simulator.
        self.work: dict[int, Work] = {}
        self.has_simulated = False
        self.called_settings: dict[Setting, None] = {}
        self.input_hashes: dict[str, str] = {}
        self.is_blind = False
        self.answers_were_zero = True
        self.has_run_users_code = False
        self.process_is_spent = False
        # The call whose output was wrong, its problem, and the other problem that was called before it.
        self.rejected: tuple[Call, Problem[Any]] | None = None
        self.earlier: Problem[Any] | None = None
        self.follower: Follower | None = None
        self._passed: Problem[Any] | None = None
        self._allocations: list[Allocation] = []
        self._latest: tuple[Output, Problem[Any]] | None = None
        self._expectations: dict[Problem[Any], list[Piece]] = {}

    def draw(self, **changes: Any) -> Problem[Any]:
        if self.given:
            return self.given.under(self.conventions)
        fp8 = getattr(torch, architecture(self.target.formats).fp8)
        return posed_to(self.kernel, draw_problem(self.case.but(**changes), self.device, fp8), self.conventions)

    def stage(self, problem: Problem[Any], poison: Poison) -> Staged:
        self.staged_case = problem.case
        if supports := self.kernel.declaration.supports:
            presented = problem.presented_to(self.kernel.parameters).case
            with self.running("its `supports` function", Setting(0, 0), Observer()):
                if not supports(presented):
                    raise Finding(Status.UNSUPPORTED, "outside the cases that the kernel declares")
        arguments = self.arguments(problem, poison)
        self.input_hashes = self.input_hashes or input_hashes(arguments)
        # A preshuffled tensor's strides are part of its layout.
        fixed = {
            name: Geometry(arguments[name].stride(), 0) for name in self.preshuffled if arguments[name] is not None
        }
        return Staged(self.case, arguments, poison, {**(self.given.geometries if self.given else {}), **fixed})

    @property
    def preshuffled(self) -> Collection[str]:
        return self.kernel.declaration.layouts.keys()

    def arguments(self, problem: Problem[Any], poison: Poison) -> dict[str, Any]:
        arguments = arguments_for(self.kernel, problem, poison)
        as_given = self.kernel.parameters.keys() - self.preshuffled
        return self.given.in_place_of(arguments, as_given) if self.given else arguments

    def sorted_rows(self, problem: Problem[Any]) -> SortedRows | None:
        presented = problem.presented_to(self.kernel.parameters)
        return read_sorted_rows(self.arguments(problem, Poison.NAN), presented.case, presented.routes)

    def call(
        self,
        problem: Problem[Any],
        staged: Staged,
        setting: Setting,
        label: str,
        hostile: bool = True,
        on_return: Callable[[Output], Output] = lambda output: output,
    ) -> Call:
        """Without `hostile`, the kernel allocates as in production. `on_return` runs before synchronising."""
        observer, form = self.observer(staged, setting), problem.output_form(self.kernel.parameters)
        self._latest = None
        allocator = HostileAllocator(self.device, staged.poison, observer, self._allocations)
        with self.running(label, setting, observer):
            following = self.follower.following(observer) if self.follower else nullcontext()
            with allocator if hostile else nullcontext(), following:
                returned = self.invoke(staged, setting)
            output = on_return(form.read(returned))
            sorted_output = (
                Arrays.of({str(n): t.detach() for n, t in enumerate(tree_leaves(returned))}) if form.order else None
            )
        label, self._latest = self._labelled(label, setting, observer), (output, problem)
        if observer.counters and setting.config not in self.work:
            self.work[setting.config] = self._work(problem, setting, observer)
        if damage := staged.damage() or allocator.stray_write():
            raise Finding(Status.MEMORY, _with_hazard(damage, observer), label)
        self._note_copies(problem, observer)
        self._allocations = allocator.held
        self.called_settings.setdefault(setting)
        return Call(label, output, observer, allocator.arena_sizes, setting, staged.poison, sorted_output)

    def run(self, problem: Problem[Any], poison: Poison, setting: Setting, label: str) -> Call:
        """Stage, call and judge."""
        call = self.call(problem, self.stage(problem, poison), setting, label)
        self.judge(call, problem)
        return call

    def observer(self, staged: Staged, setting: Setting) -> Observer:
        tensors = {name: placed.tensor for name, placed in staged.placed.items()}
        out = tensors.pop("out", None)
        observer = Observer(setting.pick, {t.untyped_storage().data_ptr(): (name, t) for name, t in tensors.items()})
        if out is not None and self.target.is_on_cpu and self.conventions.out_holds in (None, "junk"):
            observer.unwritten[out.untyped_storage().data_ptr()] = np.ones(out.untyped_storage().nbytes(), np.uint8)
        return observer

    def invoke(self, staged: Staged, setting: Setting) -> object:
        configs = self.kernel.declaration.configs
        with posing_if(self.target.is_on_cpu):
            return self.kernel({**staged.arguments, **({"config": configs[setting.config]} if configs else {})})

    @contextmanager
    def running(self, label: str, setting: Setting, observer: Observer) -> Iterator[None]:
        """Whatever goes wrong in here, or on the device because of it, is the kernel's doing."""
        self.has_run_users_code = True
        try:
            with users_code(Phase.CALLING), state_of(self.kernel.spec), observing(observer):
                yield
                if self.device.type == "cuda":
                    finishing()
                    torch.cuda.synchronize()
                if caught := only_raised_here(observer.raised):
                    raise caught
            for error in observer.raised:
                self.notes.setdefault(f"It caught an error of its own launch, and went on: {summary(error)}")
        except BaseException as error:
            finding = finding_for_exception(only_raised_here(observer.raised) or error, self.target.is_on_cpu)
            if finding.status.is_failure:
                finding.message = _with_hazard(finding.message, observer)
                if type(error) in (AssertionError, ValueError) and not observer.launches and not observer.raised:
                    finding.message += f"\nIf that states a limit, declare refuses_with=[{type(error).__name__}]."
                finding.call = self._labelled(label, setting, observer)
            raise finding from None
        finally:
            self.launches |= observer.launches
            self.has_simulated |= bool(observer.counters)

    def judge(self, call: Call, problem: Problem[Any]) -> None:
        self._latest = call.output, problem
        form = problem.output_form(self.kernel.parameters)
        verdict = problem.judge(call.output, form, partial(self.expected, problem), self.numerics)
        self.accuracy = verdict.accuracy.worse(self.accuracy)
        if self.output_digest is None and isinstance(call.output, Arrays):
            self.output_digest = digest_of_arrays(call.output)
        elif self.output_digest is None:
            self.output_digest, self.reference_digest = verdict.output_digest, verdict.reference_digest
        if verdict.complaint:
            status = Status.MEMORY if call.observer.hazards else Status.MISMATCH
            self.rejected, self.earlier = (call, problem), None if self._passed is problem else self._passed
            raise Finding(status, _with_hazard(verdict.complaint, call.observer), call.label)
        self._passed = problem
        self.answers_were_zero = self.answers_were_zero and (verdict.is_zero or problem.is_empty)
        self.is_blind |= verdict.blind and problem.case == self.case
        for hazard in call.observer.hazards:
            self.notes.setdefault(f"With no effect on the output, {hazard}")

    def judge_again(self, call: Call, earlier: Call, problem: Problem[Any], must_agree: bool) -> None:
        """Judge a further call on a problem for which `earlier` has passed."""
        if call.output.has_bits_of(earlier.output):
            return
        self.judge(call, problem)
        expected = partial(self.expected, problem)
        if must_agree and (count := problem.differing_elements(call.output, earlier.output, expected)):
            why = "the kernel declares determinism" if self.kernel.declaration.deterministic else "the data is exact"
            raise Finding(Status.MISMATCH, f"{count} elements differ from the first call, though {why}", call.label)

    def peer_verdicts(self) -> dict[str, bool]:
        """Of the latest call's output, if it gave one."""
        if self._latest is None or not self.case.has_bounds:
            return {}
        output, problem = self._latest
        # Their tests would see each of a layer's gradients, but none of its intermediates.
        parts = problem.parts(output, self.numerics) if isinstance(output, Arrays) and problem.peers_use_cosine else ()
        verdicts = [self._of_peers(part.output, part.problem) for part in parts] or [self._of_peers(output, problem)]
        return {peer: all(verdict[peer] for verdict in verdicts) for peer in verdicts[0]}

    def _of_peers(self, output: Output, problem: Problem[Any]) -> dict[str, bool]:
        metrics = PeerMetrics.of(lambda: paired_with_reference(output, self.expected(problem)))
        return metrics.accepted_by(by_cosine=problem.peers_use_cosine)

    @property
    def must_repeat(self) -> bool:
        is_exact = self.case.has_one_answer and not self.numerics.is_relaxed
        # With an addend, even two atomic additions depend on their order.
        is_raced = self.conventions.out_holds == "addend" and getattr(self.case, "out_mode", None) == "atomic"
        return self.case.can_repeat and not is_raced and (bool(self.kernel.declaration.deterministic) or is_exact)

    def expected(self, problem: Problem[Any]) -> Iterable[Piece]:
        # An element takes at least about a byte, so what is kept is never much more than one piece.
        if problem.case.cost().output_bytes > PIECE_ELEMENTS:
            return problem.expected_output(self.numerics)
        if problem not in self._expectations:
            self._expectations[problem] = list(problem.expected_output(self.numerics))
        return self._expectations[problem]

    def _note_copies(self, problem: Problem[Any], observer: Observer) -> None:
        """A launcher that hands its device code a copy keeps the hostile memory, and perhaps the format, from it."""
        if not observer.launches or problem.is_empty:
            return
        for start, (name, tensor) in observer.operands.items():
            end = start + tensor.untyped_storage().nbytes()
            if name in problem.operands and not any(start <= address < end for address in observer.reached):
                self.notes.setdefault(
                    f"`{name}` reached no Triton launch. If a copy did, then the checks of its strides, far offsets, "
                    "poison and bounds judged only the copying, as did those of its format if the copy has another."
                )

    def _work(self, problem: Problem[Any], setting: Setting, observer: Observer) -> Work:
        configs = self.kernel.declaration.configs
        launches = [LaunchCounts(name, **asdict(counters)) for name, counters in observer.counters]
        config = json.dumps(configs[setting.config], default=repr) if configs else None
        return Work(launches, *problem.least_work(), config)

    def _labelled(self, label: str, setting: Setting, observer: Observer) -> str:
        configs = self.kernel.declaration.configs
        details = [f"config {configs[setting.config]!r}"] if configs else []
        details += [f"autotuned to {config}" for config in observer.chosen]
        return f"{label} ({'; '.join(details)})" if details else label


def posing_if(is_on_cpu: bool) -> AbstractContextManager[object]:
    """For the user's code, which finds its tensors on a GPU even where there is none."""
    return AsIfOnGpu() if is_on_cpu else nullcontext()


def _with_hazard(message: str, observer: Observer) -> str:
    return "\n".join([message, *(f"cause: {hazard}" for hazard in list(observer.hazards)[:3])])
