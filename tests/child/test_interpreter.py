from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from moeverify.child.target import Conditions
from moeverify.runner.checker import Checker

CASE = "wgrad:T=5,N=24,K=16,data=exact,layout=padded"


def marked_line(subject, pattern):
    lines = Path(subject("accesses:").rstrip(":")).read_text().splitlines()
    return next(number for number, line in enumerate(lines, start=1) if line.endswith(f"# marked: {pattern}"))


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        ("reads past the end", "reads 2 bytes past the end of source"),
        ("writes before the start", "writes 2 bytes before the start of destination"),
        ("updates past the end", "atomically updates 4 bytes past the end of spare"),
        ("reads a gap", "reads a gap between the strided elements of grad, at byte 48"),
        ("adds unwritten", "reads part of destination that nothing has written"),
    ],
)
def test_a_bad_access_is_reported_with_its_source_line(check, cpu_checker, subject, pattern, complaint):
    result = check(f"accesses:{pattern.replace(' ', '_')}", CASE, using=cpu_checker)
    assert result.status == "memory"
    assert f"accesses.py:{marked_line(subject, pattern)} in _copy: {complaint}" in result.message


def test_a_race_fails_although_programs_run_in_turn(check, cpu_checker):
    result = check("accesses:races", CASE, using=cpu_checker)
    assert result.status == "memory"
    assert "writes another value (a race)" in result.message


@pytest.mark.parametrize(
    ("pattern", "remarks"),
    [
        ("discards_unwritten", 1),
        ("races_on_a_spare_element", 1),
        ("agrees_with_other_programs", 0),
        ("holds_a_lock", 0),
    ],
)
def test_harmless_patterns_pass(check, cpu_checker, pattern, remarks):
    result = check(f"accesses:{pattern}", CASE, using=cpu_checker)
    assert (result.status, sum("accesses.py" in note for note in result.notes)) == ("passed", remarks)


@pytest.mark.parametrize("pattern", ["hints_at_aligned_rows", "hints_at_an_aligned_count"])
def test_an_alignment_hint_must_be_true(check, cpu_checker, pattern):
    assert check(f"accesses:{pattern}", CASE, using=cpu_checker).status == "passed"
    result = check(f"accesses:{pattern}", CASE.replace("K=16", "K=17"), using=cpu_checker)
    assert result.status == "error"
    assert "tl.multiple_of promises a multiple of" in result.message
    assert "(at accesses.py:" in result.message


@pytest.fixture(scope="module")
def interpreter_alone(machine):
    with closing(Checker(replace(machine, gpus=[]), Conditions(interpret=True))) as checker:
        yield checker


@pytest.mark.parametrize(
    ("kernel", "what"),
    [
        ("accesses:uses_assembly", "inline assembly"),
        ("unusual:in_gluon", "_in_gluon is written in Gluon, which"),
        ("unusual:bessel", "libdevice.j0"),
        ("unusual:external", "the external function __ocml_j0_f32"),
        ("unusual:e4b15", "tl.float8e4b15"),
        ("unusual:registers", "the compiled kernel.n_regs"),
        ("unusual:driver", "Triton's driver.utils"),
        ("unusual:cache_size", "torch.cuda.get_device_properties().L2_cache_size"),
    ],
)
def test_what_the_interpreter_cannot_run_is_not_the_kernels_fault(check, interpreter_alone, kernel, what):
    result = check(kernel, CASE, using=interpreter_alone)
    assert result.status == "unsupported"
    assert result.message.endswith(f"{what} needs a GPU")


@pytest.mark.parametrize("kernel", ["probes", "assertion"])
def test_probing_for_a_gpu_and_an_assertion_that_is_off_do_no_harm(check, cpu_checker, kernel):
    assert check(f"unusual:{kernel}", CASE, using=cpu_checker).status == "passed"


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        ("assumption", "tl.assume promises something that is false"),
        ("assertion_under_debug", "in _unusual: an assertion fails: not positive"),
        ("illegal", "could not be determined at compile-time"),
        ("block_condition", "must be one value"),
    ],
)
def test_a_false_promise_or_an_illegal_kernel_is_an_error(check, cpu_checker, kernel, complaint):
    result = check(f"unusual:{kernel}", CASE, using=cpu_checker)
    assert result.status == "error"
    assert complaint in result.message
    assert "unusual.py:" in result.message


def test_a_repair_that_stops_working_prevents_any_verdict(machine, check, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nos.environ['TRITON_INTERPRET'] = '1'\n"
        "from moeverify.interpreter import arithmetic\narithmetic._repair_elementwise = lambda: None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with closing(Checker(replace(machine, gpus=[]), Conditions())) as checker:
        result = check("moe_wgrad", CASE, using=checker)
    assert result.status == "invalid"
    assert "bf16 arithmetic: wrong result" in result.message


def test_tf32_is_imitated_where_it_is_the_default(machine, check, cpu_checker):
    case = "wgrad:dtype=fp32"
    with closing(Checker(replace(machine, gpus=[]), Conditions("gfx942"))) as gfx942:
        coarse = check("moe_wgrad", case, using=gfx942)
    fine = check("moe_wgrad", case, using=cpu_checker)
    assert (coarse.status, fine.status) == ("passed", "passed")
    assert fine.accuracy.relative_l2 < 1e-6 < 1e-4 < coarse.accuracy.relative_l2
