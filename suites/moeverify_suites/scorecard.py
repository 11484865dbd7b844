"""How well the harness judged the specimens."""

from collections import Counter
from collections.abc import Iterator, Sequence

from moeverify.errors import unknown
from moeverify.outcome import Status
from moeverify.records.result import Result
from moeverify.reports.failures import result_lines, table_lines
from moeverify.reports.figures import Table
from moeverify.suites import DEFAULT_SUITE, suite_cases
from moeverify_suites.specimens.catalogue import FAULTY, SOUND
from moeverify_suites.specimens.specimen import Specimen

SPECIMENS = {specimen.name: specimen for specimen in (*FAULTY, *SOUND)}

_GROUPS = {"faulty": FAULTY, "sound": SOUND}
_PEERS = ("aiter", "triton_kernels")
# A sound kernel's suite is split, so that no worker is left with a long tail.
_PARTS = 4


class Scorecard:
    def __init__(self, names: Sequence[str], suite: str) -> None:
        for name in names:
            if name not in SPECIMENS and name not in _GROUPS:
                raise unknown("specimen", name, [*_GROUPS, *SPECIMENS])
        suite_cases(suite, SOUND[0].op)
        chosen = [found for name in names or _GROUPS for found in _GROUPS.get(name) or [SPECIMENS[name]]]
        self._suite = suite
        self._results: dict[Specimen, list[Result]] = {specimen: [] for specimen in chosen}
        self._left_out: list[Specimen] = []
        self._pending: set[str] = set()

    def items(self, has_gpu: bool, simulate: bool = False) -> list[str]:
        """One for each test. Faults that need a GPU are left out without one, and PyTorch cannot be simulated."""
        self._results = {s: results for s, results in self._results.items() if not (simulate and s.is_in_pytorch)}
        self._left_out = [specimen for specimen in self._results if specimen.needs_gpu and not has_gpu]
        for specimen in self._left_out:
            del self._results[specimen]
        sound = [f"{s.name} {self._suite} {part}/{_PARTS}" for part in range(1, _PARTS + 1) for s in self._sound()]
        # The faulty ones go first, so that the wait for the one that hangs overlaps with the rest.
        items = [*(f"{specimen.name} {DEFAULT_SUITE} 1/1" for specimen in self._faulty()), *sound]
        self._pending = set(items)
        return items

    def add(self, item: str, results: list[Result]) -> bool:
        """Whether the harness has been right about that specimen so far."""
        specimen = SPECIMENS[item.split()[0]]
        self._results[specimen] += results
        if results:
            self._pending.discard(item)
        return bool(self._failures(specimen)) == bool(specimen.fault_class)

    @property
    def exit_status(self) -> int:
        if self._missed() or self._misnamed() or any(map(self._failures, self._sound())):
            return 1
        return 2 if self._pending or self._invalid() or not self._results else 0

    def lines(self) -> Iterator[str]:
        for table in (self._faulty_table(), self._sound_table()):
            if table.rows:
                yield from table_lines(table)
                yield ""
        false_alarms = [result for specimen in self._sound() for result in self._failures(specimen)]
        for result in (*false_alarms, *self._invalid()):
            yield from result_lines(result)
        yield from (f"MISSED {specimen.name}: {specimen.description}" for specimen in self._missed())
        for specimen, result in self._misnamed():
            yield f"MISNAMED {specimen.name} as {result.cause}: it {specimen.description}"
        if self._left_out:
            yield f"Left out, because they need a GPU: {', '.join(specimen.name for specimen in self._left_out)}"
        if self._pending:
            yield f"INCOMPLETE: no result for {', '.join(sorted(self._pending))}"
        caught = [failures[0] for failures in map(self._failures, self._faulty()) if failures]
        passed_by = Counter(peer for result in caught for peer, accepts in result.accepted_by_peers.items() if accepts)
        yield (
            f"Caught {len(caught)} of {len(self._faulty())} faulty kernels. Of the outputs that showed them, "
            + " and ".join(f"the rule of {peer} accepts {passed_by[peer]}" for peer in _PEERS)
            + "."
        )
        values = [result for result in caught if result.status is Status.MISMATCH]
        named, wrongly = sum(bool(result.cause) for result in values), len(self._misnamed())
        yield f"Of {len(values)} value faults, {named - wrongly} got the right cause and {wrongly} a wrong one."
        checked = sum(len(self._results[specimen]) for specimen in self._sound())
        yield f"{len(false_alarms)} false alarms in {checked} cases on {len(self._sound())} correct kernels."

    def _faulty_table(self) -> Table:
        rows = []
        for specimen in self._faulty():
            for result in self._failures(specimen):
                peers = result.accepted_by_peers
                said = (("accepts" if peers[peer] else "rejects") if peers else "-" for peer in _PEERS)
                caught = (result.status, result.cause or "", result.evidence)
                rows.append((specimen.name, specimen.fault_class or "", *caught, *said, result.case))
        columns = ("faulty kernel", "class", "caught as", "cause named", "evidence", *_PEERS, "by case")
        return Table("", columns, rows, "A dash: the call gave no output to which a peer's rule could be applied.")

    def _sound_table(self) -> Table:
        rows = []
        for specimen in self._sound():
            counts = Counter(result.status for result in self._results[specimen])
            accuracies = [result.accuracy for result in self._results[specimen] if result.accuracy]
            shares = (
                f"{max((getattr(accuracy, name) for accuracy in accuracies), default=0):.3f}"
                for name in ("bound_share", "rms_share", "bias_share")
            )
            tally = (counts[Status.PASSED], counts[Status.UNSUPPORTED], len(self._failures(specimen)))
            rows.append((specimen.name, *map(str, tally), *shares))
        columns = ("correct kernel", "passed", "unsupported", "failed", "error / bound", "RMS / limit", "bias / limit")
        return Table("", columns, rows)

    def _faulty(self) -> list[Specimen]:
        return [specimen for specimen in self._results if specimen.fault_class]

    def _sound(self) -> list[Specimen]:
        return [specimen for specimen in self._results if not specimen.fault_class]

    def _failures(self, specimen: Specimen) -> list[Result]:
        return [result for result in self._results[specimen] if result.status.is_failure]

    def _missed(self) -> list[Specimen]:
        return [specimen for specimen in self._faulty() if self._results[specimen] and not self._failures(specimen)]

    def _misnamed(self) -> list[tuple[Specimen, Result]]:
        caught = ((specimen, result) for specimen in self._faulty() for result in self._failures(specimen))
        return [(specimen, result) for specimen, result in caught if result.cause not in (None, specimen.cause)]

    def _invalid(self) -> list[Result]:
        return [result for results in self._results.values() for result in results if result.status is Status.INVALID]
