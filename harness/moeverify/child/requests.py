"""What a worker may ask of its child, as typed values.

A request is a frozen dataclass that names the type of its reply and the function that serves it. Only the child
imports that function, and with it torch. Both values cross as JSON, and are checked against their annotations. A
`UsageError` or a `Finding` that the function raises is raised again in the worker.
"""

import json
import sys
from dataclasses import asdict, dataclass, field
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, TypeVar, get_args

from moeverify.child.target import Target
from moeverify.errors import UsageError
from moeverify.outcome import Cause, Finding, Status
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Machine
from moeverify.records.result import Result
from moeverify.records.stored import restored

Reply = TypeVar("Reply")

_CHECKING = "moeverify.child.checking"


@dataclass(frozen=True)
class Request(Generic[Reply]):
    # As `module:function`. The function takes the request.
    served_by: ClassVar[str]

    @property
    def specs(self) -> tuple[str, ...]:
        """The kernels whose code it runs."""
        return ()

    def as_text(self) -> str:
        # In a script that `python -m` runs, only the spec knows the module's real name.
        spec = sys.modules[type(self).__module__].__spec__
        return json.dumps([f"{spec and spec.name}:{type(self).__name__}", asdict(self)])

    def reply_in(self, answer: dict[str, Any]) -> Reply:
        if "usage_error" in answer:
            raise UsageError(answer["usage_error"])
        if finding := answer.get("finding"):
            raise Finding(Status(finding[0]), *finding[1:])
        (kind,) = get_args(type(self).__orig_bases__[0])  # type: ignore[attr-defined]
        reply: Reply = restored(kind, answer["reply"])
        return reply


def answer_to(text: str | bytes) -> str:
    """The child's side: serve a request that came as text."""
    name, fields = json.loads(text)
    request = restored(resolve_name(name), fields)
    try:
        return json.dumps({"reply": resolve_name(request.served_by)(request)}, default=asdict)
    except UsageError as error:
        return json.dumps({"usage_error": str(error)})
    except Finding as finding:
        return json.dumps({"finding": [finding.status, finding.message, finding.call, finding.traceback]})


@dataclass(frozen=True)
class DiscoverMachine(Request[Machine]):
    served_by = "moeverify.machine.discovery:discover"


@dataclass(frozen=True)
class WarmUp(Request[None]):
    """It is served once, before any child is forked, so it must not touch a GPU."""

    served_by = f"{_CHECKING}:warm_up"

    target: Target


@dataclass(frozen=True)
class KernelRequest(Request[Reply]):
    spec: str
    target: Target

    @property
    def specs(self) -> tuple[str, ...]:
        return (self.spec,)


@dataclass(frozen=True)
class Describe(KernelRequest[KernelInfo]):
    served_by = f"{_CHECKING}:describe"


@dataclass(frozen=True)
class Extras:
    """What is wanted of a check besides its verdict."""

    ask_peers: bool = False
    # The causes to test a wrong output against. With none it is not explained at all.
    causes: tuple[str, ...] = tuple(Cause)
    # A bundle whose captured tensors stand in for the case's own.
    capture: str | None = None
    # The deadline for each call, if not the run's.
    seconds: float | None = None
    # As JSON: the one config to try, in place of those that the kernel declares.
    config: str | None = None
    # Whether to note the branches that it takes, which a debugger could not do at the same time.
    follows: bool = False


EXPLAINED = Extras()
VERDICT_ONLY = Extras(causes=())


@dataclass(frozen=True)
class Checked:
    """A result, and what the worker should do before it believes it or goes on."""

    result: Result
    process_is_spent: bool = False
    ran_out_of_memory: bool = False
    # The case of the call, if it raised an error that may be the interpreter's own.
    raised_in_interpreter: str | None = None


@dataclass(frozen=True)
class Check(KernelRequest[Checked]):
    served_by = f"{_CHECKING}:check"

    case_id: str
    extras: Extras


@dataclass(frozen=True)
class IsBlind(KernelRequest[bool]):
    """Whether the case could give a sound kernel no verdict."""

    served_by = f"{_CHECKING}:is_blind"

    case_id: str


@dataclass(frozen=True)
class ListConfigs(KernelRequest[list[str]]):
    """As JSON: the configs that the kernel declares or, given a case, those that it offers the tuner for it."""

    served_by = f"{_CHECKING}:list_configs"

    case_id: str | None = None


@dataclass(frozen=True)
class Probed:
    """A `reach.search.Probe`, with its terms as text."""

    tests: dict[str, str] = field(default_factory=dict)
    divisions: dict[str, str] = field(default_factory=dict)
    refusal: str = ""
    shows_source: bool = False


@dataclass(frozen=True)
class ReadConditions(KernelRequest[Probed]):
    """It leaves the process unfit for a check. The target must be on a CPU."""

    served_by = "moeverify.child.probing:read_conditions"

    case_id: str
