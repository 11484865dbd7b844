"""Who takes part in a search and who wins it, on made-up results."""

import random

import pytest

from moeverify.bench.timer import Entrant
from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.ops.wgrad import WgradCase
from moeverify.outcome import Status
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Gpu
from moeverify.records.result import Result
from moeverify.records.rounds import typical
from moeverify.records.timing import Timing
from moeverify.tune.contest import Contest, boundary_cases
from moeverify.tune.entrants import ContestMaker, Search, distinct_shapes
from moeverify.tune.journal import Journal
from moeverify.tune.steps import CHECK, FINAL, HEAT, TuningStep
from moeverify.tune.summary import candidate_rows, closing_lines, exit_status
from moeverify.tune.table import entry_for

SHAPE = parse_case("wgrad:T=256,N=96")
GPU = Gpu("card", "gfx950", 1 << 36, 256, "id", "0")


def entrant(config):
    return Entrant("k", SHAPE.id, config)


def result_of(who, status, timing=None):
    return Result(who.case_id, "wgrad", "k", "gfx950", "gfx950", "device", status, "why", timing=timing)


def play(times, status=lambda config, case, kind: Status.PASSED, noise=0.003):
    """The config "old" is the incumbent, and None the default. Returns the standing, and each batch of steps."""
    incumbent, default = (entrant(config) if config in times else None for config in ("old", None))
    contest = Contest(SHAPE, KernelInfo("k"), list(map(entrant, times)), 4, incumbent=incumbent, default=default)
    done, batches, generator = {}, [], random.Random(0)

    def perform(who, kind):
        found = status(who.config, parse_case(who.case_id), kind)
        if kind == CHECK or found is not Status.PASSED:
            return result_of(who, found)
        rounds = [[times[who.config] * generator.lognormvariate(0, noise)] for _ in range(15)]
        return result_of(who, found, Timing(typical(rounds), 0, "", None, rounds=rounds))

    while pending := contest.standing(done).pending:
        batches.append(pending)
        done |= {step: [perform(who, step.kind) for who in step.entrants] for step in pending}
    return contest.standing(done), batches


@pytest.mark.parametrize(
    ("times", "noise", "winner"),
    [
        ({"old": 100, "new": 90}, 0.003, "new"),
        ({"old": 100, "new": 99}, 0.003, "old"),
        ({"old": 100, "new": 90}, 0.5, "old"),
        ({"old": 100, "new": 110}, 0.003, "old"),
        ({None: 99, "new": 100}, 0.003, "new"),
        ({None: 80, "old": 100, "new": 90}, 0.003, None),
    ],
)
def test_only_a_significant_gain_unseats(times, noise, winner):
    assert play(times, noise=noise)[0].winner == entrant(winner)


def test_a_wrong_incumbent_loses_to_a_slower_challenger():
    standing, _ = play({"old": 50, "new": 90}, lambda config, *_: Status.MISMATCH if config == "old" else Status.PASSED)
    assert standing.winner == entrant("new")


def test_heats_thin_a_large_field_and_the_incumbent_is_always_in_the_final():
    standing, (checks, heats, [final], boundaries) = play({"old": 900, **{str(t): t for t in range(500, 100, -20)}})
    assert (len(checks), {step.kind for step in heats}, len(heats)) == (21, {HEAT}, 5)
    assert final == TuningStep(FINAL, tuple(map(entrant, ("old", "120", "140", "160"))))
    assert {step.entrants[0].config for step in boundaries} == {standing.winner.config} == {"120"}
    assert all(row["us"] for row in candidate_rows([standing]))


def test_a_shared_boundary_fault_is_found_in_one_pass():
    def status(config, case, kind):
        return Status.MISMATCH if case.T == 17 and config != "400" else Status.PASSED

    standing, batches = play({str(time): time for time in range(100, 500, 20)}, status)
    assert standing.winner == entrant("400")
    assert len(batches) == 7
    row = candidate_rows([standing])[3]
    assert (row["us"], row["error_ratio"], row["step"], parse_case(row["case"]).T) == ("inf", "1.0", "boundary", 17)


@pytest.mark.parametrize("step", [CHECK, HEAT, FINAL])
@pytest.mark.parametrize(("status", "exits"), [(Status.CRASHED, 1), (Status.INVALID, 2), (Status.UNSUPPORTED, 2)])
def test_the_default_does_not_hide_that_every_candidate_failed(step, status, exits):
    times = {None: 50, **{str(time): time for time in range(100, 200, 10)}}
    standing, _ = play(times, lambda config, case, kind: status if config and kind == step else Status.PASSED)
    assert (standing.winner, exit_status([standing])) == (None, exits)
    assert "\nFailed shapes (1)" in closing_lines([standing], {})
    assert [row["us"] for row in candidate_rows([standing]) if row["config"]] == ["inf"] * 10


def test_boundaries_keep_the_options_and_reach_both_ends_of_the_entry():
    shape = parse_case("stage1:T=200,E=8,D=512,I=256,activation=swiglu,bias=1,inter_dim_pad=64,block_size_m=128")
    cases = boundary_cases(shape)
    assert {(case.activation, case.bias, case.block_size_m) for case in cases} == {("swiglu", True, 128)}
    assert {case.T for case in cases if (case.D, case.I) == (512, 256)} == {101, 199, 256}
    assert {case.I for case in cases} >= {96, 288}
    assert {case.T for case in cases if (case.D, case.I) == (256, 256)} >= {0, 127, 129}


def test_shapes_that_share_an_entry_are_tuned_once():
    cases = [SHAPE.but(T=200), SHAPE.but(T=250), SHAPE.but(T=250, routing="skewed"), SHAPE.but(T=257)]
    assert distinct_shapes(cases) == [cases[1], cases[3]]


@pytest.fixture
def contests(fake_checker, subject):
    def contests(name, entries=(), **more):
        kernel = fake_checker.describe(name if "/" in name else subject(name))
        return ContestMaker(Search([SHAPE], **more), fake_checker, GPU, entries).contests({"wgrad": kernel})

    return contests


def test_variants_are_searched_apart_from_the_shape_as_it_stands(contests, subject, monkeypatch):
    variants = [SHAPE.but(block_size_m=block) for block in (16, 128)]
    monkeypatch.setattr(WgradCase, "tuning_variants", lambda case, parameters: variants, raising=False)
    entry = entry_for(subject("timed:hopeless"), GPU, variants[1], ["block_size_m"], '{"us": 7}')
    plain, varied = contests("timed:hopeless", [entry])
    assert (plain.searched, plain.incumbent, len(plain.candidates)) == ((), None, 3)
    assert (varied.searched, varied.default, len(varied.candidates)) == (("block_size_m",), None, 5)
    assert (varied.incumbent.case_id, varied.incumbent.config) == (variants[1].id, '{"us": 7}')
    [without_configs] = contests("timed:quick")
    assert [found.case_id for found in without_configs.candidates] == [case.id for case in variants]
    with pytest.raises(UsageError, match="nothing to tune: quick offers no"):
        contests("timed:quick", with_variants=False)


def test_declared_configs_are_a_search_space_too(contests):
    [contest] = contests("timed:with_configs")
    assert [found.config for found in contest.candidates] == ['{"us": 450}', '"configs[1]"', '{"us": 250}']


def test_a_kernel_that_cannot_list_its_candidates_fails_its_shapes(contests, tmp_path):
    (tmp_path / "broken.py").write_text("import a_build_that_failed\n")
    for name, cause in (("timed:unlisted", "ZeroDivisionError"), (f"{tmp_path}/broken.py:k", "failed to load")):
        standings = [contest.standing({}) for contest in contests(name)]
        [row] = candidate_rows(standings)
        assert (exit_status(standings), row["status"], row["us"]) == (1, "error", "inf")
        assert cause in row["cause"]
    with pytest.raises(UsageError, match="which JSON cannot hold"):
        contests("timed:unwritable")
    with pytest.raises(UsageError, match="no parameter `config`"):
        contests("timed:quick", configs=["1"])


def test_a_journal_resumes_only_the_same_tuning_and_only_whole_verdicts(tmp_path):
    steps = [TuningStep(CHECK, (entrant(str(number)),)) for number in range(3)]
    journal = Journal(tmp_path, False, {"cases": 1})
    for step, status in zip(steps, (Status.CRASHED, Status.INVALID, Status.PASSED), strict=True):
        journal.add(step, [result_of(step.entrants[0], status)])
    journal.close()
    path = tmp_path / "steps.jsonl"
    path.write_text(path.read_text()[:-20])
    for resume, setting, cause in ((False, 1, "already holds a tuning"), (True, 2, "had other cases")):
        with pytest.raises(UsageError, match=cause):
            Journal(tmp_path, resume, {"cases": setting})
    resumed = Journal(tmp_path, True, {"cases": 1})
    resumed.close()
    assert resumed.done == {steps[0]: journal.done[steps[0]]}
    path.write_text(f"{{\n{path.read_text()}")
    with pytest.raises(UsageError, match="line 1, is damaged"):
        Journal(tmp_path, True, {"cases": 1})
