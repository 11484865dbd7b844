"""The ledger of known failures. An entry excuses one symptom of one kernel, and says why."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moeverify.architectures import architecture
from moeverify.cases.domains import Domain
from moeverify.errors import UsageError, missing_file, unknown
from moeverify.ops import case_type, op_names, parse_case
from moeverify.outcome import Cause, Status
from moeverify.project.files import LIST, TEXT, WHOLE, checked, read_toml, reading
from moeverify.records.result import COMPILED, Result
from moeverify.records.stored import refuse_newer

FORMAT_VERSION = 1
DEFAULT_NAME = "moeverify-known-failures.toml"

_KEYS = dict.fromkeys(("kernel", "reason", "status", "cause", "message", "case", "where", "arch", "evidence"), TEXT)
_CHOICES = {
    "status": [status.value for status in Status if status.is_failure],
    "cause": [cause.value for cause in Cause],
    "evidence": ["device", "interpreted", "simulated", "emulated", COMPILED],
}
_RELATIONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_CONDITION = re.compile(r"\s*(\w+)\s*(?:%\s*([1-9][0-9]{0,8})\s*)?([=!<>]=|[=<>])\s*([\w.+-]+)\s*")


@dataclass(frozen=True)
class Condition:
    """On one field of a case, such as `T > 64` or `K % 32 != 0`."""

    text: str
    name: str
    modulus: int | None
    relation: str
    value: object

    @staticmethod
    def parse(text: str) -> "Condition":
        if not (parts := _CONDITION.fullmatch(text)):
            raise UsageError(f"{text.strip()!r} is not a condition such as T > 64, K % 32 != 0 or layout = odd")
        name, modulus, relation, given = parts.groups()
        fields = [pair for op in op_names() for pair in case_type(op).domains().items()]
        domains = [domain for known, domain in fields if known == name]
        if not domains:
            raise unknown("field", name, dict(fields))
        value = _number(given, text) if modulus or relation[0] in "<>" else _value(name, given, domains)
        return Condition(" ".join(text.split()), name, int(modulus) if modulus else None, relation, value)

    def holds(self, case_id: str) -> bool:
        case = parse_case(case_id)
        if self.name not in case.domains():
            return False
        found = getattr(case, self.name)
        if (self.modulus or self.relation[0] in "<>") and not isinstance(found, int | float):
            return False
        return _RELATIONS[self.relation](found % self.modulus if self.modulus else found, self.value)


@dataclass(frozen=True)
class LedgerEntry:
    kernel: str
    reason: str
    status: str
    cause: str | None = None
    message: str = ""
    case: str | None = None
    conditions: tuple[Condition, ...] = ()
    arch: str | None = None
    evidence: str | None = None

    @property
    def symptom(self) -> str:
        limits = (
            f"({self.cause})" if self.cause else "",
            f"saying {self.message!r}" if self.message else "",
            f"on {self.case}" if self.case else "",
            f"where {' and '.join(condition.text for condition in self.conditions)}" if self.conditions else "",
            f"on {self.arch}" if self.arch else "",
            f"({self.evidence})" if self.evidence else "",
        )
        return " ".join(filter(None, (self.status, *limits)))

    def applies_to(self, result: Result) -> bool:
        """Whatever its status. A build shows nothing of a run, so an entry is about one or the other."""
        return (
            self.kernel.rpartition(":")[2] == result.kernel.rpartition(":")[2]
            and (":" not in result.kernel or self.kernel == result.kernel)
            and self.arch in (None, result.arch)
            and (result.evidence == self.evidence if self.evidence else result.evidence != COMPILED)
            and self.case in (None, result.case)
            and all(condition.holds(result.case) for condition in self.conditions)
        )

    def covers(self, result: Result) -> bool:
        """A failure whose cause is named needs an entry that names it."""
        fits = result.explanation.fits if result.explanation else {}
        has_cause = self.cause == result.cause or (result.cause is None and self.cause in fits)
        return result.status == self.status and has_cause and self.message in result.message and self.applies_to(result)


def read_ledger(given: Path | None) -> list[LedgerEntry]:
    path = given or Path(DEFAULT_NAME)
    if not path.exists():
        if given is not None:
            raise missing_file("ledger of known failures", path)
        return []
    stored = read_toml(path)
    if isinstance(version := stored.get("format"), int):
        refuse_newer(path, version, FORMAT_VERSION)
    with reading(str(path)):
        if stored and version is None:
            raise UsageError(f"it must begin with `format = {FORMAT_VERSION}`")
        if isinstance(stored.get("failure"), dict):
            raise UsageError("write [[failure]], with two brackets")
        tables = checked(stored, {"format": WHOLE, "failure": LIST}).get("failure", [])
    entries = []
    for number, table in enumerate(tables, start=1):
        with reading(f"{path}, failure {number}"):
            entries.append(_entry(checked(table, _KEYS, required=("kernel", "reason", "status"))))
    return entries


def _entry(table: dict[str, str]) -> LedgerEntry:
    given = {key: value.strip() for key, value in table.items()}
    if not given.keys() & {"cause", "message", "case", "where"}:
        raise UsageError("it would hide every failure of its status. Limit it by `cause`, `message`, `case` or `where`")
    for key, choices in _CHOICES.items():
        if key in given and given[key] not in choices:
            raise unknown(key, given[key], choices)
    if "arch" in given:
        architecture(given["arch"])
    texts = re.split(r",|\band\b", given.pop("where")) if "where" in given else []
    entry = LedgerEntry(**given, conditions=tuple(map(Condition.parse, texts)))
    return replace(entry, case=entry.case and parse_case(entry.case).id)


def _value(name: str, given: str, domains: list[Domain]) -> object:
    """Ops differ in the values that they allow a field."""
    values = [(domain, domain.parse(name, given)) for domain in domains]
    domain, value = next(((domain, value) for domain, value in values if domain.allows(value)), values[0])
    domain.check(name, value)
    return value


def _number(given: str, condition: str) -> float:
    try:
        return float(given)
    except ValueError:
        raise UsageError(f"in {condition.strip()!r}, {given!r} is not a number") from None
