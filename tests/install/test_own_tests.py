"""A user's repository, whose own pytest checks its kernels with `moeverify.as_test`."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import moeverify
from moeverify.compare.changes import compared
from moeverify.ops import parse_case
from moeverify.records.folder import load_run
from moeverify.records.merging import merged
from moeverify.suites import suite_cases

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}

MIXED = """
import sys
import pytest
import moeverify

@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOR_OTHER_TESTS", "1")

def test_unrelated():
    assert "torch" not in sys.modules

def adapter(grad, input, topk_ids, topk_weights, weight_shape):
    import os, plain
    assert "FOR_OTHER_TESTS" not in os.environ
    return plain.sound(grad, input, topk_ids, topk_weights, weight_shape)

ONE = ["wgrad:T=1"]
test_wrong = moeverify.as_test("plain.py:ignores_gates", cases=["wgrad:"])
test_crashes = moeverify.as_test("plain.py:segfaults", cases=ONE)
test_kernel = moeverify.as_test(adapter, cases=["wgrad:T=1", "wgrad:T=2"])
test_refuses = moeverify.as_test("plain:refuses", cases=ONE)
test_invalid = moeverify.as_test("plain.py:runs_out_of_memory", cases=ONE)
test_misspelt = moeverify.as_test("plain.py:suond")
test_no_suite = moeverify.as_test("plain.py:sound", suite="smoky")
test_broken = moeverify.as_test("broken.py:kernel")

class TestInAClass:
    test_it = moeverify.as_test("plain.py:sound", cases=ONE)
"""


def pytest_in(folder, *arguments):
    """The run, and for each test function the outcome and the message of each of its tests."""
    plugins = ("-pno:cacheprovider", "-pmoeverify.plugin", "--junit-xml=junit.xml")
    command = [sys.executable, "-m", "pytest", *plugins, *arguments]
    run = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    tests = {}
    for test in ElementTree.parse(folder / "junit.xml").iter("testcase"):
        ending = next(((it.tag, it.text) for it in test if it.tag != "properties"), ("passed", ""))
        tests.setdefault(test.get("name").partition("[")[0], []).append(ending)
    return run, tests


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(ROOT / "examples" / "own_repository", tmp_path / "example")


def test_the_example_passes_under_xdist_with_a_test_for_each_case(example):
    run, tests = pytest_in(example, "-n", "auto", "--maxprocesses=2")
    assert run.returncode == 0, run.stdout
    assert {outcome for outcome, _ in tests["test_wgrad"]} == {"passed"}
    assert 20 < len(tests["test_wgrad"]) <= len(suite_cases("smoke", "wgrad"))
    assert "wgrad: Untested, because the kernel has no such parameter: grad_per_route" in run.stdout
    assert not (example / "reports").exists()


def test_several_kernels_share_a_session_with_other_tests(tmp_path):
    (folder := tmp_path / "tests").mkdir()
    shutil.copy(ROOT / "tests" / "subjects" / "plain.py", folder)
    (folder / "broken.py").write_text("import absent_library")
    (folder / "test_mixed.py").write_text(MIXED)
    run, tests = pytest_in(tmp_path, "--moe-arch=gfx942")
    assert run.returncode == 1
    assert [outcome for outcome, _ in tests.pop("test_kernel")] == ["passed"] * 2
    expected = {
        "test_unrelated": ("passed", ""),
        "test_it": ("passed", ""),
        "test_wrong": ("failure", "mismatch: ignores_gates on wgrad:T=33"),
        "test_crashes": ("failure", "died of SIGSEGV"),
        "test_refuses": ("failure", "asked for by name: refused with NotImplementedError: no decode"),
        "test_invalid": ("failure", "invalid: runs_out_of_memory"),
        "test_misspelt": ("failure", "Did you mean 'sound'?"),
        "test_no_suite": ("failure", "Did you mean 'smoke'?"),
        "test_broken": ("failure", "No module named 'absent_library'"),
    }
    assert tests.keys() == expected.keys()
    for name, (outcome, words) in expected.items():
        ((found, message),) = tests[name]
        assert (found, words in message) == (outcome, True), message
    *explanation, command = tests["test_wrong"][0][1].splitlines()
    assert "gate" in " ".join(explanation[1:])
    spec = f"{folder / 'plain.py'}:ignores_gates"
    assert shlex.split(command)[-6:] == ["repro", parse_case("wgrad:").id, "--kernel", spec, "--arch", "gfx942"]


def test_the_options_choose_the_cases_of_every_kernel(tmp_path, subject):
    (tmp_path / "test_kernels.py").write_text(
        "import moeverify\n"
        f"test_kernel = moeverify.as_test({subject('plain:sound')!r}, suite='nightly')\n"
        f"test_of_another_op = moeverify.as_test({subject('plain:either_stage')!r}, op='stage1')\n"
    )
    run, _ = pytest_in(tmp_path, "--collect-only", "-q", "--moe-case=wgrad:T=1")
    # With its op, the id would be taken for one of the suites' own if they shared the session.
    fields = parse_case("wgrad:T=1").id.removeprefix("wgrad:")
    tests = [line.partition("::")[2] for line in run.stdout.splitlines() if "::" in line]
    assert tests == [f"test_kernel[{fields}]", "test_of_another_op[unselected]"]


UNJUDGED = """
import moeverify

test_stub = moeverify.as_test("evasive.py:zeros_or_refusal", suite="smoke")
test_for_a_gpu = moeverify.as_test("evasive.py:zeros_or_gpu", cases=["wgrad:T=0", "wgrad:"])
test_empty = moeverify.as_test("plain.py:sound", cases=["wgrad:T=0"])
test_no_cases = moeverify.as_test("evasive.py:pins_every_case_away", suite="bench")
test_generator = moeverify.as_test("plain.py:ignores_gates", cases=(f"wgrad:T={tokens}" for tokens in (2, 3)))
test_partly = moeverify.as_test("plain.py:sound", cases=["wgrad:", "wgrad:T=0", "wgrad:sequence=stream"])
"""


def test_a_kernel_that_is_never_judged_fails_once_unless_it_only_lacks_a_gpu(tmp_path, monkeypatch):
    for name in ("plain.py", "evasive.py"):
        shutil.copy(ROOT / "tests" / "subjects" / name, tmp_path)
    (tmp_path / "test_unjudged.py").write_text(UNJUDGED)
    monkeypatch.setitem(ENVIRONMENT, "TRITON_INTERPRET", "1")
    monkeypatch.setitem(ENVIRONMENT, "CUDA_VISIBLE_DEVICES", "")
    run, tests = pytest_in(tmp_path, "-n2")
    failures = {name: [text for outcome, text in endings if outcome == "failure"] for name, endings in tests.items()}
    assert {name: len(texts) for name, texts in failures.items()} == {
        "test_stub": 1,
        "test_for_a_gpu": 0,
        "test_empty": 1,
        "test_no_cases": 1,
        "test_generator": 2,
        "test_partly": 0,
    }
    assert "nothing was judged but cases whose answer is zero. The main reason: refused" in failures["test_stub"][0]
    assert "zeros_or_gpu: NOT JUDGED: it needs a GPU, and there is none." in run.stdout


@pytest.mark.parametrize(
    ("option", "words"),
    [("--moe-case=dgrad:T=5", "no test checks it"), ("--moe-op=dgrad", "no test checks a kernel"), ("-knone", "fails")],
)
def test_no_selection_is_a_pass_for_a_stub(tmp_path, option, words):
    (tmp_path / "test_stub.py").write_text(
        "import moeverify\n"
        "def zeros(grad, weight_shape):\n    return grad.new_zeros(weight_shape)\n"
        "test_stub = moeverify.as_test(zeros, cases=['wgrad:routing=none', 'wgrad:T=1'])\n"
    )
    [(outcome, message)] = pytest_in(tmp_path, option)[1]["test_stub"]
    assert (outcome, words in message) == ("failure", True), message


def test_an_option_that_would_be_ignored_is_refused(example):
    _, tests = pytest_in(example, "-o", "addopts=--moe-kernel=moe_wgrad")
    ((outcome, message),) = tests["test_wgrad"]
    assert (outcome, "--moe-kernel is for" in message) == ("failure", True)


RECORDED = """
import moeverify

CASES = ["wgrad:T=2", "wgrad:T=3"]
test_sound = moeverify.as_test("plain.py:sound", cases=CASES)
test_wrong = moeverify.as_test("plain.py:ignores_gates", cases=CASES)
test_last = moeverify.as_test("plain.py:floods", cases=CASES)
"""


@pytest.fixture
def recorded(tmp_path):
    shutil.copy(ROOT / "tests" / "subjects" / "plain.py", tmp_path)
    (tmp_path / "test_recorded.py").write_text(RECORDED)
    return tmp_path


def test_the_workers_results_become_one_run_that_can_be_compared(recorded):
    run, _ = pytest_in(recorded, "-n2", "--moe-out=out")
    assert "FAILED: 4 passed, 2 mismatch\n" in run.stdout
    statuses = moeverify.results(recorded / "out").groupby("kernel")["status"].agg(list).to_dict()
    assert statuses == {"sound": ["passed"] * 2, "ignores_gates": ["mismatch"] * 2, "floods": ["passed"] * 2}
    assert "ignores_gates" in (recorded / "out" / "report.html").read_text()
    assert "already holds a run" in pytest_in(recorded, "--moe-out=out")[0].stderr
    pytest_in(recorded, "--moe-out=later", "-k", "not last")
    comparison = compared(load_run(recorded / "out"), load_run(recorded / "later"))
    assert comparison.headline == "INCOMPLETE: 4 compared, 2 still failing, 2 no longer run"


def test_a_run_that_pytest_did_not_complete_says_so(recorded):
    (recorded / "test_a_misspelt.py").write_text('import moeverify\ntest_it = moeverify.as_test("plain.py:suond")')
    pytest_in(recorded, "--maxfail=2", "--moe-out=out")
    assert load_run(recorded / "out").gaps[:2] == ["3 not run", "test_it could not be planned"]


def test_the_shards_of_such_runs_merge_into_a_whole(recorded):
    for shard in (1, 2, 3):
        pytest_in(recorded, f"--moe-shard={shard}/3", f"--moe-out={shard}")
    runs = [load_run(recorded / str(shard)) for shard in (1, 2, 3)]
    assert merged(runs, "").headline == "FAILED: 4 passed, 2 mismatch"
    assert "shard 3/3 is missing" in merged(runs[:2], "").headline


@pytest.mark.parametrize("kernel", [lambda grad: grad, functools.wraps(pytest_in)(lambda grad: grad), 3])
def test_a_function_whose_name_leads_elsewhere_is_refused(kernel):
    with pytest.raises(ValueError, match="cannot find"):
        moeverify.as_test(kernel)


def test_one_id_is_not_taken_for_a_list_of_letters():
    with pytest.raises(ValueError, match="list of case ids"):
        moeverify.as_test("mine.py:wgrad", cases="wgrad:T=1")
