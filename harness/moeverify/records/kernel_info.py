"""What is known of a kernel without calling it, and which cases it can therefore be given."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import SequenceMatcher, get_close_matches
from typing import Any

from moeverify.cases.case import WITHOUT_DROPS, Case, Role, stable_hash
from moeverify.cases.grids import nearest_holding
from moeverify.conventions import OF_ROUTING, as_declared
from moeverify.errors import UsageError, squashed, unknown
from moeverify.ops import case_type, op_named
from moeverify.outcome import NEEDS_GPU, Finding, Status
from moeverify.records.sources import Source
from moeverify.routing import ROUTING, forms_named

# As difflib measures it: how alike two names are if one is worth a remark, and if it is a slip for the other.
_RESEMBLANCE, _SLIP = 0.8, 0.9
# A slip for a newer name is only remarked on, since such a kernel was accepted before that name was.
_RELEASED_GATES = ("topk_weights", "sorted_weights")


@dataclass(frozen=True)
class KernelInfo:
    spec: str
    parameters: list[str] = field(default_factory=list)
    required: list[str] = field(default_factory=list)
    op: str | None = None
    accumulate: str = "fp32"
    extra_roundings: int = 0
    deterministic: bool = False
    accepts: list[str] = field(default_factory=list)
    configs: int = 0
    has_candidates: bool = False
    layouts: dict[str, list[str]] = field(default_factory=dict)
    has_supports: bool = False
    note: str = ""
    # Of the file that its spec names.
    source_hash: str | None = None
    # (status, message, any traceback) if it could not be loaded. It then gets one case, with that result.
    load_failure: list[str] | None = None
    # The files that importing it loaded. Their paths differ between runners.
    sources: list[Source] = field(default_factory=list, compare=False)
    # Whether it goes by its whole spec, because another kernel of its run has the same name.
    has_namesake: bool = False
    operand_formats: list[list[str]] = field(default_factory=list)
    pinned: dict[str, list[Any]] = field(default_factory=dict)
    # Those that are not the defaults.
    conventions: dict[str, Any] = field(default_factory=dict)
    has_prepare: bool = False
    # Parameters that bear the name of an argument, but keep their defaults. They are not among `parameters`.
    left_alone: list[str] = field(default_factory=list)
    # The cases that the conditions in its source add to the standard suite, and those that would have cost too much.
    learned: list[str] = field(default_factory=list)
    unaffordable: list[str] = field(default_factory=list)
    # Whether it was seen to run nothing that was compiled beforehand.
    shows_source: bool = False

    @staticmethod
    def unloadable(spec: str, finding: Finding) -> "KernelInfo":
        return KernelInfo(spec, load_failure=[finding.status.value, finding.message, finding.traceback])

    def require_loaded(self) -> None:
        if self.load_failure:
            status, message, *traceback = self.load_failure
            raise Finding(Status(status), message, traceback="".join(traceback))

    @property
    def lacked_gpu(self) -> bool:
        return self.load_failure is not None and NEEDS_GPU in self.load_failure[1]

    @property
    def name(self) -> str:
        return self.spec if self.has_namesake else self.spec.rpartition(":")[2]

    @property
    def is_built_in(self) -> bool:
        return is_built_in(self.spec)

    def check_signature(self, op: str) -> None:
        if self.op not in (None, op):
            raise UsageError(f"{self.name} declares op={self.op!r}, so it cannot be checked as {op}")
        known = known_parameters(op)
        for name in self.required:
            if name == "config" and not self.configs:
                advice = "give it a default" if self.has_candidates else "use moeverify.kernel(configs=...)"
                raise UsageError(f"{self.name} requires `config`, but declares none: {advice}")
            if name not in known:
                raise UsageError(f"{self.name} requires an {unknown(f'{op} argument', name, known)}")
        for name, meant in self._near_misses(op).items():
            if _is_misspelling(name, meant) and meant in (*self._tried_options(op), *_RELEASED_GATES):
                raise UsageError(
                    f"{self.name} takes `{name}`, which is not an argument of {op}, so `{meant}` would go untested. "
                    f"Did you mean {meant!r}? If not, call it from a function without `{name}`"
                )
        if (self.configs or self.has_candidates) and "config" not in self.parameters:
            declared = "configs" if self.configs else "candidates"
            raise UsageError(f"{self.name} declares {declared}, but has no parameter `config`")
        self._check_declared_cases(op)
        if strays := self.layouts.keys() - set(self.parameters):
            raise UsageError(f"{self.name} declares a layout for {min(strays)}, but has no such parameter")
        if len(forms := forms_named(self.parameters)) > 1:
            mixed = " and ".join(next(name for name in form.arguments if name in self.parameters) for form in forms[:2])
            choices = ", or only ".join(f"({', '.join(form.arguments)}) for {form.name}" for form in forms)
            raise UsageError(f"{self.name} mixes two routing layouts, with {mixed}. Name only {choices}")

    def _check_declared_cases(self, op: str) -> None:
        kind = case_type(op)
        of_routing = OF_ROUTING if "topk_ids" in op_named(op).routing_arguments else ()
        if strays := self.conventions.keys() - {*op_named(op).conventions, *of_routing}:
            raise UsageError(f"{self.name} declares {min(strays)}, which {op} has no use for")
        rows = [slot.name for slot in kind().slots if slot.role is Role.INPUT and "token" in slot.axes]
        for name in self.sorted_operands:
            if name not in rows:
                raise UsageError(f"{self.name} declares an {unknown('entry of sorted_operands', str(name), rows)}")
        if self.sorted_operands and not forms_named(self.parameters):
            raise UsageError(f"{self.name} declares sorted_operands, but takes no array that gives their order")
        if "out_holds" in self.conventions and "out" not in self.parameters:
            raise UsageError(f"{self.name} declares out_holds, but has no parameter `out`")
        if self.has_prepare and "out" in self.parameters:
            raise UsageError(f"{self.name} takes `out`, so it cannot declare `prepare`")
        pinnable = [name for name in kind.domains() if name not in (*kind.lacks, *kind.format_fields, "seed")]
        try:
            for name, values in self.pinned.items():
                if name not in pinnable:
                    raise unknown(f"field of {op}", name, pinnable)
                for value in values:
                    kind.domains()[name].check(name, value)
            for pair in self.operand_formats:
                kind().in_formats(*pair)
        except (UsageError, TypeError) as error:
            raise UsageError(f"in what {self.name} declares, {error}") from None

    @property
    def sorted_operands(self) -> list[str]:
        return list(self.conventions.get("sorted_operands", ()))

    @property
    def takes_blocks(self) -> bool:
        return any(form.is_blocked(self.parameters) for form in forms_named(self.parameters))

    def unnamed_options(self, op: str) -> list[str]:
        """The fields that must stay at their defaults, because the kernel cannot be told of them."""
        if self.load_failure:
            return []
        options = [name for name in case_type(op).options() if name not in case_type(op).declared_fields()]
        if self.takes_blocks:
            options.append("block_size_m")
        return [name for name in options if name not in self.parameters and name not in self.pinned]

    def untold_fields(self, case: Case) -> list[str]:
        """The unnamed options, less those that the kernel learns from this case's plan or formats."""
        told = (*self.parameters, *case.format_fields)
        implied = case.implied_by({name: value for name, value in vars(case).items() if name in told})
        return [name for name in self.unnamed_options(case.op) if name not in implied]

    def launchable(self, case: Case) -> Case:
        """The same problem, launched in a way that the kernel can be told."""
        return case.with_defaults([name for name in self.untold_fields(case) if name in case.launch_fields])

    def fitted(self, cases: Iterable[Case]) -> list[Case]:
        """The nearest cases that this kernel can be given, without those that would test nothing new."""
        fitted = [case for case in cases if case.extra in ("none", *self.accepts)]
        fitted = [case for case in fitted if not case.names_formats or self.takes_formats(case)]
        if self.conventions.get("needs_all_routes"):
            fitted = [case.but(routing=WITHOUT_DROPS.get(case.routing, case.routing)) for case in fitted]
        if not self.load_failure:
            fitted = [case for case in fitted if self._is_given(case.strided, case)]
            fitted = [other for case in fitted for other in case.fitted_to(self.parameters)]
            fitted = [case.with_defaults(self.untold_fields(case)) for case in fitted]
        fitted = [self._in_its_form(case) for case in map(self._with_pins, fitted) if case]
        if self.operand_formats:
            fitted = [other for pair in self.operand_formats for case in fitted for other in _in_formats(case, pair)]
            fitted = [self._in_its_form(case) for case in fitted if self._is_given(case.strided, case)]
            fitted = [case for case in fitted if not case.obstacle_for(self.parameters)]
        return [case for case in dict.fromkeys(fitted) if case.is_meaningful()]

    def _is_given(self, operand: str, case: Case) -> bool:
        return operand in ("all", *self.parameters) or (operand == "grad" and bool(case.differentiated))

    def _in_its_form(self, case: Case) -> Case:
        for form in forms_named(self.parameters):
            case = form.fitted(case, self.parameters, self.sorted_operands)
        return case

    def _with_pins(self, case: Case) -> Case | None:
        """Other options give way if they must. Several values share the cases that have the default."""
        is_thin = case.sequence == "once"
        changes = {
            name: min(values)
            if is_thin and name in case.dimensions()
            else values[stable_hash(case.id, name) % len(values)]
            for name, values in self.pinned.items()
            if case.is_default(name) or getattr(case, name) not in values
        }
        free = (name for name in (*case.options(), "sequence") if name not in self.pinned and not case.is_default(name))
        return nearest_holding(case, changes, {name: [getattr(type(case), name)] for name in free}) if changes else case

    def takes_formats(self, case: Case) -> bool:
        if not self.operand_formats:
            return not case.names_formats
        return case.format_pair in self.operand_formats

    def obstacle(self, case: Case) -> str | None:
        """Why the kernel cannot be given this very case."""
        for name in self.untold_fields(case):
            if not case.is_default(name):
                return f"the kernel has no parameter `{name}`"
        if case.extra not in ("none", *self.accepts):
            return f"the kernel has not opted in to {case.extra}"
        if not self.takes_formats(case):
            return f"the kernel does not take {' with '.join(map(str, case.format_pair))}"
        if self.conventions.get("needs_all_routes") and case.routing in WITHOUT_DROPS:
            return "the kernel takes no dropped routes"
        for name, values in self.pinned.items():
            if getattr(case, name) not in values:
                return f"the kernel pins `{name}` to {' or '.join(map(str, values))}"
        for name in set(case.declared_fields()) - {*case.format_fields, *self.pinned}:
            if not case.is_default(name):
                return f"the kernel does not pin `{name}`"
        for form in forms_named(self.parameters):
            if obstacle := form.obstacle(case, self.parameters, self.sorted_operands):
                return obstacle
        return case.obstacle_for(self.parameters)

    def caveats(self, op: str) -> list[str]:
        """What a pass by this kernel does not show."""
        if self.load_failure:
            return []
        caveats = case_type(op).caveats_for(self.parameters)
        # A plan brings the sort block and the output mode with it.
        planned = case_type(op).launch_fields if "plan" in self.parameters else ()
        unnamed = [name for name in self.unnamed_options(op) if name not in planned or name == "reduce"]
        forms = forms_named(self.parameters)
        if any(form.sorts_operands(self.parameters) and form.sorts_result(self.parameters) for form in forms):
            unnamed = [name for name in unnamed if not name.endswith("_per_route")]  # Sorted rows are routes already.
        if untested := [name for name in unnamed if self.could_vary(op, name)]:
            caveats.append(f"Untested, because the kernel has no such parameter: {', '.join(untested)}.")
        for name, meant in self._near_misses(op).items():
            caveats.append(f"`{name}` is not an argument of {op}, and keeps its default. Did you mean {meant!r}?")
        for name in self.left_alone:
            caveats.append(f"`{name}` keeps its default. The kernel is given that argument if it has none.")
        if self.pinned:
            pins = (f"{name}={' or '.join(map(str, values))}" for name, values in self.pinned.items())
            caveats.append(f"Every case has {', '.join(pins)}.")
        if self.conventions:
            caveats.append(f"It is judged by its own conventions: {as_declared(**self.conventions)}.")
        if self.accumulate == "output":
            caveats.append("Relaxed numerics: it accumulates in the output dtype.")
        if self.extra_roundings:
            caveats.append(f"Relaxed numerics: {self.extra_roundings} more roundings to the output dtype.")
        if self.unaffordable:
            more = f" and {len(self.unaffordable) - 1} more" if self.unaffordable[1:] else ""
            caveats.append(f"Its conditions also call for {self.unaffordable[0]}{more}, beyond the suite's budget.")
        if self.has_supports:
            caveats.append("It limits the cases that it supports.")
        return [*caveats, self.note] if self.note else caveats

    def could_vary(self, op: str, name: str) -> bool:
        """Whether an option would mean anything to this kernel if it named it, in its formats and under its pins."""
        kind = case_type(op)
        domain, bases = kind.domains()[name], self.fitted([kind()])
        if not domain.levels:  # A table brings its values, and only those of plans are tried without one.
            return name == "plan" and any(all(map(base.is_default, base.declared_fields())) for base in bases)
        fixed = (*self.unnamed_options(op), *self.pinned)
        free = {other: each.levels for other, each in kind.domains().items() if each.levels and other not in fixed}
        others = [level for level in domain.levels if level != getattr(kind, name)]
        return any(nearest_holding(base, {name: others[0]}, free) for base in bases)

    @staticmethod
    def _tried_options(op: str) -> list[str]:
        kind = case_type(op)
        return [name for name in kind.options() if kind.domains()[name].levels or name == "plan"]

    def _near_misses(self, op: str) -> dict[str, str]:
        """For each unknown parameter that resembles an argument which the kernel does not name, that argument."""
        known = known_parameters(op)
        unnamed = [name for name in known if name not in self.parameters]
        misses = {}
        for name in (name for name in self.parameters if name not in known):
            # A tile's other sides, such as block_size_n, are arguments of the kernel's own.
            others = [other for other in unnamed if not re.fullmatch(f"{other[:-1]}[nk]", name)]
            if nearest := get_close_matches(name.lower(), others, 1, _RESEMBLANCE):
                misses[name] = nearest[0]
        return misses


def is_built_in(spec: str) -> bool:
    return ":" not in spec


def _in_formats(case: Case, pair: list[str]) -> list[Case]:
    if case.names_formats:
        return [case] if case.format_pair == pair else []
    try:
        return case.in_formats(*pair)
    except UsageError:  # It asks for what those formats cannot do.
        return []


def _is_misspelling(name: str, meant: str) -> bool:
    """It differs only in case, underscores or a plural, or by a slip in a long name."""
    name, meant = (squashed(word).removesuffix("s") for word in (name, meant))
    return name == meant or (len(meant) > 7 and SequenceMatcher(None, name, meant).ratio() >= _SLIP)


def known_parameters(op: str) -> list[str]:
    found = op_named(op)
    kind = found.case_type
    return list(dict.fromkeys([*kind.operands, *found.other_arguments, *kind.options(), *ROUTING, "config"]))
