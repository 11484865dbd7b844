"""The harness catches each faulty specimen on its witness, and passes the sound ones on the smoke suite."""

from dataclasses import replace
from functools import cache

import pytest

from moeverify.architectures import ASSUMED
from moeverify.child.target import Conditions
from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.result import Result
from moeverify.runner.checker import Checker
from moeverify.runner.selection import Selection
from moeverify.suites import suite_cases
from moeverify_suites.scorecard import SPECIMENS, Scorecard
from moeverify_suites.specimens.catalogue import FAULTY, SOUND

# Their witnesses fit several causes or none, or show too little of the fault.
UNNAMED = (
    "wgrad_multiplies_nan_by_zero_gate",
    "stage1_overflows_in_sigmoid",
    "stage1_rounds_preactivation_to_bf16",
    "stage1_shortens_swiglu_alpha",
    "stage2_pads_scale_rows_to_eight",
    "stage2_scales_route_out_by_32",
    "align_repeats_a_route_between_chunks",
)

standard = cache(lambda op: suite_cases("standard", op))


def each(specimens):
    """The first of each cause is in the quick tests, and so is the first of each op."""
    firsts = {
        key: s for s in reversed(specimens) if not s.needs_gpu for key in (s.op, s.cause, s.needs_simulator and s.name)
    }.values()
    marked = [
        pytest.param(s, id=s.name, marks=[pytest.mark.gpu] * s.needs_gpu + [pytest.mark.long] * (s not in firsts))
        for s in specimens
    ]
    return pytest.mark.parametrize("specimen", marked)


@pytest.fixture(scope="module")
def checker_for(machine):
    checkers = {}

    def checker_for(specimen):
        key = (specimen.needs_interpreter and bool(machine.gpus), specimen.arch, specimen.needs_simulator)
        if key not in checkers:
            conditions = Conditions(key[1], timeout=60 if machine.gpus else 20, simulate=key[2])
            checkers[key] = Checker(replace(machine, gpus=[]) if key[0] else machine, conditions)
        checkers[key].sandbox.replace_child()
        return checkers[key]

    yield checker_for
    for checker in checkers.values():
        checker.close()


def test_the_catalogue_is_large_and_its_names_unique():
    assert len(FAULTY) >= 50
    assert len(SOUND) >= 12
    assert len(SPECIMENS) == len(FAULTY) + len(SOUND)


@each(FAULTY)
def test_a_fault_is_caught_by_a_case_of_the_default_suite(specimen, checker_for, monkeypatch):
    checker, witness = checker_for(specimen), parse_case(specimen.witness)
    kernel = checker.describe(specimen.spec)
    assert kernel.load_failure is None
    assert witness in kernel.fitted(standard(specimen.op))
    with monkeypatch.context() as patch:
        if checker.target.is_interpreted:  # It must also be caught under the widest bounds of any GPU.
            patch.setattr(checker, "target", replace(checker.target, arch="sm_90", accumulator=ASSUMED))
        result = checker.check(kernel, witness, ask_peers=True)
    assert result.status.is_failure
    assert specimen.cause is None or result.status in ("mismatch", "memory") or specimen.needs_gpu
    assert not [note for note in result.notes if "could not be explained" in note]
    assert result.cause in (specimen.cause, None)
    if result.status == "mismatch" and checker.target.is_interpreted and specimen.name not in UNNAMED:
        # Wider bounds leave less to tell causes apart by.
        assert (result.cause or checker.check(kernel, witness).cause) == specimen.cause


@each(SOUND)
def test_a_sound_kernel_passes_the_smoke_suite(specimen, checker_for):
    checker = checker_for(specimen)
    kernel = checker.describe(specimen.spec)
    results = [checker.check(kernel, case) for case in Selection(suites=["smoke"]).cases({specimen.op: kernel})]
    assert [(r.case, r.message) for r in results if r.status not in ("passed", "unsupported")] == []
    assert sum(result.status == "passed" for result in results) > len(results) / 2


@pytest.mark.parametrize(
    ("name", "on_many_blocks"), [("wgrad_atomic_design", "mismatch"), ("wgrad_atomic_design_declared", "passed")]
)
def test_declaring_narrow_accumulation_clears_that_finding_alone(cpu_checker, name, on_many_blocks):
    spec = SPECIMENS[name].spec
    kernel = cpu_checker.describe(spec)
    accumulated = cpu_checker.check(kernel, parse_case("wgrad:T=200,routing=hot,data=rounding"))
    assert accumulated.status == on_many_blocks
    assert accumulated.cause == ("narrow accumulation" if on_many_blocks == "mismatch" else None)
    far = cpu_checker.check(kernel, parse_case("wgrad:T=16,data=exact,layout=far,strided=grad"))
    assert (far.status, "32-bit offset" in far.message) == ("memory", True)
    assert "takes no gates" in " ".join(kernel.caveats("wgrad"))


def test_selftest_prints_what_caught_a_fault_and_what_the_peers_say(moeverify):
    run = moeverify("selftest", "wgrad_atomic_design", "-n", 1)
    assert run.returncode == 0
    assert "mismatch" in run.stdout
    assert "Caught 1 of 1 faulty kernels. Of the outputs that showed them, the rule of aiter accepts 1" in run.stdout


@pytest.mark.parametrize(
    ("specimen", "status", "exit_status"),
    [(FAULTY[0], "passed", 1), (SOUND[0], "mismatch", 1), (SOUND[0], "invalid", 2), (SOUND[0], None, 2)],
)
def test_selftest_fails_on_a_miss_a_false_alarm_or_a_gap(specimen, status, exit_status):
    scorecard = Scorecard([specimen.name], "smoke")
    for item in scorecard.items(has_gpu=True):
        scorecard.add(item, [Result("wgrad:", "wgrad", "k", "a", "a", "device", Status(status))] if status else [])
    assert scorecard.exit_status == exit_status


def test_the_peers_are_shown_every_gradient_of_a_layer(checker):
    kernel = checker.describe(SPECIMENS["layer_detaches_its_gates"].spec)
    result = checker.check(kernel, parse_case("backward:"), ask_peers=True)
    assert result.accepted_by_peers == {"aiter": False, "triton_kernels": False}


def test_a_case_that_narrow_fp8_sums_leave_blind_is_no_pass(cpu_checker, monkeypatch):
    kernel = cpu_checker.describe(SPECIMENS["stage2_maps_experts_and_skips_idle_tokens"].spec)
    sizes = "T=1,E=3,top_k=3,D=288,I=256,inter_dim_pad=32"
    case = parse_case(f"stage2:{sizes},a_format=fp8.tensor,w_format=fp8.tensor,data=cancel")
    assert cpu_checker.check(kernel, case).status == "passed"
    monkeypatch.setattr(cpu_checker, "target", replace(cpu_checker.target, arch="sm_90", accumulator=ASSUMED))
    result = cpu_checker.check(kernel, case)
    assert (result.status, 'promises=["fp32_sums"]' in result.message) == ("unsupported", True)
