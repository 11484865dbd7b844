"""Whatever a kernel does, its case gets one result with the cause, and the next case a healthy process."""

import os
import signal
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
from tasks import call

import moeverify
from moeverify.child.phases import Phase
from moeverify.child.target import Conditions
from moeverify.declaration import Declaration
from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.outcome import Finding, Status
from moeverify.runner.checker import Checker
from moeverify.suites import suite_cases

ONE_TOKEN, TWO_TOKENS = "wgrad:T=1,N=16,K=16", "wgrad:T=2,N=16,K=16"


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("segfaults", "crashed", "SIGSEGV"),
        ("aborts", "crashed", "Memory access fault by GPU node-2"),
        ("vanishes", "crashed", "exited with status 0"),
        ("exits", "error", "SystemExit"),
        ("raises", "error", "KeyError: 'tile' (at plain.py:"),
        ("refuses", "unsupported", "no decode"),
        ("runs_out_of_memory", "invalid", "out of memory"),
        ("floods", "passed", ""),
        ("resizes_a_buffer", "passed", ""),
        ("returns_none", "mismatch", "is NoneType, not a tensor"),
        ("returns_fp32", "mismatch", "has dtype torch.float32, not torch.bfloat16"),
        ("returns_flat", "mismatch", "has shape (1024,), not (4, 16, 16)"),
        ("returns_meta", "mismatch", "is on meta"),
        ("returns_empty", "mismatch", "1024 of 1024 elements are wrong (1024 of them NaN or Inf)"),
    ],
)
def test_misbehaviour(check, name, status, cause):
    result = check(f"plain:{name}", ONE_TOKEN)
    assert result.status == status
    assert cause in result.message
    assert (result.repro is None) == (status in ("passed", "unsupported"))
    assert check(f"plain:{name}", TWO_TOKENS).status == "passed"


def test_a_hang_is_ended_and_located(machine, check):
    with closing(Checker(machine, Conditions(timeout=8))) as checker:
        result = check("plain:hangs", ONE_TOKEN, using=checker)
        assert result.status == "timeout"
        assert "did not finish within 8 s at plain.py:" in result.message
        assert result.repro.endswith("--timeout 8")
        assert check("plain:hangs", TWO_TOKENS, using=checker).status == "passed"


@pytest.mark.parametrize(("timeout", "seconds"), [(None, 3), (2, 2)])
def test_a_large_case_on_a_cpu_gets_more_time_unless_a_limit_was_given(machine, check, monkeypatch, timeout, seconds):
    monkeypatch.setattr("moeverify.runner.checker.DEFAULT_SECONDS", 1)
    with closing(Checker(replace(machine, gpus=[]), Conditions(timeout=timeout))) as checker:
        result = check("plain:hangs", "wgrad:T=1,N=256,K=320", using=checker)
    assert f"did not finish within {seconds} s" in result.message


@pytest.mark.gpu
def test_a_poisoned_context_fails_one_case(check):
    result = check("plain:indexes_out_of_range", ONE_TOKEN)
    assert result.status == "crashed"
    assert "left the GPU unusable" in result.message
    assert check("plain:indexes_out_of_range", TWO_TOKENS).status == "passed"


@pytest.mark.gpu
def test_a_launch_that_spins_is_not_given_the_whole_timeout(check, monkeypatch):
    monkeypatch.setattr("moeverify.runner.checker._SECONDS_TO_FINISH", 2)
    result = check("streams:spins", ONE_TOKEN)
    assert (result.status, "within 3 s" in result.message) == ("timeout", True)


@pytest.mark.gpu
def test_a_slow_launcher_does_not_hide_work_on_another_stream(check):
    case = "wgrad:T=8,N=16,K=16,data=exact,sequence=stream"
    assert check("streams:slow", case).status == "passed"
    result = check("streams:slow_on_default_stream", case)
    assert (result.status, result.call) == ("mismatch", "call on a side stream that is still busy")


@pytest.mark.gpu
def test_a_launcher_that_waits_for_its_stream_does_not_hide_work_on_another(check):
    case = "wgrad:T=8,N=16,K=16,data=exact,sequence=stream"
    result = check("streams:waits_then_strays", case)
    assert (result.status, result.call) == ("mismatch", "call on a side stream while the default one is busy")
    assert check("streams:waits", case).notes == []


@pytest.mark.gpu
def test_the_stream_sequence_says_when_it_could_have_seen_nothing(check):
    result = check("streams:waits_for_the_device", "wgrad:T=8,N=16,K=16,data=exact,sequence=stream")
    assert result.status == "passed"
    assert "could not have seen work on a wrong stream" in result.notes[0]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libmoe.so: undefined symbol: _ZN3c104cuda')", "undefined symbol: _ZN3c104cuda"),
        ("import no_such_library", "No module named 'no_such_library'"),
        ("def kernel(:", "SyntaxError"),
        ("import ctypes; ctypes.string_at(0)", "while the kernel was being imported, the process died of SIGSEGV"),
    ],
)
def test_a_failed_import_is_the_result_of_each_case(checker, check, tmp_path, source, cause):
    (tmp_path / "broken.py").write_text(source)
    kernel = checker.describe(f"{tmp_path / 'broken.py'}:kernel")
    assert kernel.load_failure[0] == "error"
    assert cause in kernel.load_failure[1]
    assert check("plain:sound", ONE_TOKEN).status == "passed"


@pytest.mark.parametrize("generation", [1, 2])
def test_a_process_killed_between_cases_costs_no_case(machine, check, generation, monkeypatch):
    monkeypatch.setenv("NOT_AS_THE_IMPORTER", "1")  # So the fork server is this process's child.
    before = set(psutil.Process().children(recursive=True))
    with closing(Checker(machine, Conditions())) as checker:
        kernel_runs = lambda: check("plain:sound", ONE_TOKEN, using=checker).status == "passed"  # noqa: E731
        assert kernel_runs()
        (fork_server,) = set(psutil.Process().children()) - before
        victim = fork_server if generation == 1 else fork_server.children()[0]
        os.kill(victim.pid, signal.SIGKILL)
        assert kernel_runs()
        survivors = set(psutil.Process().children(recursive=True)) - before
    assert all(process.status() == "zombie" for process in psutil.wait_procs(survivors, timeout=3)[1])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gates_in_place", "changed its input grad"),
        ("overruns_its_output", "wrote past the end of a bfloat16 buffer [4, 16, 16] that it allocated"),
        ("overruns_its_workspace_later", "second call, with finite junk for poison: wrote past the end of a bfloat16"),
        ("overruns_its_input", "wrote to the memory around its input input"),
    ],
)
def test_stray_writes(check, cpu_checker, name, cause):
    result = check(f"plain:{name}", TWO_TOKENS, using=cpu_checker)
    assert result.status == "memory"
    assert cause in result.message


def test_declared_determinism_is_held_to(check):
    result = check("plain:claims_determinism", "wgrad:")
    assert result.status == "mismatch"
    assert "though the kernel declares determinism" in result.message


def test_each_declared_config_runs_and_may_refuse(check):
    assert check("plain:has_configs", ONE_TOKEN).status == "unsupported"
    assert "config {'gain': 2}" in check("plain:has_configs", TWO_TOKENS).message
    result = check("plain:has_configs", "wgrad:T=3")
    assert (result.status, result.notes) == ("passed", ["The case was refused by config {'gain': None}"])


def test_no_call_of_a_sequence_goes_beyond_what_the_kernel_supports(check):
    assert check("plain:for_decode", "wgrad:").status == "passed"
    assert check("plain:for_decode", "wgrad:sequence=grow").status == "unsupported"


def test_a_kernels_torch_defaults_do_not_change_its_inputs(check):
    assert check("plain:sets_defaults", "wgrad:data=exact,sequence=refill").status == "passed"


def test_an_import_that_needs_a_gpu_is_no_failure_without_one(cpu_checker, tmp_path):
    (tmp_path / "eager.py").write_text("import torch\ntorch.cuda.init()")
    assert cpu_checker.describe(f"{tmp_path / 'eager.py'}:kernel").load_failure[0] == "unsupported"


def test_a_function_can_be_declared_after_the_fact():
    declared = moeverify.kernel(lambda grad: grad, accumulate="output")
    assert Declaration.of(declared).accumulate == "output"
    with pytest.raises(UsageError, match="Did you mean 'deterministic'"):
        moeverify.kernel(determinstic=True)(declared)


def test_a_kernel_without_gates_still_meets_every_top_k(checker, subject):
    cases = checker.describe(subject("plain:names_no_gates")).fitted(suite_cases("standard", "wgrad"))
    assert {case.top_k for case in cases if not case.gated} >= {6, 16, 33}
    assert any(case.gated for case in cases)


def test_a_kernel_without_gates_gets_gated_rows_per_route(check, checker, subject):
    assert check("plain:names_no_gates", "wgrad:top_k=3,data=rounding,routing=dropped").status == "passed"
    assert "takes no gates" in " ".join(checker.describe(subject("plain:names_no_gates")).caveats("wgrad"))


def test_an_option_that_is_not_named_is_not_claimed(check):
    result = check("plain:sound", "wgrad:grad_per_route=1")
    assert (result.status, result.message) == ("unsupported", "the kernel has no parameter `grad_per_route`")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("plain:wants_unknown", "unknown wgrad argument 'inputs'. Did you mean 'input'. Known: grad, input"),
        ("plain:mixes_layouts", "mixes two routing layouts, with sorted_token_ids and sorted_expert_ids"),
        ("plain:suond", "Did you mean 'sound'"),
        ("plian:sound", "there is no kernel file .* Did you mean .*plain.py"),
        ("moe_wgard", "Did you mean 'moe_wgrad'"),
        ("accesses:_copy", "name the Python function that launches it"),
    ],
)
def test_a_bad_spec_is_the_users_to_fix(checker, subject, spec, cause):
    with pytest.raises(UsageError, match=cause):
        checker.describe(subject(spec)).check_signature("wgrad")


def test_an_exception_of_the_harness_after_a_call_is_not_the_kernels_crash(machine):
    with closing(Checker(machine, Conditions())) as checker, pytest.raises(Finding) as caught:
        checker.alone(call("tasks:raises_after_a_call"))
    assert caught.value.status == "invalid"
    assert "a bug of the harness" in caught.value.message


def test_a_large_case_on_a_cpu_gets_longer_than_the_default_limit(cpu_checker, monkeypatch):
    kernel, limits = cpu_checker.describe("moe_reduce"), []

    def run(request, given):
        limits.append(given[Phase.CALLING])
        raise Finding(Status.UNSUPPORTED, "not run")

    monkeypatch.setattr(cpu_checker.sandbox, "run", run)
    for tokens in (1, 4096):
        cpu_checker.replay(kernel, parse_case(f"reduce:T={tokens},E=384,top_k=6,D=7168"))
    assert limits == [120, 693]
