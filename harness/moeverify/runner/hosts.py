"""Planning for workers on other hosts, which xdist reaches through execnet. Nothing is assumed of this one."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any

import execnet

from moeverify import __version__
from moeverify.child.target import Conditions, Target
from moeverify.errors import UsageError
from moeverify.records.judged import sources_of
from moeverify.records.machine import Machine
from moeverify.records.sources import differing, hashes_here, listed, unshared
from moeverify.records.stored import restored
from moeverify.runner.planning import Kernels, Planner, RunPlan, plan_for
from moeverify.runner.recording import current_commit
from moeverify.runner.selection import Selection

# Where xdist starts a worker whose spec names no folder.
_DEFAULT_FOLDER = "pyexecnetcache"
_EXAMPLE = "8*ssh=user@host//python=/path/to/python//chdir=/path/to/checkout"
_ASK = """
import moeverify
channel.send(moeverify.__version__)
from moeverify.runner.hosts import answer
channel.send(answer(channel.receive()))
"""


@dataclass(frozen=True)
class _Host:
    name: str
    machine: Machine
    kernels: list[Kernels]
    commit: str | None


def plan_on_hosts(tx: Sequence[str], specs: Sequence[str], selection: Selection, conditions: Conditions) -> RunPlan:
    """`tx` is as xdist takes it. A case goes to whichever worker is free, so the hosts must be interchangeable."""
    selection.check()
    asked = {"specs": specs, "ops": selection.implied_ops(), "learns": selection.learns}
    question = json.dumps({**asked, "conditions": asdict(conditions)})
    first, *others = hosts = [_asked(gateway, question) for gateway in list(map(_gateway, dict.fromkeys(tx)))]
    for other in others:
        _require_alike(first, other, conditions)
    plan = plan_for(first.machine, conditions, first.kernels, selection)
    names = ", ".join(dict.fromkeys(host.machine.host for host in hosts))
    remark = f"The workers were on {names}" + (f", at commit {first.commit}." if first.commit else ".")
    return replace(plan, hosts=[host.machine for host in hosts], remarks=[*plan.remarks, remark])


def hashes_on_hosts(tx: Sequence[str], paths: list[str]) -> list[str | None]:
    """Each file's hash on the hosts that have it, or None unless they agree."""
    answers = [_answer_from(_gateway(one), json.dumps({"paths": paths}))["hashes"] for one in dict.fromkeys(tx)]
    found = (set(hashes) - {None} for hashes in zip(*answers, strict=True))
    return [hashes.pop() if len(hashes) == 1 else None for hashes in found]


def answer(question: str) -> str:
    """This runs on each host."""
    asked = json.loads(question)
    if "paths" in asked:
        return json.dumps({"hashes": hashes_here(asked["paths"])})
    try:
        with closing(Planner(Conditions(**asked["conditions"]))) as planner:
            given = planner.kernels_of_each(asked["specs"], asked["ops"], asked["learns"])
    except UsageError as error:
        return json.dumps({"usage_error": str(error)})
    return json.dumps(asdict(_Host("", planner.machine, given, current_commit())))


def _gateway(tx: str) -> execnet.XSpec:
    count, star, rest = tx.partition("*")
    has_count = bool(star) and count.isdecimal()
    try:
        gateway = execnet.XSpec(rest if has_count else tx)
    except (ValueError, AttributeError, IndexError):
        gateway = None
    if gateway is None or not (isinstance(gateway.ssh, str) or gateway.popen) or (has_count and not int(count)):
        raise UsageError(f"--tx must read like {_EXAMPLE}, not {tx!r}")
    if gateway.ssh:
        gateway.chdir = gateway.chdir or _DEFAULT_FOLDER
    return gateway


def _asked(gateway: execnet.XSpec, question: str) -> _Host:
    name, reply = gateway.ssh or "this host", _answer_from(gateway, question)
    if "usage_error" in reply:
        raise UsageError(f"on {name}, {reply['usage_error']}")
    return restored(_Host, {**reply, "name": name})


def _answer_from(gateway: execnet.XSpec, question: str) -> Any:
    return json.loads(_ask_through(gateway, question) if gateway.ssh else answer(question))


def _ask_through(gateway: execnet.XSpec, question: str) -> str:
    group, python = execnet.Group(), gateway.python or "python"
    try:
        channel = group.makegateway(gateway).remote_exec(_ASK)
        if (version := channel.receive()) != __version__:
            raise UsageError(f"{gateway.ssh} has moeverify {version}, but this is {__version__}")
        channel.send(question)
        return str(channel.receive())
    except execnet.RemoteError as error:
        raise UsageError(f"on {gateway.ssh}, {python} failed with {str(error).strip().splitlines()[-1]}") from None
    except (execnet.HostNotFound, EOFError, OSError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, FileNotFoundError) else "see ssh's message"
        raise UsageError(f"cannot start {python} on {gateway.ssh} over ssh: {cause}") from None
    finally:
        group.terminate(timeout=10)


def _require_alike(first: _Host, other: _Host, conditions: Conditions) -> None:
    def traits(host: _Host) -> dict[str, object]:
        labels = sorted({str(target.label) for target in Target.all_on(host.machine, conditions)})
        return {"architectures": labels, "kernels": host.kernels, "commits": host.commit}

    for what, trait in traits(first).items():
        if trait != (other_trait := traits(other)[what]):
            detail = "" if what == "kernels" else f", {trait} and {other_trait}"
            raise UsageError(
                f"{first.name} and {other.name} have different {what}{detail}. Run on each apart, and merge the runs"
            )
    for ours, theirs in zip(first.kernels, other.kernels, strict=True):
        imports = [sources_of(kernels.values(), ()) for kernels in (ours, theirs)]
        if changed := [one for one in differing(chain(*imports)) if one.is_python] + unshared(imports):
            raise UsageError(f"{first.name} and {other.name} have different kernels: they differ in {listed(changed)}")
