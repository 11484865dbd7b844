"""What a run says of the lines that it never reached, and of a failure that fits no known fault."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from moeverify.child.target import Conditions
from moeverify.ops import parse_case
from moeverify.reports.branches import never_reached
from moeverify.runner.checker import Checker
from moeverify_suites.scorecard import SPECIMENS

TRITON = "dispatching:in_a_device_function"
SOURCE = (Path(__file__).parents[1] / "subjects" / "dispatching.py").read_text().splitlines()


def marked(words):
    (line,) = (number for number, text in enumerate(SOURCE, 1) if text.endswith(f"# marked: {words}"))
    return line


@pytest.fixture
def fresh_checker(machine):
    def fresh_checker(**conditions):
        return closing(Checker(replace(machine, gpus=[]), Conditions(**conditions)))

    return fresh_checker


@pytest.mark.parametrize(
    ("simulate", "missed"),
    [(False, ["in a device function", "never on finite values"]), (True, ["in a device function"])],
)
def test_triton_lines_are_followed_exactly_or_as_far_as_the_arguments_tell(fresh_checker, check, simulate, missed):
    with fresh_checker(simulate=simulate) as checker:
        results = [check(TRITON, f"dgrad:T={tokens}", using=checker) for tokens in (9, 90)]
    lines = [branch.point for branch in never_reached(results) if branch.function in ("_copy", "_factor")]
    assert lines == list(map(marked, missed))
    assert "`IS_TALL` is true" in [branch.when for branch in never_reached(results[:1])]


def test_a_condition_that_is_never_false_is_reported(fresh_checker, check):
    with fresh_checker() as checker:
        (branch,) = never_reached([check("dispatching:in_a_window", "dgrad:T=705", using=checker)])
    assert (
        str(branch)
        == f"dispatching.py:{marked('in a window') - 1} in in_a_window, when `700 < len(grad) <= 710` is false"
    )


def test_a_pass_says_what_it_never_reached_and_a_failure_what_only_it_reached(moeverify, subject):
    arguments = [
        "run",
        "--kernel",
        subject("dispatching:in_a_window"),
        "-n1",
        *(f"--case=dgrad:T={T}" for T in range(1, 10)),
    ]
    place = f"dispatching.py:{marked('in a window')}"
    passed, failed = moeverify(*arguments, "--out=passed"), moeverify(*arguments, "--case=dgrad:T=705", "--out=failed")
    assert (passed.returncode, f"    {place} in in_a_window, when" in passed.stdout) == (0, True)
    assert f"none of the 9 cases that passed, ran {place}" in failed.stdout
    assert "no case reached" not in failed.stdout
    for name in ("report.html", "report.md"):
        assert all(words in (moeverify.folder / "passed" / name).read_text() for words in ("Never reached", place))
        assert f"passed, ran {place}" in (moeverify.folder / "failed" / name).read_text()


@pytest.mark.parametrize(
    ("name", "fact"),
    [
        ("loses_a_stretch", "n 20 to 26 are left out"),
        ("doubles_a_slot", "slot 1 is counted twice"),
        ("takes_the_next_tokens_gates", " times"),
        ("misplaces_a_token", "token 7 holds the answer for token 19"),
    ],
)
def test_what_is_lost_doubled_or_misplaced_is_shown(check, name, fact):
    result = check(f"dispatching:{name}", "dgrad:top_k=3,data=rounding")
    assert (result.cause, fact in result.message) == (None, True)


def test_a_group_whose_smallest_case_proves_nothing_shows_what_a_larger_one_does(moeverify, subject):
    cases = [f"--case=dgrad:top_k=3,K={width},data=rounding" for width in (1, 64)]
    done = moeverify("run", "--kernel", subject("dispatching:takes_the_next_tokens_gates"), "-n1", *cases, "--out=out")
    for text in (done.stdout, (moeverify.folder / "out" / "report.html").read_text()):
        assert any("On dgrad:" in line and "K=64" in line and " times" in line for line in text.splitlines())


def test_noise_gets_a_place_and_nothing_more(check):
    facts = check("dispatching:adds_noise_to_a_tile", "dgrad:data=rounding").explanation.facts
    assert facts == ["the errors lie in k 32-47 (16 of 64); tile 2 of width 16"]


def test_the_line_that_stored_a_wrong_element_is_named(check, cpu_checker):
    result = check("dispatching:stores_noise", "dgrad:data=rounding", using=cpu_checker)
    assert f"stored at dispatching.py:{marked('stores noise')} in _spoil, by program (1, 0, 0)" in result.message


def test_an_output_of_zeros_gets_no_cause(check):
    result = check("dispatching:returns_zeros", "dgrad:layout=offset,data=exact")
    assert (result.cause, result.explanation.facts[-1]) == (None, "every wrong element is zero")


def test_a_strided_vector_does_not_stop_an_explanation(checker):
    kernel = checker.describe(SPECIMENS["router_biases_its_gates"].spec)
    result = checker.check(kernel, parse_case("router:bias=1,layout=stepped"))
    assert "wrong bias" in result.explanation.fits
    assert not result.notes
