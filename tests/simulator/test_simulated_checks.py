"""Whole cases in the simulator: their verdicts, whose fault a failure is, and when a case is simulated unasked."""

import re
from contextlib import closing
from pathlib import Path

import pytest
from triton_release import GFX1250

from moeverify.child.target import Conditions
from moeverify.errors import UsageError
from moeverify.ops import op_names
from moeverify.outcome import Status
from moeverify.records.result import Result
from moeverify.runner.checker import Checker
from moeverify.runner.second_opinions import held_against_interpreter
from moeverify.suites import built_in_kernel

CASE = "wgrad:T=9,E=3,N=32,K=16,data=exact"


@pytest.fixture(scope="module")
def simulator(machine):
    with closing(Checker(machine, Conditions(simulate=True))) as checker:
        yield checker


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", GFX1250])
def test_the_built_in_kernels_pass_a_case_of_each_op(machine, check, arch):
    ops = [op for op in op_names() if op != "moe"]  # The layer only launches the others.
    with closing(Checker(machine, Conditions(arch, simulate=True))) as checker:
        results = [check(built_in_kernel(op), f"{op}:", using=checker) for op in ops]
    assert [(r.status, r.arch, r.evidence, r.notes) for r in results] == [("passed", arch, "simulated", [])] * len(ops)
    products = [result.work[0] for result in results if result.op in ("wgrad", "dgrad", "stage1", "stage2")]
    assert all(0 < work.needed_share <= 1 <= work.traffic_ratio for work in products)


def line_of(subject, mark):
    lines = Path(subject("accesses:").rstrip(":")).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# marked: {mark}"))


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        ("writes before the start", "the range check silently drops a buffer access at byte offset -2,"),
        ("updates past the end", r"atomically updates \d+ bytes past the end of spare"),
        ("adds unwritten", "reads part of destination that nothing has written"),
    ],
)
def test_a_fault_of_memory_names_its_line_and_the_interpreter_agrees(check, simulator, subject, pattern, complaint):
    result = check(f"accesses:{pattern.replace(' ', '_')}", CASE, using=simulator)
    assert result.status == "memory"
    assert re.search(f"accesses.py:{line_of(subject, pattern)}: {complaint}", result.message)
    assert "The interpreter agrees that it fails (memory)." in result.message
    assert result.repro.endswith("--arch gfx950 --simulate")


def test_a_fault_that_the_interpreter_cannot_see_says_so(check, simulator, subject):
    result = check("accesses:reads_its_neighbour_with_no_barrier", CASE, using=simulator)
    assert result.status == "memory"
    assert (
        f"accesses.py:{line_of(subject, 'no barrier')}: reads part of destination that another wave" in result.message
    )
    assert "The interpreter disagrees, and passes this case." in result.message


@pytest.mark.parametrize(
    "kernel",
    [
        "accesses:discards_unwritten",
        "accesses:races_on_a_spare_element",
        "accesses:holds_a_lock",
        "unusual:asks_for_its_gpu",
        "unusual:from_a_table",
    ],
)
def test_a_sound_kernel_is_not_blamed(check, simulator, kernel):
    result = check(kernel, CASE, using=simulator)
    assert (result.status, result.message) == ("passed", "")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        ("accesses:uses_an_unknown_instruction", r"does not have the instruction v_sad_u8 \(at accesses.py:\d+\)"),
        ("accesses:uses_an_unknown_modifier", "does not have the modifier mul of v_sub_f32"),
        ("unusual:own_stream", "needs a GPU"),
        ("plain:sound", "launches no Triton kernel"),
    ],
)
def test_what_cannot_be_simulated_gets_no_verdict(check, simulator, kernel, reason):
    result = check(kernel, CASE, using=simulator)
    assert result.status == "unsupported"
    assert re.search(reason, result.message)


def test_a_kernel_that_never_ends_is_a_timeout(machine, check):
    with closing(Checker(machine, Conditions(timeout=2, simulate=True))) as checker:
        assert check("accesses:never_ends", CASE, using=checker).status == "timeout"


def test_a_timeout_that_the_interpreter_does_not_share_is_no_verdict():
    slow, quick = (Result(CASE, "wgrad", "k", "a", "a", "e", status) for status in (Status.TIMEOUT, Status.PASSED))
    assert held_against_interpreter(slow, quick).status == "invalid"
    for reason, status in (
        ("a launch of over 20000 programs needs a GPU", "invalid"),
        ("Gluon needs a GPU", "timeout"),
    ):
        refused = Result(CASE, "wgrad", "k", "a", "a", "e", Status.UNSUPPORTED, reason)
        assert held_against_interpreter(slow, refused).status == status


@pytest.mark.parametrize(
    ("sabotage", "message"),
    [
        ("matrix._row_order = lambda chip, rows: np.arange(rows)[::-1]", "probes: product: wrong result"),
        ("del blocks._DECODERS['s_waitcnt']", "does not have the instruction s_waitcnt"),
        ("cells.Atomic.apply = None", "the simulator failed, which is no fault of the kernel"),
    ],
)
def test_a_broken_simulator_blames_no_kernel(machine, check, tmp_path, monkeypatch, sabotage, message):
    imports = "import numpy as np\nfrom moeverify.simulator import blocks, cells, matrix"
    (tmp_path / "sitecustomize.py").write_text(f"{imports}\n{sabotage}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with closing(Checker(machine, Conditions(simulate=True))) as checker:
        result = check("accesses:holds_a_lock", CASE, using=checker)
    assert result.status == "invalid"
    assert message in result.message


def test_what_the_interpreter_cannot_run_is_simulated_unasked(check, cpu_checker):
    result = check("unusual:in_gluon", CASE, using=cpu_checker)
    assert (result.status, result.evidence, result.planned_label.evidence) == ("passed", "simulated", "interpreted")
    assert "written in Gluon" in result.notes[0]


def test_code_for_another_gpu_is_not_blamed_unasked(check, cpu_checker, simulator):
    result = check("accesses:uses_assembly", CASE, using=cpu_checker)
    assert (result.status, result.evidence) == ("unsupported", "interpreted")
    assert "Simulating it for gfx950 gave no verdict either" in result.message
    assert check("accesses:uses_assembly", CASE, using=simulator).status == "error"


@pytest.mark.parametrize("options", [{"arch": "sm_90"}, {"arch": "gfx90a"}, {"interpret": True}, {"emulated": True}])
def test_what_does_not_go_with_simulating_is_refused(options):
    with pytest.raises(UsageError, match="--simulate"):
        Conditions(simulate=True, **options)


def test_a_launch_that_would_outlast_the_timeout_is_refused(check, simulator):
    result = check("moe_reduce", "reduce:T=2200000,E=5,top_k=5,D=1,data=exact", using=simulator)
    assert (result.status, "waves" in result.message) == ("unsupported", True)
