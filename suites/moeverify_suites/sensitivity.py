"""Measures whether `compare` tells a 5% slowdown from noise, through the real `bench` and `compare`. Needs a GPU.

    python -m moeverify_suites.sensitivity FOLDER [SECONDS]

It times the built-in wgrad kernel three times, each in processes of its own, and once more with the slowdown planted.
FOLDER keeps the runs, and SECONDS is bench's budget. It exits 1 if a target is missed.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import combinations, product
from pathlib import Path
from pkgutil import resolve_name
from statistics import median

from moeverify.ops import parse_case
from moeverify.records.comparison import Comparison, TimeChange
from moeverify.records.folder import load_run
from moeverify.records.rounds import Change
from moeverify.records.stored import restored
from moeverify.runner.repro import program

SLOWDOWN = 0.05
LEAST_MICROSECONDS = 100
LEAST_PAIRS = 100
LEAST_SHARE_FLAGGED = 0.9
# A quarter of bench's own, to be done in minutes. That leaves fewer rounds, so it is the harder test.
_SECONDS = 0.25
_REPEATS = 3
# By shape, as the slowed kernel sees it.
_CASES = {
    f"{tokens},{experts},{n},{k}": parse_case(f"wgrad:T={tokens},E={experts},top_k=2,N={n},K={k}").id
    for tokens, experts, (n, k) in product(
        (1024, 2048, 4096, 8192), (4, 8, 16), ((1024, 1024), (2048, 2048), (4096, 2048))
    )
}


def verdicts(repeated: list[TimeChange], planted: list[TimeChange]) -> Iterator[tuple[bool, str]]:
    """Whether each target is met, and the figures."""
    alarms = sum(timing.change is Change.SLOWER for timing in repeated)
    yield len(repeated) >= LEAST_PAIRS and not alarms, f"Against itself: {_tally(repeated)}"
    large = [timing for timing in planted if timing.before > LEAST_MICROSECONDS]
    flagged = sum(timing.change is Change.SLOWER for timing in large)
    title = f"With {SLOWDOWN:.0%} planted, on shapes over {LEAST_MICROSECONDS} us"
    yield bool(large) and flagged >= LEAST_SHARE_FLAGGED * len(large), f"{title}: {_tally(large)}"


def _tally(timings: list[TimeChange]) -> str:
    if not timings:
        return "no pairs."
    counts, steps = Counter(timing.change for timing in timings), [timing.ratio - 1 for timing in timings]
    return (
        f"{len(timings)} pairs, {', '.join(f'{counts[change]} {change}' for change in Change)}. "
        f"The times moved by {min(steps):+.1%} to {max(steps):+.1%}, with a median of {median(steps):+.1%}."
    )


def _bench(kernel: str, out: Path, seconds: float, **environment: str) -> Path:
    options = [f"--kernel={kernel}", *(f"--case={case}" for case in _CASES.values()), f"--seconds={seconds}"]
    command = [*program(), "bench", *options, f"--out={out}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment, check=False)
    if done.returncode:
        print(done.stdout, end="")
        sys.exit(2)
    return out


def _compare(base: Path, new: Path) -> list[TimeChange]:
    command = [*program(), "compare", str(base), str(new), "--json"]
    comparison = restored(Comparison, json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout))
    print(f"{base.name} to {new.name}: {comparison.headline}", flush=True)
    return comparison.timings


def _spins(run: Path) -> str:
    times = {result.case: result.timing.microseconds for result in load_run(run).results if result.timing}
    wanted = {shape: SLOWDOWN * times[case] for shape, case in _CASES.items()}
    return json.dumps(resolve_name("moeverify_suites.slowed:cycles_for")(wanted))


def main(folder: Path, seconds: float = _SECONDS) -> bool:
    runs = [_bench("moe_wgrad", folder / f"repeat-{number}", seconds) for number in range(1, _REPEATS + 1)]
    slowed = _bench(
        "moeverify_suites.slowed:moe_wgrad", folder / "slowed", seconds, MOEVERIFY_SPIN_CYCLES=_spins(runs[0])
    )
    repeated = [timing for pair in combinations(runs, 2) for timing in _compare(*pair)]
    found = list(verdicts(repeated, [timing for run in runs for timing in _compare(run, slowed)]))
    for is_met, figures in found:
        print(f"{'MET' if is_met else 'MISSED'}. {figures}")
    return all(is_met for is_met, _ in found)


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        sys.exit(__doc__)
    sys.exit(not main(Path(sys.argv[1]), *map(float, sys.argv[2:])))
