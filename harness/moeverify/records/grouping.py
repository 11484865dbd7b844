"""Failures in groups, one for each cause."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.result import Result

_SOURCE_LINE = re.compile(r"[\w.-]+\.py:\d+")
_EXCEPTION = re.compile(r"raised \w+")
# A number that is not part of a name, or a list of them.
_NUMBERS = re.compile(r"(?<![\w.])-?[0-9][0-9.e+-]*(, -?[0-9]+)*")


@dataclass(frozen=True)
class Group:
    cause: str | None
    # What its failures have in common, in one line.
    title: str
    # The smallest first.
    members: list[Result]

    @property
    def smallest(self) -> Result:
        return self.members[0]


def symptom(result: Result) -> tuple[str, str]:
    """What is left of a result without its sizes, its values and which call showed it."""
    text = _without_call(result)
    if result.status is Status.TIMEOUT:  # Where a loop happened to be says little.
        return result.status, text.partition(" did not finish")[0]
    if result.status is Status.MISMATCH and re.match(r"\d+ of \d+ elements|every element", text):
        return result.status, "wrong values"
    if line := _SOURCE_LINE.search(text):
        return result.status, " ".join([*_EXCEPTION.findall(text)[:1], line[0]])
    return result.status, _NUMBERS.sub("#", text.partition("\n")[0].partition(". Its last output")[0])


def smallest_first(results: Iterable[Result]) -> list[Result]:
    def size(result: Result) -> tuple[int, int, int, str]:
        cost = parse_case(result.case).cost()
        return cost.flops, cost.operand_bytes + cost.output_bytes, result.case.count(","), result.case

    return sorted(results, key=size)


def groups_of(results: Iterable[Result]) -> list[Group]:
    """The largest first. A failure that is too small to tell several causes apart joins the commonest of them."""
    ordered = smallest_first(results)
    named = Counter((result.op, result.kernel, result.cause) for result in ordered if result.cause)
    members: dict[tuple[str, str, str | tuple[str, str]], list[Result]] = {}
    for result in ordered:
        fits = result.explanation.fits if result.explanation else ()
        counts = {cause: count for cause in fits if (count := named[result.op, result.kernel, cause])}
        key = max(counts, key=counts.__getitem__) if counts else symptom(result)
        members.setdefault((result.op, result.kernel, key), []).append(result)
    groups = [_group(key if isinstance(key, str) else None, found) for (_, _, key), found in members.items()]
    return sorted(groups, key=lambda group: -len(group.members))


def _group(cause: str | None, members: list[Result]) -> Group:
    if cause:
        explanations = (member.explanation for member in members if member.cause == cause)
        descriptions = Counter(explanation.fits[cause] for explanation in explanations if explanation)
        return Group(cause, f"{cause}: {descriptions.most_common(1)[0][0]}", members)
    status, text = symptom(members[0])
    if text == "wrong values":
        fits = Counter(cause for member in members if member.explanation for cause in member.explanation.fits)
        guesses = f": they may come from {' or '.join(cause for cause, _ in fits.most_common(2))}" if fits else ""
        return Group(None, f"wrong values, of no known cause{guesses}", members)
    lines = _without_call(members[0]).splitlines() or [""]
    line = next((line.removeprefix("cause: ") for line in lines if line.startswith("cause: ")), lines[0])
    return Group(None, f"{status}: {line}", members)


def _without_call(result: Result) -> str:
    return result.message.removeprefix(f"{result.call}: ") if result.call else result.message
