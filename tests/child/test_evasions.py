"""Ways in which one case could pass unjudged, or be blamed on the wrong party."""

import os
import py_compile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch

from moeverify.bench.timer import Entrant, Pace, Timer
from moeverify.child.target import Conditions
from moeverify.errors import UsageError
from moeverify.ops import op_names, parse_case
from moeverify.outcome import Finding
from moeverify.records.grouping import groups_of
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.timing import Timing
from moeverify.runner.checker import Checker
from moeverify.suites import built_in_kernel, suite_cases

ONE_TOKEN = "wgrad:T=1,N=16,K=16"
SIGNATURE = "def wgrad(grad, input, topk_ids, topk_weights, weight_shape):\n"
SOUND = (
    "    routed = topk_ids[..., None] == torch.arange(weight_shape[0], device=grad.device)\n"
    "    gates = torch.where(routed, topk_weights[..., None], 0).sum(1)\n"
    "    dw = torch.einsum('te,tn,tk->enk', gates, grad.float(), input.float()).to(grad.dtype)\n"
)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return f"{path}:wgrad"


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("behind_partial", "mismatch", "config 2"),
        ("behind_object", "mismatch", "config 2"),
        ("behind_both", "mismatch", "config 2"),
        ("declared_twice", "mismatch", "config 2"),
        ("bound_to_a_wrong_config", "mismatch", "2 times the answer"),
        ("bound_and_named", "mismatch", "2 times the answer"),
        ("first_of_two_names", "mismatch", "config 2"),
        ("declared_round_a_wrapper", "mismatch", "config 2"),
        ("declared_round_a_partial", "mismatch", "config 2"),
        ("reads_a_workspace_from_import", "mismatch", "NaN or Inf"),
        ("wrong_once_compiled", "mismatch", "2 times the answer"),
        ("sound_once_compiled", "passed", ""),
        ("branches", "passed", ""),
        ("op_leaves_output_unwritten", "mismatch", "NaN or Inf"),
        ("op_reads_scratch", "mismatch", "NaN or Inf"),
        ("nested_ops_read_scratch", "mismatch", "NaN or Inf"),
        ("op_overruns", "memory", "wrote past the end"),
        ("op_needs_gpu", "unsupported", "needs a GPU"),
        ("reads_what_it_grew", "mismatch", "NaN or Inf"),
        ("regrows_storage", "passed", ""),
        ("grows_an_out", "passed", ""),
        ("returns_freed", "mismatch", "past the end of its storage"),
        ("returns_sparse", "mismatch", "not a dense tensor"),
        ("returns_negated_view", "passed", ""),
        ("returns_wrong_negated_view", "mismatch", "-1 times the answer"),
        ("returns_subclass", "mismatch", "2 times the answer"),
        ("raises_mutely", "error", "raised Mute"),
        ("multiplies_bools", "error", "not implemented for 'Bool'"),
        ("zeros_or_refusal", "unsupported", "not written yet"),
    ],
)
def test_each_kernel_gets_its_due(check, cpu_checker, name, status, words):
    result = check(f"evasive:{name}", ONE_TOKEN, using=cpu_checker)
    assert (result.status, words in result.message) == (status, True), result.message


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "status"),
    [("op_leaves_output_unwritten", "mismatch"), ("regrows_storage", "passed"), ("grows_an_out", "passed")],
)
def test_a_gpus_buffers_are_treated_alike(check, name, status):
    assert check(f"evasive:{name}", ONE_TOKEN).status == status


@pytest.mark.parametrize("op", op_names())
def test_only_a_pass_on_a_real_answer_judges_a_kernel(check, cpu_checker, op):
    case = parse_case(f"{op}:T=2")
    empty = [case.but(T=0), *([case.but(routing="none")] if "routing" not in case.lacks else [])]
    results = [check(built_in_kernel(op), one.id, using=cpu_checker) for one in (case, *empty)]
    assert [(r.status, r.judges_kernel) for r in results] == [("passed", True)] + [("passed", False)] * len(empty)


@pytest.mark.parametrize("op", op_names())
def test_smoke_calls_a_kernel_again_on_other_inputs(op):
    assert any(case.sequence == "refill" for case in suite_cases("smoke", op))


@pytest.mark.parametrize(
    ("op", "name", "meant"),
    [
        ("wgrad", "topk_weight", "topk_weights"),
        ("stage1", "do_weight", "doweight"),
        ("stage1", "activaton", "activation"),
    ],
)
def test_a_misspelling_that_would_leave_cases_untested_is_refused(op, name, meant):
    with pytest.raises(UsageError, match=f"Did you mean '{meant}'"):
        KernelInfo("k.py:k", ["topk_ids", name]).check_signature(op)


@pytest.mark.parametrize(
    ("name", "is_remarked"),
    [("topk", True), ("bias2", True), ("out", False), ("block_size_n", False), ("out_dtype", False)],
)
def test_any_other_parameter_keeps_its_default(name, is_remarked):
    kernel = KernelInfo("k.py:k", ["topk_ids", name])
    kernel.check_signature("stage2")
    assert any("Did you mean" in caveat for caveat in kernel.caveats("stage2")) == is_remarked


@pytest.fixture(params=["package", "sibling", "added path"])
def two_checkouts(request, tmp_path):
    """The specs of a sound and a wrong kernel, whose modules have the same names."""
    specs = []
    for factor in (1, 2):
        home, body = tmp_path / str(factor), f"import torch\n{SIGNATURE}{SOUND}    return dw * {factor}\n"
        calls_impl = (
            f"{SIGNATURE}    import impl\n    return impl.wgrad(grad, input, topk_ids, topk_weights, weight_shape)\n"
        )
        if request.param == "package":
            write(home / "kern" / "__init__.py", "")
            specs.append(write(home / "kern" / "moe.py", body))
        elif request.param == "sibling":
            write(home / "impl.py", body)
            specs.append(write(home / "api.py", calls_impl))
        else:
            write(home / "src" / "impl.py", body)
            specs.append(write(home / "api.py", f"import sys\nsys.path.append({str(home / 'src')!r})\n{calls_impl}"))
    return specs


def test_namesakes_are_checked_apart(check, cpu_checker, two_checkouts):
    assert [check(spec, ONE_TOKEN, using=cpu_checker).status for spec in two_checkouts] == ["passed", "mismatch"]


@pytest.fixture(scope="module")
def timing_checker(machine, subject):
    with pytest.MonkeyPatch.context() as patch, closing(Checker(replace(machine, gpus=[]), Conditions())) as checker:
        patch.syspath_prepend(Path(subject("plain:")).parent)
        yield checker


def test_namesakes_that_are_timed_in_one_process_stay_apart(timing_checker, two_checkouts):
    entrants = [Entrant(spec, parse_case(ONE_TOKEN).id) for spec in two_checkouts]
    outcomes = Timer(timing_checker, Pace(0.01, stopwatch="fake_device:FakeStopwatch")).race(entrants)
    assert [type(outcomes[entrant]) for entrant in entrants] == [Timing, Finding]


@pytest.mark.parametrize(
    "setting",
    ["torch.set_autocast_enabled('cpu', True)", "torch.einsum = lambda *operands: 0", "torch.set_flush_denormal(True)"],
)
def test_one_kernels_global_state_does_not_reach_the_next(check, cpu_checker, tmp_path, setting):
    meddler = write(tmp_path / "meddler.py", f"import torch\n{setting}\n{SIGNATURE}    raise NotImplementedError\n")
    guard = "    assert torch.tensor(1e-40).mul(1).item()\n"
    sound = write(tmp_path / "sound.py", f"import torch\n{SIGNATURE}{guard}{SOUND}    return dw\n")
    assert check(meddler, ONE_TOKEN, using=cpu_checker).status == "unsupported"
    result = check(sound, "wgrad:data=wide,dtype=fp16", using=cpu_checker)
    assert result.status == "passed", result.message


def test_a_folder_called_triton_is_the_users_too(check, cpu_checker, tmp_path):
    write(tmp_path / "ops" / "triton" / "moe.py", "def launch(n):\n    if n == 1:\n        [][0]\n    [][1]\n")
    spec = write(tmp_path / "api.py", f"from ops.triton.moe import launch\n{SIGNATURE}    launch(len(grad))\n")
    first, second = (check(spec, f"wgrad:T={tokens}", using=cpu_checker) for tokens in (1, 2))
    assert "(at moe.py:3 in launch)" in first.message
    assert len(groups_of([first, second])) == 2
    assert [line.split('"')[1] for line in first.traceback.splitlines() if line.startswith("  File")] == [
        str(tmp_path / "api.py"),
        str(tmp_path / "ops" / "triton" / "moe.py"),
    ]


TRITON = """
import triton, triton.language as tl
{setup}
@triton.jit
def fill(out):
    {statement}
def wgrad(grad, weight_shape):
    out = grad.new_zeros(weight_shape)
    fill[(1,)](out)
    return out
"""
DEFECT = "from triton.runtime.interpreter import InterpreterBuilder\nInterpreterBuilder.create_get_program_id = None"


@pytest.mark.parametrize(
    ("setup", "statement", "status"),
    [
        (DEFECT, "tl.store(out + tl.program_id(0), 0.0)", "invalid"),
        ("", "tl.store(out + tl.arange(0, 3), 0.0)", "error"),
        ("", "tl.assume(tl.program_id(0) > 0)", "error"),
    ],
    ids=["a defect of the interpreter", "a kernel that does not compile", "a false promise"],
)
def test_an_exception_in_the_interpreter_is_blamed_rightly(check, cpu_checker, tmp_path, setup, statement, status):
    spec = write(tmp_path / "kernel.py", TRITON.format(setup=setup, statement=statement))
    result = check(spec, ONE_TOKEN, using=cpu_checker)
    assert (result.status, "defect of moeverify's interpreter" in result.message) == (status, status == "invalid")


def test_a_launcher_cannot_catch_what_only_the_interpreter_raises(check, cpu_checker, tmp_path):
    source = TRITON.format(setup="import contextlib", statement="tl.store(out - 1, 0.0)")
    spec = write(
        tmp_path / "kernel.py", source.replace("fill[(1,)]", "with contextlib.suppress(Exception): fill[(1,)]")
    )
    assert check(spec, "wgrad:T=0", using=cpu_checker).status == "memory"


def test_each_branch_that_raises_is_shown_to_the_compiler(check, cpu_checker, tmp_path):
    source = TRITON.format(setup="", statement="if LARGE: tl.store(out, no_such_name)")
    source = source.replace("fill(out)", "fill(out, LARGE: tl.constexpr)").replace("](out)", "](out, len(grad) > 0)")
    result = check(write(tmp_path / "kernel.py", source), "wgrad:T=0,sequence=grow", using=cpu_checker)
    assert (result.status, result.call) == ("error", "second call, a larger one")


def test_bytecode_of_an_older_source_is_not_what_is_judged(check, cpu_checker, tmp_path):
    path = tmp_path / "kernel.py"
    write(path, f"import torch\n{SIGNATURE}{SOUND}    return dw * 1\n")
    before, cached = path.stat(), py_compile.compile(path)
    os.utime(cached, (before.st_mtime - 1,) * 2)
    spec = write(path, path.read_text().replace("* 1", "* 2"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert check(spec, ONE_TOKEN, using=cpu_checker).status == "mismatch"


def test_namesakes_and_files_that_a_library_reads_are_sources(cpu_checker, tmp_path):
    write(tmp_path / "src" / "moe.py", "")
    numpy.save(tmp_path / "tiles.npy", [1])
    torch.save(1, tmp_path / "scale.pt")
    loads = (
        f"import sys, numpy, torch\nhere = {str(tmp_path)!r}\nsys.path.insert(0, here + '/src')\nimport moe\n"
        "numpy.load(here + '/tiles.npy'), torch.load(here + '/scale.pt')\n"
    )
    kernel = cpu_checker.describe(write(tmp_path / "checks" / "moe.py", f"{loads}{SIGNATURE}    pass"))
    assert sorted(Path(source.name).name for source in kernel.sources) == ["moe.py", "moe.py", "scale.pt", "tiles.npy"]
    assert len({source.name for source in kernel.sources}) == 4


def test_all_that_a_kernel_loads_is_known_and_listed_once(cpu_checker, tmp_path):
    for name in ("eager.py", "lazy.py", "run.py", "unused.py"):
        write(tmp_path / name, "")
    write(tmp_path / "tiles.json", "{}")
    loads = (
        "    import lazy, runpy, pathlib\n"
        f"    here = pathlib.Path({str(tmp_path)!r})\n"
        "    runpy.run_path(str(here / 'run.py')), (here / 'tiles.json').read_text()\n"
        "    (here / 'log').write_text(''), (here / 'log').read_text()\n"
    )
    kernel = cpu_checker.describe(
        write(tmp_path / "api.py", f"import torch, eager\n{SIGNATURE}{loads}{SOUND}    return dw")
    )
    assert {source.name for source in kernel.sources} == {"api.py", "eager.py"}
    first, second = (cpu_checker.check(kernel, parse_case(ONE_TOKEN)) for _ in range(2))
    assert ({source.name for source in first.sources}, second.sources) == ({"lazy.py", "run.py", "tiles.json"}, [])
