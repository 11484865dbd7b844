"""Of a kernel that declares `prepare`, only the launch is timed, and only if the work is in it."""

import pytest

from moeverify.bench.benchmark import Benchmark
from moeverify.bench.timer import Pace
from moeverify.ops import parse_case

PACE = Pace(0.002, stopwatch="fake_device:FakeStopwatch")


@pytest.fixture
def bench(fake_checker, subject):
    def result(name, case_id="wgrad:data=exact", checker=fake_checker, pace=PACE):
        case = parse_case(case_id)
        [found] = Benchmark({case.op: {name: checker.describe(subject(f"prepared:{name}"))}}, pace).results(
            checker, case
        )
        return found

    return result


def test_only_the_launch_is_timed_and_the_result_says_so(bench):
    result = bench("sound")
    assert result.status == "passed", result.message
    assert (result.timing.config, result.timing.microseconds) == ("150", pytest.approx(200, rel=0.01))
    assert (result.timing.is_launch_only, result.timing.method) == (True, "graph")
    assert [note.startswith("Only its launch was timed") for note in result.notes] == [True]


def test_a_wrapper_that_inherits_the_declaration_is_timed_whole(bench):
    result = bench("wrapped")
    assert result.timing.microseconds == pytest.approx(2200, rel=0.01)
    assert (result.timing.is_launch_only, result.notes) == (False, [])


def test_a_case_with_nothing_to_compute_is_no_fault_of_the_launch(bench):
    result = bench("sound", "wgrad:routing=none")
    assert result.status == "passed", result.message


def test_a_launch_that_only_copies_gets_no_time(bench):
    result = bench("copies_what_was_prepared")
    assert (result.status, result.timing) == ("error", None)
    assert "the work is not in the launch" in result.message


@pytest.mark.gpu
def test_on_a_gpu_a_prepared_launch_replays_as_a_graph(bench, checker):
    result = bench("refuses_dropped_routes", "reduce:T=512,D=1024", checker, Pace(0.1))
    assert result.status == "passed", result.message
    assert (result.timing.method, result.timing.is_launch_only) == ("graph", True)


@pytest.mark.gpu
@pytest.mark.parametrize("sequence", ["repeat", "stream", "graph"])
def test_on_a_gpu_refusing_dropped_routes_hinders_no_sequence(check, sequence):
    name = "prepared:refuses_dropped_routes"
    result = check(name, f"reduce:sequence={sequence}")
    assert (result.status, result.notes) == ("passed", [])
    assert "none can be dropped" in check(name, f"reduce:routing=dropped,sequence={sequence}").message
