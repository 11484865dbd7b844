import json
from collections import Counter
from contextlib import closing
from dataclasses import asdict, replace

import pytest

from moeverify.compare.changes import compared
from moeverify.outcome import Accuracy
from moeverify.records.build import Build
from moeverify.records.comparison import Comparison
from moeverify.records.folder import RunFolder
from moeverify.records.merging import merged
from moeverify.records.stored import restored
from moeverify.reports.changes import comparison_lines
from moeverify_suites.sensitivity import verdicts


def changes(comparison):
    return Counter(timing.change for timing in comparison.timings)


@pytest.mark.parametrize(
    ("before", "after", "listed_in", "exit_status"),
    [
        ("passed", "mismatch", "new_failures", 1),
        ("unsupported", "crashed", "new_failures", 1),
        ("invalid", "timeout", "new_failures", 1),
        ("mismatch", "crashed", "new_failures", 1),
        ("passed", "unsupported", "now_unsupported", 1),
        ("mismatch", "mismatch", "persisting", 0),
        ("mismatch", "passed", "fixes", 0),
        ("mismatch", "unsupported", "no_longer_run", 2),
        ("passed", "invalid", "no_longer_run", 2),
        ("passed", None, "no_longer_run", 2),
        ("mismatch", None, "no_longer_run", 2),
        ("unsupported", "passed", None, 0),
        ("unsupported", None, None, 0),
        (None, "error", "new_failures", 1),
        (None, "passed", None, 0),
    ],
)
def test_each_change_of_status_is_listed_once(made, before, after, listed_in, exit_status):
    runs = [made.run(made.result(1), *[made.result(2, status)] if status else []) for status in (before, after)]
    comparison = compared(*runs)
    lists = ("new_failures", "persisting", "fixes", "now_unsupported", "no_longer_run")
    found = {name: [row.case for row in rows] for name in lists if (rows := getattr(comparison, name))}
    assert found == ({listed_in: [made.case(2)]} if listed_in else {})
    assert comparison.exit_status == exit_status


def test_a_regression_is_counted_apart_from_cases_that_had_no_verdict_and_comes_first(made):
    base = made.run(made.result(1), made.result(2, "error"), made.result(3, "unsupported"), made.result(9))
    new = made.run(*(made.result(tokens, "mismatch") for tokens in (5, 4, 3, 2, 1)), made.result(9))
    comparison = compared(base, new)
    counts = "1 newly failing, 1 failing in another way, 3 failing with no earlier verdict"
    assert comparison.headline == f"REGRESSED: 4 compared, {counts}"
    earlier = [line.partition(": ")[2] for line in comparison_lines(comparison) if line.startswith("In the earlier")]
    assert earlier == ["1 passed", "1 error", "1 unsupported, 2 not run"]
    unrun = compared(made.run(made.result(9)), new)
    assert (unrun.headline, unrun.exit_status) == ("FAILED: 1 compared, 5 failing with no earlier verdict", 1)


def test_an_old_failure_does_not_hide_another_cause(made):
    base = made.run(made.result(1, "mismatch", "truncation"))
    assert compared(base, made.run(made.result(1, "mismatch", "routes lost"))).exit_status == 1
    assert compared(base, made.run(made.result(1, "mismatch", "routes lost", "truncation"))).exit_status == 0


def test_drawn_cases_are_not_missed_and_are_new_only_with_a_new_cause(made):
    base = made.run(made.result(1), drawn=[made.result(2), made.result(3, "mismatch", "truncation")])
    drawn = [made.result(4, "mismatch", "truncation"), made.result(5, "mismatch", "routes lost")]
    comparison = compared(base, made.run(made.result(1), drawn=drawn))
    assert (comparison.no_longer_run, comparison.gaps) == ([], [])
    assert (comparison.persisting, comparison.new_failures) == (drawn[:1], drawn[1:])


def test_a_renamed_kernel_is_paired_only_where_there_is_no_choice(made):
    def run(*names):
        return merged([made.run(made.result(1, kernel=name)) for name in names], "merge")

    renamed = compared(run("a", "b"), run("a", "c"))
    assert (renamed.shared, renamed.exit_status) == (2, 0)
    assert renamed.remarks == ["c on sm_90 (device) is compared with b on sm_90 (device)."]
    ambiguous = compared(run("a", "b"), run("c", "d"))
    assert ambiguous.gaps == ["2 no longer run", "the runs share no case"]


def test_a_build_does_not_stand_in_for_a_run(made):
    comparison = compared(made.run(made.result(1, "mismatch")), made.run(made.result(1, evidence="compiled")))
    assert (comparison.fixes, comparison.exit_status) == ([], 2)


def test_drift_is_listed_but_is_no_regression(made):
    def run(*shares):
        return made.run(*(made.result(i, accuracy=Accuracy(9, 0, 1, share, 0, 1e-3)) for i, share in enumerate(shares)))

    comparison = compared(run(0.1, 0.1, 0.001, 0.8), run(0.4, 0.11, 0.01, 0.2))
    assert [(d.case, d.what, d.before, d.after) for d in comparison.drifts] == [
        (made.case(0), "RMS / limit", "0.1", "0.4"),
        (made.case(3), "RMS / limit", "0.8", "0.2"),
    ]
    assert comparison.exit_status == 0


def test_resources_are_followed_through_a_change_of_tiles(made):
    product, gather = Build("product", "BLOCK=64", registers=96, spills=0), Build("gather", "ROWS=32", registers=20)
    wider = replace(product, config="BLOCK=128", registers=256, spills=7)
    builds = ([product, gather], [gather, wider, Build("reduce", "N=1")])
    comparison = compared(*(made.run(made.result(1, evidence="compiled", builds=side)) for side in builds))
    assert [(d.what, d.before, d.after) for d in comparison.resources] == [
        ("config of product", "BLOCK=64", "BLOCK=128"),
        ("registers of product", "96", "256"),
        ("spills of product", "0", "7"),
        ("launch of reduce", "none", "N=1"),
    ]


def test_only_what_changed_in_the_environment_is_listed(made):
    new = made.run(made.result(1), machine=made.machine(torch="2.12"), commit="def")
    assert compared(made.run(made.result(1)), new).environment == {"commit": ["abc", "def"], "torch": ["2.11", "2.12"]}


def test_a_time_needs_both_size_and_significance(made):
    base = made.run(*(made.timed(tokens, 200) for tokens in range(5)))
    times = [made.timed(0, 210), made.timed(1, 190), made.timed(2, 202), made.timed(3, 400, rounds=3)]
    comparison = compared(base, made.run(*times, made.timed(4, 206, noise=0.2)))
    found = {timing.case: timing.change for timing in comparison.timings}
    assert [found[made.case(i)] for i in range(5)] == ["slower", "faster", "same", "undecided", "undecided"]
    assert comparison.exit_status == 1


def test_significance_is_corrected_for_the_number_of_shapes(made):
    def verdict(shapes):
        runs = (made.run(*(made.timed(i, time, rounds=6) for i in range(shapes))) for time in (200, 240))
        return set(changes(compared(*runs)))

    assert (verdict(2), verdict(20)) == ({"slower"}, {"undecided"})


def test_a_kernel_is_not_blamed_for_what_slowed_pytorch_as_much(made):
    base = made.run(made.timed(1, 200))
    assert changes(compared(base, made.run(made.timed(1, 220, pytorch=330)))) == {"undecided": 1}
    assert changes(compared(base, made.run(made.timed(1, 260, pytorch=330)))) == {"slower": 1}


@pytest.mark.parametrize(
    ("machine", "fields", "why"),
    [
        ({"name": "another card"}, {}, "hardware"),
        ({"compute_units": 66}, {}, "hardware"),
        ({}, {"arch": "sm_100"}, "hardware"),
        ({}, {"formats": "gfx942"}, "formats"),
        ({}, {"method": "eager"}, "methods"),
    ],
)
def test_unlike_times_are_never_compared(made, machine, fields, why):
    new = made.run(made.timed(1, 900, **fields), machine=made.machine(**machine))
    comparison = compared(made.run(made.timed(1, 200)), new)
    assert (comparison.timings, comparison.shared, comparison.exit_status) == ([], 1, 0)
    assert f"Times not compared, because the {why}" in "\n".join(comparison_lines(comparison))


def test_the_sensitivity_check_tells_met_targets_from_missed_ones(made):
    def timings(factor, shapes=100, microseconds=200):
        runs = (made.run(*(made.timed(i, microseconds * f, rounds=16) for i in range(shapes))) for f in (1, factor))
        return compared(*runs).timings

    same, slower = timings(1), timings(1.05, 20)
    assert [is_met for is_met, _ in verdicts(same, slower)] == [True, True]
    assert [is_met for is_met, _ in verdicts([*same, slower[0]], [*slower, *same[:3]])] == [False, False]
    assert [is_met for is_met, _ in verdicts(same[:99], timings(1.05, 2, 50))] == [False, False]


def test_the_command_keeps_text_as_text_and_does_not_import_torch(made, moeverify):
    base = made.run(made.result(1), made.result(2, "error"), made.timed(3, 200))
    new = made.run(made.result(1, "error", message="\x1b[2Jwiped"), made.result(2), made.timed(3, 300))
    for name, run in (("base", base), ("new", new)):
        with closing(RunFolder(moeverify.folder / name)) as folder:
            folder.save(run)
    done = moeverify("compare", "base", "new", PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 1
    assert done.stdout.startswith("Newly failing (1)")
    assert done.stdout.endswith("REGRESSED: 3 compared, 1 newly failing, 1 fixed, 1 slower\n")
    assert r"\x1b[2Jwiped" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"torch", "triton", "typer"} == {"typer"}
    stored = json.loads(moeverify("compare", "base", "new", "--json").stdout)
    assert asdict(restored(Comparison, stored)) == asdict(compared(base, new))
    absent = moeverify("compare", "base", "nwe")
    assert (absent.returncode, "nwe is not a run folder" in absent.stderr) == (2, True)
