import os
import random
import re
import shlex
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import pytest

from moeverify.child.target import Conditions
from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.result import Result
from moeverify.runner.checker import Checker
from moeverify.runner.replay import Replay
from moeverify.shrink.search import CaseSearch
from moeverify.shrink.shrink import Shrunk, first_failure, shrink
from moeverify.shrink.trials import Rate
from moeverify_suites.scorecard import SPECIMENS


@pytest.fixture
def shrunk(machine, subject):
    """On a CPU unless asked, because a GPU takes seconds for each of the many fresh processes."""
    cpu = replace(machine, gpus=[])

    def shrunk(name, case_id, after=(), timeout=None, seconds=600, machine=cpu):
        conditions = Conditions(timeout=timeout)
        with closing(Checker(machine, conditions)) as checker:
            case, earlier = parse_case(case_id), list(map(parse_case, after))
            replay = Replay(checker, machine, conditions, checker.describe(subject(name)), case, earlier)
            first, runs = first_failure(replay, 600)
            found = Shrunk(first, case, earlier, first)
            shrink(replay, found, runs, seconds, lambda case: None)
        return found

    return shrunk


@pytest.mark.parametrize(
    ("fails", "smallest"),
    [
        (lambda case: case.T > 1024, "T=1025,E=1,N=1,K=1"),
        (lambda case: case.E > 256 and case.K % 64, "T=0,E=257,top_k=1,N=1,K=1"),
        (lambda case: case.T * case.top_k > 40 and case.top_k > 5, "T=7,E=6,top_k=6,N=1,K=1"),
        (
            lambda case: case.T and case.K > 128 and case.K % 128 and case.dtype == "fp16",
            "T=1,E=1,N=1,K=129,dtype=fp16",
        ),
        (lambda case: case.T and case.layout == "odd" and case.strided in ("all", "input"), None),
    ],
)
def test_the_search_finds_where_a_fault_begins(fails, smallest):
    start = parse_case("wgrad:T=8192,E=384,top_k=6,N=7168,K=2050,dtype=fp16,routing=skewed,layout=odd,seed=5")
    search = CaseSearch(start, fails, lambda case: None)
    search.run()
    assert search.best == parse_case(f"wgrad:{smallest or 'T=1,E=1,N=1,K=1,layout=odd,strided=input'},data=exact")


def test_it_says_which_fields_matter(shrunk, machine):
    start = "wgrad:T=150,E=21,top_k=6,K=161,routing=skewed,layout=odd"
    found = shrunk("conditional:drops_tail_of_later_slots", start, machine=machine)
    assert found.case == parse_case(f"wgrad:T=1,E=2,top_k=2,N={found.case.N},K=65,data=exact")
    # It fails at K = 1 too, but an output of nothing but zeros would not show why.
    assert found.result.cause == "K tail dropped"
    assert set(found.conditions) == {"top_k > 1", "K is not a multiple of 64"}


def test_the_shrunk_case_is_wide_enough_to_show_its_cause_alone(shrunk, check, machine):
    spec = SPECIMENS["stage2_reads_fp8_subnormals_as_zero"].spec
    found = shrunk(spec, "stage2:data=exact", machine=machine)
    assert (found.case.T, 1 < found.case.D <= 32) == (1, True)
    assert check(spec, found.case.id).cause == "special values"


def test_a_crash_stays_a_crash(shrunk):
    found = shrunk("conditional:crashes_from_five_tokens", "wgrad:T=150")
    assert (found.case.T, found.result.status, found.conditions) == (5, "crashed", ["T > 4"])


def test_a_hang_shrinks(shrunk):
    found = shrunk("conditional:hangs_on_fp16", "wgrad:T=1,E=1,N=1,K=3,data=exact,dtype=fp16", timeout=2, seconds=12)
    assert (found.case.K, found.case.dtype, found.result.status) == (1, "fp16", "timeout")


def test_earlier_cases_are_kept_if_the_failure_needs_them(shrunk):
    found = shrunk("plain:remembers_its_first_shape", "wgrad:E=3,data=exact", after=["wgrad:E=5", "wgrad:E=6"])
    assert (found.case.E, found.after) == (1, [parse_case("wgrad:E=5")])
    assert "--after" in found.result.repro


def test_a_failure_that_needs_a_fresh_process_gets_one_for_each_trial(shrunk):
    found = shrunk("conditional:fails_when_cold", "wgrad:T=9,E=1,N=1,K=1")
    assert (found.case.T, found.conditions, found.rate.failures) == (3, ["T > 2"], found.rate.runs)


def test_out_of_time_it_keeps_a_case_that_fails(shrunk):
    found = shrunk("conditional:is_slow_and_wrong", "wgrad:T=150", seconds=1)
    assert not found.is_complete
    assert found.result.status == "mismatch"


@pytest.mark.parametrize(("failures", "runs", "tries"), [(4, 4, 1), (1, 2, 5), (1, 4, 11), (1, 20, 20)])
def test_a_pass_is_believed_once_a_flaky_failure_would_have_shown(failures, runs, tries):
    assert Rate(failures, runs).tries == tries


@pytest.mark.parametrize("is_interpreted", [True, False])
@pytest.mark.parametrize("chance", [0.3, 0.6])
def test_luck_is_not_taken_for_a_condition(is_interpreted, chance):
    """The stand-in's failures depend on top_k and on chance alone."""

    def replay_case(kernel, case, *_):
        fails = case.top_k > 1 and luck.random() < chance
        return Result(case.id, "wgrad", "k", "a", "a", "device", Status.ERROR if fails else Status.PASSED)

    target = Mock(is_interpreted=is_interpreted)
    checker = Mock(replay=replay_case, is_blind=lambda *_: False, usual_seconds=lambda _: 120, target=target)
    case = parse_case("wgrad:T=150,E=21,top_k=2")
    first = Result(case.id, "wgrad", "k", "a", "a", "device", Status.ERROR)
    for seed in range(25):
        luck, found = random.Random(seed), Shrunk(first, case, [], first)
        shrink(Replay(checker, None, Conditions(), None, case, []), found, 1, 600, lambda case: None)
        assert (found.conditions, found.rate.failures < found.rate.runs) == (["top_k > 1"], True), seed


def test_a_flaky_failure_is_retried_and_its_rate_reported(moeverify, subject):
    kernel = subject("conditional:is_flaky")
    run = moeverify("shrink", "wgrad:T=150,E=21", "--kernel", kernel, "--budget", 300, "--interpret")
    rate = re.search(r"It is flaky: it failed (\d+) of (\d+) runs", run.stdout)
    assert 0 < int(rate[1]) < int(rate[2])
    assert parse_case(run.stdout.splitlines()[-1]).T <= 8
    assert "only when" not in run.stdout


def test_ctrl_c_keeps_the_best_so_far(moeverify, subject):
    command = [*moeverify.program, "shrink", "wgrad:T=150", "--kernel", subject("conditional:is_slow_and_wrong")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        progress = next(line for line in process.stderr if line.startswith("fails alike"))
        process.send_signal(signal.SIGINT)
        output = process.stdout.read()
    assert "Interrupted after" in output
    assert parse_case(output.splitlines()[-1]).T <= parse_case(progress.split()[-1]).T < 150
    assert process.returncode == 1


def test_a_saved_case_is_in_later_runs_and_its_pytest_command_fails(moeverify, subject):
    kernel = subject("plain:ignores_gates")
    run = moeverify("shrink", "wgrad:", "--kernel", kernel, "--save", "--interpret")
    smallest = run.stdout.splitlines()[-1]
    assert "cause: gates ignored" in run.stdout
    assert smallest in moeverify("list", "--suite", "smoke").stdout.splitlines()
    printed = next(shlex.split(line)[2:] for line in run.stdout.splitlines() if "$ pytest" in line)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "pytest", "-p", "moeverify.plugin", *printed]
    tested = subprocess.run(command, cwd=moeverify.folder, env=environment, capture_output=True, text=True)
    assert " 1 failed in " in tested.stdout


def test_the_tokens_are_lowered_again_before_a_small_output_can_hide_the_fault():
    def fails(case):
        routes_of_an_expert = case.T if case.E == 1 else case.T - 10
        return routes_of_an_expert > 96 and (case.N * case.K > 4 or case.T == 107)

    search = CaseSearch(parse_case("wgrad:T=150"), fails, lambda case: None)
    search.run()
    assert (search.best.T, search.best.E) == (97, 1)
