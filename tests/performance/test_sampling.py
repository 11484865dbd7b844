"""The arithmetic of timing, on a fake clock."""

import random
from collections import Counter

import pytest
import torch

from moeverify.bench.racing import Work
from moeverify.bench.sampling import sample
from moeverify.ops import parse_case
from moeverify.ops.problem import draw_problem
from moeverify.records.rounds import Change, change, interval, is_stable, typical
from moeverify.records.timing import Ceilings


class Clock:
    def __init__(self):
        self.seconds, self.order = 0.0, []

    def batch(self, name, microseconds):
        def run(calls):
            self.order.append(name)
            times = [microseconds(self.seconds) for _ in range(calls)]
            self.seconds += sum(times) / 1e6 + calls * 1e-3
            return times

        return run

    def sample(self, seconds, **times):
        return sample([self.batch(*pair) for pair in times.items()], lambda: self.seconds, seconds)


def rounds_of(generator, microseconds, count=25):
    """Rounds differ by more than their calls do, and one call in twenty is interrupted."""
    levels = [microseconds * generator.gauss(1, 0.005) for _ in range(count)]
    return [
        [level * generator.gauss(1, 0.003) + 40 * (generator.random() < 0.05) for _ in range(5)] for level in levels
    ]


def test_a_steady_kernel_stops_early_and_a_noisy_one_at_the_budget():
    steady, noisy, generator = Clock(), Clock(), random.Random(0)
    [rounds] = steady.sample(1, a=lambda now: 100)
    assert (typical(rounds), interval(rounds), is_stable(rounds)) == (100, [100, 100], True)
    assert steady.seconds < 0.4
    [rounds] = noisy.sample(1, a=lambda now: generator.uniform(50, 150))
    assert not is_stable(rounds)
    assert noisy.seconds == pytest.approx(1, abs=0.01)


def test_a_slow_kernel_gets_the_fewest_calls_that_give_an_interval():
    assert Clock().sample(1, a=lambda now: 2e6) == [[[2e6]] * 6]


def test_the_warm_up_is_not_kept():
    [rounds] = Clock().sample(1, a=lambda now: 500 if now < 0.09 else 100)
    assert {time for calls in rounds for time in calls} == {100}


def test_drift_is_shared_and_is_not_called_stable():
    clock = Clock()
    a, b, _ = clock.sample(0.5, a=lambda now: 100 + 10 * now, b=lambda now: 200 + 20 * now, c=lambda now: 100)
    assert len(a) == len(b)
    assert typical(b) / typical(a) == pytest.approx(2, rel=0.002)
    assert not is_stable(a)
    order = clock.order[-3 * len(a) :]
    assert len({tuple(order[at : at + 3]) for at in range(0, len(order), 3)}) == 6


def test_the_interval_is_the_textbook_one_and_covers_the_median():
    assert interval([[time] for time in range(1, 21)]) == [6, 15]
    assert interval([[time] for time in range(1, 7)]) == [1, 6]
    generator = random.Random(0)
    intervals = [interval([[generator.lognormvariate(0, 1)] for _ in range(15)]) for _ in range(400)]
    assert sum(low <= 1 <= high for low, high in intervals) >= 0.94 * 400


def test_five_percent_is_flagged_and_what_differs_between_runs_is_not():
    generator = random.Random(0)

    def verdicts(factor):
        pairs = ((100, 100 * factor * generator.uniform(0.99, 1.01)) for _ in range(100))
        return Counter(change(rounds_of(generator, a), rounds_of(generator, b), comparisons=100) for a, b in pairs)

    assert verdicts(1).keys() <= {Change.SAME, Change.UNDECIDED}
    assert verdicts(1)[Change.SAME] >= 90
    assert verdicts(1.05)[Change.SLOWER] >= 90
    assert verdicts(0.95)[Change.FASTER] >= 90


def test_many_calls_are_no_substitute_for_rounds():
    assert change([[100] * 1000] * 2, [[200] * 1000] * 2) is Change.UNDECIDED
    assert change([], [[200]] * 20) is Change.UNDECIDED


def test_a_tick_of_the_events_is_no_change():
    assert change([[3.0]] * 20, [[3.4]] * 20) is Change.SAME


def test_the_roofline_is_the_slower_ceiling():
    ceilings = Ceilings(bf16_tflops=800, fp8_tflops=1600, gigabytes_per_second=3000)
    assert ceilings.floor(8 * 10**10, 3 * 10**7, is_fp8=False) == (100, "compute")
    assert ceilings.floor(8 * 10**10, 3 * 10**7, is_fp8=True) == (50, "compute")
    assert ceilings.floor(0, 3 * 10**7, is_fp8=True) == (10, "memory")
    assert Ceilings(800, None, 3000).floor(8 * 10**10, 0, is_fp8=True) == (100, "compute")


def work_under(case_id, ids):
    problem = draw_problem(parse_case(case_id), torch.device("cpu"), torch.float8_e4m3fn)
    problem.routes.topk_ids[:] = torch.tensor(ids)
    return Work.of(problem, output_bytes=1000)


def test_work_counts_live_routes_used_experts_and_half_a_byte_for_fp4():
    ids = [[0, 5], [5, -1], [-1, -1]]
    first = work_under("stage1:T=3,E=8,D=128,I=64", ids)
    assert first == Work(2 * 3 * 128 * 128, 2 * (128 + 4) + 2 * 128 * (64 + 4) + 6 * 4 + 1000, True)
    second = work_under("stage2:T=3,E=8,D=64,I=128,bias=1", ids)
    assert second == Work(2 * 3 * 64 * 128, 3 * (128 + 4) + 2 * 64 * (64 + 4 + 4) + 6 * 8 + 1000, True)
    wgrad = work_under("wgrad:T=3,E=8,N=16,K=32,grad_per_route=1", ids)
    assert wgrad == Work(2 * 3 * 16 * 32, 3 * 16 * 2 + 2 * 32 * 2 + 6 * 8 + 1000, False)
