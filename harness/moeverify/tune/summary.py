"""What a tuning found: a row for every candidate, and its closing lines."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from textwrap import indent

from moeverify.bench.timer import Entrant
from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.grouping import symptom
from moeverify.records.result import Result
from moeverify.reports.failures import table_lines
from moeverify.reports.figures import Table
from moeverify.reports.text import counted, printable
from moeverify.tune.contest import Contest, Standing

_MOST_CAUSES = 10


def candidate_rows(standings: Sequence[Standing]) -> list[dict[str, str]]:
    return [_row(standing, candidate) for standing in standings for candidate in standing.contest.candidates]


def exit_status(standings: Sequence[Standing]) -> int:
    """Candidates are expected to fail now and then, so only a shape that none of them serves is a failure."""
    if any(result.status.is_failure for standing in _failed(standings) for *_, result in _losers(standing)):
        return 1
    return 0 if all(standing.winner for standing in standings) else 2


def closing_lines(standings: Sequence[Standing], written: Mapping[int, bool]) -> list[str]:
    """`written` says, by the index of a standing, whether the table took its winner."""
    return [printable(line) for line in _closing_lines(standings, written)]


def _closing_lines(standings: Sequence[Standing], written: Mapping[int, bool]) -> Iterator[str]:
    rows = [_winner_row(found, found.winner, written.get(at)) for at, found in enumerate(standings) if found.winner]
    if rows:
        yield from table_lines(Table("Winners", ("shape", "time, us", "speed-up", "entry", "winner"), rows))
    if losers := [loser for standing in standings if standing.winner for loser in _losers(standing)]:
        yield f"\nCandidates that were put out of these shapes ({len(losers)})"
        yield from _causes(losers)
    if unsettled := sum(bool(standing.pending) for standing in standings):
        yield f"\nNot finished: {counted(unsettled, 'shape')}. Repeat the command with its --out and --resume."
    failed = _failed(standings)
    yield f"\nFailed shapes ({len(failed)})" + (": none" if not failed else "")
    for standing in failed:
        yield f"\n{_title(standing.contest)}"
        if standing.contest.entry:
            yield "    The table's entry for it was left as it is, although it did not pass."
        yield from _causes(_losers(standing))


def _row(standing: Standing, candidate: Entrant) -> dict[str, str]:
    contest, result = standing.contest, standing.results.get(candidate)
    is_out = result is not None and result.status is not Status.PASSED
    timing = result and result.timing
    roles = {"winner": standing.winner, "incumbent": contest.incumbent, "default": contest.default}
    return {
        "shape": contest.shape.id,
        "kernel": contest.kernel.name,
        "fields": _fields(contest, candidate),
        "config": candidate.config or "",
        "role": " ".join(role for role, holder in roles.items() if holder == candidate),
        "status": result.status if result else "not run",
        "step": standing.last_steps.get(candidate, ""),
        "us": str(math.inf) if is_out else f"{timing.microseconds:.2f}" if timing else "",
        "error_ratio": str(float(is_out)) if result else "",
        "case": result.case if result else candidate.case_id,
        "cause": result.message if result else "",
        "repro": (result and result.repro) or "",
    }


def _winner_row(standing: Standing, winner: Entrant, was_written: bool | None) -> tuple[str, ...]:
    contest, time = standing.contest, standing.timing(winner).microseconds
    references = {"the entry": contest.incumbent, "the default": contest.default}
    gains = [
        f"{standing.timing(other).microseconds / time:.2f} on {name}"
        for name, other in references.items()
        if other and other != winner and standing.is_sound(other)
    ]
    if winner == contest.incumbent:
        fate = "kept"
    elif winner == contest.default and not contest.entry:
        fate = "none needed"
    elif not was_written:
        fate = "not written" if was_written is None else "not written: another run changed it"
    else:
        fate = "removed" if winner == contest.default else "replaced" if contest.entry else "new"
    return _title(contest), f"{time:.1f}", ", ".join(gains) or "-", fate, _name(contest, winner)


def _causes(losers: Sequence[tuple[Contest, Entrant, Result]]) -> Iterator[str]:
    """One example of each symptom."""
    counts = Counter(symptom(result) for _, _, result in losers)
    examples = {symptom(loser[2]): loser for loser in reversed(losers)}
    for key, count in counts.most_common(_MOST_CAUSES):
        contest, candidate, result = examples[key]
        place = f" on {result.case}" if result.case != candidate.case_id else ""
        yield f"    {result.status}: {_name(contest, candidate)}{place}" + (
            f", and {count - 1} more" if count > 1 else ""
        )
        yield indent(result.message, " " * 8)
        if result.repro:
            yield f"        $ {result.repro}"
    if len(counts) > _MOST_CAUSES:
        yield f"    candidates.csv has {counted(len(counts) - _MOST_CAUSES, 'more cause')}."


def _failed(standings: Sequence[Standing]) -> list[Standing]:
    return [standing for standing in standings if not (standing.winner or standing.pending)]


def _losers(standing: Standing) -> list[tuple[Contest, Entrant, Result]]:
    return [(standing.contest, *pair) for pair in standing.results.items() if not standing.is_sound(pair[0])]


def _title(contest: Contest) -> str:
    return contest.shape.id + (f", any {' and '.join(contest.searched)}" if contest.searched else "")


def _name(contest: Contest, candidate: Entrant) -> str:
    return " ".join(filter(None, (_fields(contest, candidate), candidate.config))) or "no config"


def _fields(contest: Contest, candidate: Entrant) -> str:
    case = parse_case(candidate.case_id)
    return " ".join(f"{name}={case.domains()[name].format(getattr(case, name))}" for name in contest.searched)
