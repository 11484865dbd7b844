"""The command line, end to end."""

import json
import re
import shlex
import subprocess
from xml.etree import ElementTree

import pytest

from moeverify.machine.leases import pinning

CASES = [
    f"wgrad:T={tokens},E=4,top_k=2,N=16,K=16,dtype=bf16,routing=uniform,data=normal,seed=0,gen=1"
    for tokens in (2, 1, 3)
]
CASE_OPTIONS = [word for case in CASES for word in ("--case", case)]
NO_GPU = pinning(None)


@pytest.mark.parametrize(
    ("name", "statuses"),
    [
        ("ignores_gates", ["mismatch"] * 3),
        pytest.param("reads_padding", ["mismatch"] * 3, marks=pytest.mark.long),
        ("segfaults", ["passed", "crashed", "passed"]),
        pytest.param("hangs", ["passed", "timeout", "passed"], marks=pytest.mark.long),
    ],
)
def test_a_faulty_kernel_exits_1_and_no_case_goes_missing(moeverify, subject, name, statuses):
    run = moeverify(
        "run", "--kernel", subject(f"plain:{name}"), *CASE_OPTIONS, "--timeout", 10, "-n", 2, "--out", "out"
    )
    assert run.returncode == 1
    results = moeverify.results()
    assert [(row["case"], row["status"]) for row in results] == list(zip(CASES, statuses, strict=True))
    assert {row["kernel"] for row in results} == {name}
    assert results[1]["repro"] in run.stdout.partition("Failed shapes")[2]
    again = subprocess.run(shlex.split(results[1]["repro"]), capture_output=True, text=True)
    assert again.returncode == 1
    assert f"{statuses[1]}: {name} on {CASES[1]}" in again.stdout


def test_a_pass_by_the_built_in_kernels_is_not_taken_for_the_users(moeverify, subject):
    assert "Built into moeverify: moe_wgrad." in moeverify("run", "--case", CASES[0]).stdout
    own = moeverify("run", "--case", CASES[0], "--kernel", subject("plain:segfaults"))
    assert (own.returncode, "Built into" in own.stdout) == (0, False)


def test_a_failure_that_needs_an_earlier_call_reproduces_too(moeverify, subject):
    kernel = ("--kernel", subject("plain:remembers_its_first_shape"))
    moeverify("run", *kernel, "--case=wgrad:E=8", "--case=wgrad:E=4", "-n", 1, "--out", "out")
    first, second = moeverify.results()
    assert "It passes alone" in second["message"]
    assert second["repro"].endswith(f"--after {first['case']}")
    assert subprocess.run(shlex.split(second["repro"]), capture_output=True).returncode == 1


def test_resume_refuses_an_edited_kernel(moeverify):
    arguments = ("run", "--kernel=mine.py:kernel", "--case=wgrad:T=1", "--out=out", "--resume")
    for fill, status in ((0, 1), (1, 2)):
        source = f"def kernel(grad, weight_shape): return grad.new_full(weight_shape, {fill})"
        (moeverify.folder / "mine.py").write_text(source)
        assert moeverify(*arguments).returncode == status


def test_a_suite_runs_what_list_prints_and_writes_the_whole_folder(moeverify, subject):
    selection = ("--suite", "smoke", "--kernel", subject("plain:names_no_gates"))
    run = moeverify("run", *selection, "--arch", "gfx942", "-n", 2, "--out", "out", **NO_GPU)
    assert run.returncode == 0
    results, out = moeverify.results(), moeverify.folder / "out"
    assert [row["case"] for row in results] == moeverify("list", *selection).stdout.split()
    assert {(row["arch"], row["evidence"], row["timing"]) for row in results} == {("gfx942", "interpreted", None)}
    header = json.loads((out / "run.json").read_text())
    assert {"format_version", "command", "hardware", "versions", "commit"} <= set(header)
    assert len(ElementTree.parse(out / "junit.xml").findall(".//testcase")) == len(results)
    for text in (run.stdout, (out / "report.html").read_text(), (out / "report.md").read_text().replace("\\", "")):
        assert "takes no gates" in text
        assert "has no such parameter: grad_per_route, input_per_route" in text
        assert "not on a GPU" in text


def test_a_failed_import_fails_once(moeverify):
    (moeverify.folder / "broken.py").write_text("raise ImportError('libmoe.so: undefined symbol: foo')")
    assert moeverify("run", "--kernel", "broken:kernel", *CASE_OPTIONS, "-n", 1, "--out", "out").returncode == 1
    assert [(row["status"], "undefined symbol" in row["message"]) for row in moeverify.results()] == [("error", True)]


def test_no_verdict_is_not_a_pass(moeverify, subject):
    kernel = ("--kernel", subject("plain:refuses"))
    run = moeverify("run", *kernel, "--case", CASES[1])
    assert (run.returncode, "nothing was judged" in run.stdout) == (2, True)
    assert moeverify("repro", CASES[1], *kernel).returncode == 125
    assert moeverify("repro", CASES[0], *kernel).returncode == 0


def test_x_stops_and_resume_completes_without_overwriting(moeverify, subject):
    arguments = ("run", "--kernel", subject("plain:raises"), *CASE_OPTIONS, "-n", 1, "--out", "out")
    assert "1 not run" in moeverify(*arguments, "-x").stdout
    before = moeverify.results()
    assert "already holds a run" in moeverify(*arguments).stderr
    assert "had other cases" in moeverify(*arguments, "--resume", "--case", "wgrad:").stderr
    with (moeverify.folder / "out" / "results.jsonl").open("a") as file:
        file.write('{"case": "torn')
    assert moeverify(*arguments, "--resume").returncode == 1
    assert moeverify.results()[:2] == before
    assert [row["case"] for row in moeverify.results()] == CASES


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run --op wgard", "Did you mean 'wgrad'"),
        ("run --suite smok", "Did you mean 'smoke'"),
        ("run --arch gfx95", "Did you mean 'gfx950'"),
        ("run --shard 0/2", "from 1 to N"),
        ("run --timeout 0", "positive"),
        ("run -n many", "a number or auto"),
        ("run --op stage1 --case wgrad:", "not a case of --op stage1"),
        ("run --shapes absent.csv", "cannot read absent.csv"),
        ("run --no-such-flag", "No such option"),
        ("bench", "needs a GPU"),
        ("tune", "needs a GPU"),
        ("calibrate", "needs a GPU"),
    ],
)
def test_a_usage_error_exits_2_with_its_cause(moeverify, arguments, cause):
    run = moeverify(*arguments.split(), **NO_GPU)
    assert (run.returncode, cause in run.stderr, "Traceback" in run.stderr) == (2, True, False)
    assert list(moeverify.folder.iterdir()) == []


def test_the_op_is_asked_for_when_the_signature_does_not_tell(moeverify, subject):
    assert (
        "whether either_stage is stage1 or stage2" in moeverify("run", "--kernel", subject("plain:either_stage")).stderr
    )


def test_list_is_the_same_everywhere_and_imports_no_torch(moeverify):
    first = moeverify("list", PYTHONHASHSEED="1", PYTHONPROFILEIMPORTTIME="1")
    assert first.stdout == moeverify("list", PYTHONHASHSEED="2", **NO_GPU).stdout != ""
    assert "moeverify.cases" in first.stderr
    assert " torch" not in first.stderr


def test_doctor_tries_the_kernel(moeverify, subject):
    assert moeverify("doctor").returncode == 0
    run = moeverify("doctor", "--kernel", subject("plain:ignores_gates"))
    assert (run.returncode, "PROBLEM ignores_gates on the default case: mismatch" in run.stdout) == (2, True)


def test_fuzz_keeps_one_case_for_a_failure(moeverify, subject):
    (moeverify.folder / "odd.py").write_text("def kernel(grad, input):\n    raise ValueError(f'width {grad.shape[1]}')")
    run = moeverify("fuzz", "--minutes", 0.2, "--kernel", "odd.py:kernel", "-n", 1, "--seed", 5, "--out", "out")
    assert run.returncode == 1
    assert [row["status"] for row in moeverify.results()] == ["error"]
    assert re.search(r"\d+ more cases? failed as", run.stdout)
    assert "--seed 5" in run.stdout
