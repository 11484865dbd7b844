"""What is known of a kernel without calling it, and which cases it can therefore be given."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import SequenceMatcher, get_close_matches

from moeverify.cases.case import Case
from moeverify.errors import UsageError, unknown
from moeverify.ops import case_type
from moeverify.outcome import Finding, Status
from moeverify.results.sources import Source

ALIGNED_LAYOUT = ("sorted_token_ids", "expert_ids", "num_tokens_post_padded")
PACKED_LAYOUT = ("sorted_ids", "sorted_weights", "sorted_expert_ids", "num_valid_ids")
ROUTING = (
    "topk_ids",
    "topk_weights",
    "top_k",
    "num_experts",
    "block_size_m",
    *ALIGNED_LAYOUT,
    *PACKED_LAYOUT,
)

_GATES = ("topk_weights", "sorted_weights")
_MOST_PACKED_SLOTS = 127
# As difflib measures it: how alike two names are if one is worth a remark, and if it is a slip for the other.
_RESEMBLANCE, _SLIP = 0.8, 0.9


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

    @staticmethod
    def unloadable(spec: str, finding: Finding) -> "KernelInfo":
        return KernelInfo(spec, load_failure=[finding.status.value, finding.message, finding.traceback])

    def require_loaded(self) -> None:
        if self.load_failure:
            status, message, *traceback = self.load_failure
            raise Finding(Status(status), message, traceback="".join(traceback))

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
            if _is_misspelling(name, meant) and meant in (*case_type(op).options(), *_GATES):
                raise UsageError(
                    f"{self.name} names `{name}`, which is no argument of {op}, so `{meant}` would go untested. "
                    f"Did you mean {meant!r}? If not, call it from a function that does not name `{name}`"
                )
        if (self.configs or self.has_candidates) and "config" not in self.parameters:
            declared = "configs" if self.configs else "candidates"
            raise UsageError(f"{self.name} declares {declared}, but has no parameter `config`")
        if strays := self.layouts.keys() - set(self.parameters):
            raise UsageError(f"{self.name} declares a layout for {min(strays)}, but has no such parameter")
        aligned, packed = (self._named(layout) for layout in (ALIGNED_LAYOUT, PACKED_LAYOUT))
        if aligned and packed:
            raise UsageError(
                f"{self.name} mixes two routing layouts, with {aligned[0]} and {packed[0]}. Name only "
                f"({', '.join(ALIGNED_LAYOUT)}) for flat ids, or only ({', '.join(PACKED_LAYOUT)}) for packed ids"
            )

    def unnamed_options(self, op: str) -> list[str]:
        """The fields that must stay at their defaults, because the kernel cannot be told of them."""
        if self.load_failure:
            return []
        options = case_type(op).options()
        if self._named((*ALIGNED_LAYOUT, *PACKED_LAYOUT)):
            options.append("block_size_m")
        return [name for name in options if name not in self.parameters]

    def untold_fields(self, case: Case) -> list[str]:
        """The unnamed options, less those that the kernel learns from this case's plan."""
        implied = case.implied_by({name: value for name, value in vars(case).items() if name in self.parameters})
        return [name for name in self.unnamed_options(case.op) if name not in implied]

    def launchable(self, case: Case) -> Case:
        """The same problem, launched in a way that the kernel can be told."""
        return case.with_defaults([name for name in self.untold_fields(case) if name in case.launch_fields])

    def fitted(self, cases: Iterable[Case]) -> list[Case]:
        """The nearest cases that this kernel can be given, without those that would test nothing new."""
        nearest = (
            form
            for case in cases
            if case.extra in ("none", *self.accepts)
            and (self.load_failure or case.strided in ("all", *self.parameters))
            for form in ([case] if self.load_failure else case.forms_for(self.parameters))
        )
        fitted = (case.with_defaults(self.untold_fields(case)) for case in nearest)
        return [case for case in dict.fromkeys(fitted) if case.is_meaningful()]

    def obstacle(self, case: Case) -> str | None:
        """Why the kernel cannot be given this very case."""
        for name in self.untold_fields(case):
            if not case.is_default(name):
                return f"the kernel does not name `{name}`"
        if case.extra not in ("none", *self.accepts):
            return f"the kernel has not opted in to {case.extra}"
        if case.top_k > _MOST_PACKED_SLOTS and self._named(PACKED_LAYOUT):
            return f"packed ids hold at most {_MOST_PACKED_SLOTS} slots"
        return case.obstacle_for(self.parameters)

    def caveats(self, op: str) -> list[str]:
        """What a pass by this kernel does not show."""
        if self.load_failure:
            return []
        caveats = case_type(op).caveats_for(self.parameters)
        # A plan brings the sort block and the output mode with it.
        planned = case_type(op).launch_fields if "plan" in self.parameters else ()
        if untested := [name for name in self.unnamed_options(op) if name not in planned or name == "reduce"]:
            caveats.append(f"Untested, because the kernel does not name them: {', '.join(untested)}.")
        for name, meant in self._near_misses(op).items():
            caveats.append(f"`{name}` is no argument of {op}, and keeps its default. Did you mean {meant!r}?")
        if self.accumulate == "output":
            caveats.append("Relaxed numerics: it accumulates in the output dtype.")
        if self.extra_roundings:
            caveats.append(f"Relaxed numerics: {self.extra_roundings} more roundings to the output dtype.")
        if self.has_supports:
            caveats.append("It limits the cases that it supports.")
        return [*caveats, self.note] if self.note else caveats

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

    def _named(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if name in self.parameters]


def is_built_in(spec: str) -> bool:
    return ":" not in spec


def _is_misspelling(name: str, meant: str) -> bool:
    """It differs only in case, underscores or a plural, or by a slip in a long name."""
    name, meant = (word.lower().replace("_", "").removesuffix("s") for word in (name, meant))
    return name == meant or (len(meant) > 7 and SequenceMatcher(None, name, meant).ratio() >= _SLIP)


def known_parameters(op: str) -> list[str]:
    case = case_type(op)
    return [*case.operands, *case.other_arguments, *case.options(), *ROUTING, "config"]
