"""The fuzzer's sizes span their range, and it keeps the cases that reach new code."""

from dataclasses import replace
from random import Random

from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.result import Result
from moeverify.runner.fuzzing import Corpus


def test_sizes_are_drawn_on_a_log_scale():
    random, corpus = Random(0), Corpus([])
    cases = [corpus.varied(parse_case("dgrad:"), random, 150) for _ in range(1500)]
    assert {case.T.bit_length() for case in cases} >= set(range(1, 16))
    assert {(128, 8), (256, 8)} <= {(case.E, case.top_k) for case in cases}
    assert max(case.cost().steps for case in cases) <= 8 * 150


def test_only_what_reaches_new_code_is_kept_and_then_varied():
    corpus, result = Corpus([]), Result("", "dgrad", "k", "gfx950", "gfx950", "interpreted", Status.PASSED)
    for width, points, tile in ((77, [3], 16), (78, [3], 16), (79, [3, -9], 16), (80, [3], 512)):
        found = replace(result, taken={"k.py": points}, launches=[f"k(N={width}, BLOCK={tile})"])
        corpus.add(parse_case(f"dgrad:N={width}"), found)
    assert [case.N for case in corpus.cases] == [77, 79, 80]
    random = Random(0)
    assert {corpus.varied(parse_case("dgrad:"), random, 150).N for _ in range(100)} >= {77, 79, 80}
