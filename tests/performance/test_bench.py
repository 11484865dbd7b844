import gc
import json
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from moeverify.bench.benchmark import Benchmark
from moeverify.bench.contenders import Contender
from moeverify.bench.timer import Pace, timed_gpu
from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.folder import load_run
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Gpu
from moeverify.records.result import Result
from moeverify.runner.selection import Selection

PACE = Pace(0.02, stopwatch="fake_device:FakeStopwatch")


@pytest.fixture
def side_by_side(fake_checker, subject):
    def results(*names):
        kernels = {name: fake_checker.describe(subject(f"timed:{name}")) for name in names}
        return Benchmark({"wgrad": kernels}, PACE).results(fake_checker, parse_case("wgrad:"))

    return results


def test_kernels_are_timed_side_by_side_and_only_if_they_passed(on_fake_device, subject):
    kernels = [f"--kernel={subject(f'timed:{name}')}" for name in ("quick", "wrong", "slow")]
    done = on_fake_device("bench", *kernels, "--case=wgrad:", "--routing=skewed", "--seconds=0.02", "--out=out")
    assert done.returncode == 1, done.stderr
    run = load_run(on_fake_device.folder / "out")
    quick, wrong, slow = run.results
    assert (wrong.status, wrong.timing) == ("mismatch", None)
    assert [quick.timing.microseconds, slow.timing.microseconds] == pytest.approx([200, 400], rel=0.01)
    assert quick.timing.baseline_microseconds == pytest.approx(50, rel=0.01)
    assert len(quick.timing.rounds) == len(slow.timing.rounds) == len(slow.timing.baseline_rounds) >= 12
    assert quick.timing.interval[0] < quick.timing.microseconds < quick.timing.interval[1]
    assert quick.timing.floor_microseconds == pytest.approx(2 * 66 * 64 * 64 / 1e6)
    assert (quick.timing.limited_by, quick.timing.method) == ("compute", "graph")
    assert [kernel.name for kernel in run.rivals["wgrad"]] == ["wrong", "slow"]
    assert run.ceilings.gigabytes_per_second == 100
    assert "routing=skewed" in quick.case
    assert "copy 100 GB/s" in done.stdout
    assert "of roofline" in done.stdout


def test_a_fault_while_timing_costs_the_others_nothing(side_by_side):
    crashed, quick, escaped, drifted, eager = side_by_side(
        "crashes_when_timed", "quick", "escapes_the_graph", "goes_wrong_when_timed", "synchronises"
    )
    assert [(result.status, result.call, result.timing) for result in (crashed, escaped, drifted)] == [
        ("crashed", "timed call", None),
        ("mismatch", "graph replay before timing", None),
        ("mismatch", "graph replay after timing", None),
    ]
    assert " bench --case " in crashed.repro
    assert (quick.timing.method, quick.notes, eager.timing.method) == ("graph", [], "eager")
    assert "cannot be captured in a graph: RuntimeError: waits for the host" in eager.notes[0]
    assert len(quick.timing.rounds) == len(eager.timing.rounds) == len(eager.timing.baseline_rounds)


def test_a_kernel_with_configs_is_timed_under_its_fastest(side_by_side):
    [result] = side_by_side("with_configs")
    assert (result.timing.config, result.timing.microseconds) == ('"configs[1]"', pytest.approx(100, rel=0.01))


def planned(kernels, selection, routings=()):
    planner = SimpleNamespace(
        machine=None,
        conditions=None,
        target=SimpleNamespace(remarks=[]),
        kernels=lambda spec, ops: {"wgrad": kernels[spec]},
    )
    benchmark = Benchmark.of(planner, list(kernels), [], PACE)
    return benchmark, [parse_case(item) for item in benchmark.plan(planner, selection, routings).items]


def test_rivals_get_the_same_cases_under_both_routings():
    ungated = KernelInfo("old.py:wgrad", ["grad", "input", "topk_ids"])
    gated = KernelInfo("new.py:wgrad", [*ungated.parameters, "topk_weights"])
    kernels = {kernel.spec: kernel for kernel in (gated, ungated)}
    benchmark, cases = planned(kernels, Selection(suites=["bench"]))
    assert list(benchmark.kernels["wgrad"]) == ["new.py:wgrad", "old.py:wgrad"]
    assert {(case.routing, case.gated) for case in cases} == {("uniform", False), ("skewed", False)}
    assert planned(kernels, Selection(case_ids=["wgrad:routing=hot"]))[1] == [parse_case("wgrad:routing=hot")]
    with pytest.raises(UsageError, match="Did you mean 'skewed'"):
        planned(kernels, Selection(suites=["bench"]), ["skwed"])
    with pytest.raises(UsageError, match="is not a case of wgrad"):
        planned(kernels, Selection(case_ids=["stage1:"]))


def test_unlike_gpus_and_a_senseless_budget_are_refused(machine):
    gpus = [Gpu("card", "gfx942", 1, units, str(units), "0") for units in (80, 304)]
    with pytest.raises(UsageError, match="GPUs of one kind"):
        timed_gpu(replace(machine, gpus=gpus), "bench")
    with pytest.raises(UsageError, match="--seconds must be a positive number"):
        Pace(float("nan"))


def test_a_run_from_before_raw_samples_were_kept_still_loads(tmp_path):
    timing = {"microseconds": 10.0, "flops": 10**9, "baseline": "b", "baseline_microseconds": None}
    result = Result("wgrad:", "wgrad", "k", "sm_90", "sm_90", "device", Status.PASSED).to_json()
    hardware = {"host": "h", "cores": 1, "memory": 1, "gpus": []}
    header = {"command": "", "started": "", "commit": None, "kernels": {}, "planned": [], "versions": {}}
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "hardware": hardware, **header}))
    (tmp_path / "results.jsonl").write_text(json.dumps({**result, "timing": timing}) + "\n")
    run = load_run(tmp_path)
    assert (run.ceilings, run.results[0].timing.tflops, run.results[0].timing.rounds) == (None, 100, [])


@pytest.mark.gpu
def test_on_a_gpu_a_graph_and_an_eager_kernel_are_timed_together(moeverify, subject):
    kernels = [f"--kernel={subject(name)}" for name in ("moe_wgrad", "plain:sound", "plain:ignores_gates")]
    done = moeverify("bench", *kernels, "--case=wgrad:T=2048,N=1024,K=1024", "--seconds=0.3", "--out=out")
    assert done.returncode == 1, done.stdout + done.stderr
    run = load_run(moeverify.folder / "out")
    built_in, plain, wrong = run.results
    assert (built_in.timing.method, plain.timing.method, wrong.timing) == ("graph", "eager", None)
    assert 0 < built_in.timing.roofline_share < 1
    assert built_in.timing.baseline_rounds or built_in.timing.baseline.startswith("none: ")
    assert run.ceilings.bf16_tflops > 0


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["stage1", "stage2"])
def test_on_a_gpu_the_stages_replay_as_graphs(checker, op):
    benchmark = Benchmark({op: {op: checker.describe(f"moe_{op}")}}, Pace(0.1))
    [result] = benchmark.results(checker, parse_case(f"{op}:T=64,E=8,D=512,I=256"))
    assert result.status == "passed", result.message
    assert (result.timing.method, len(result.timing.rounds) >= 6) == ("graph", True)


def test_a_captured_contender_keeps_the_tensors_that_its_graph_reads():
    operand = torch.ones(4)
    alive = weakref.ref(operand)
    contender = Contender("baseline", operand.sum, SimpleNamespace(captured=lambda launch: lambda: None))
    del operand
    contender.capture()
    gc.collect()
    assert alive() is not None
