"""What lies inside a timed launch, in this process and on the fake device."""

import inspect
import traceback
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moeverify.bench.contenders import kernel_contender
from moeverify.memory import Poison
from moeverify.ops import parse_case
from moeverify.outcome import Finding
from moeverify_kernels import aiter_opus, aiter_triton
from moeverify_kernels.opus_plans import STAGE1_PLANS, STAGE2_PLANS

PLAN_OF_MODE = {plan.out_mode: plan.name for plan in STAGE2_PLANS}
OPUS_STAGE2 = "stage2:T=3,E=2,D=256,I=256"
ADAPTERS = [
    ("aiter_triton:stage1", "stage1:T=5,bias=1"),
    ("aiter_triton:stage1", "stage1:T=5,requantize=0,routing=dropped"),
    ("aiter_triton:stage2", "stage2:T=5,inter_dim_pad=32"),
    ("aiter_opus:stage1", f"stage1:T=3,E=2,D=1024,I=32,plan={STAGE1_PLANS[0].name}"),
    *(("aiter_opus:stage2", f"{OPUS_STAGE2},plan={plan}") for plan in PLAN_OF_MODE.values()),
    ("aiter_opus:stage2", f"{OPUS_STAGE2},reduce=0,plan={PLAN_OF_MODE['fp8']}"),
]


class AdaptersOps(TorchDispatchMode):
    """The torch operations that are not aiter's own."""

    def __init__(self):
        super().__init__()
        self.names = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(inspect.currentframe())]
        if not any(module.startswith("aiter.") for module in modules):
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def timed_contender(stand_in, monkeypatch):
    """Checked as in a race."""
    monkeypatch.syspath_prepend(stand_in.parent)
    from fake_device import FakeStopwatch

    def contender_of(trial, is_captured=True):
        problem = trial.draw()
        contender = kernel_contender(trial, problem, trial.stage(problem, Poison.NAN), FakeStopwatch())
        if is_captured:
            contender.capture()
        contender.verify("before timing", [])
        contender.require_work()
        return contender

    return contender_of


def whole_call(trial):
    return partial(trial.kernel, trial.stage(trial.draw(), Poison.NAN).arguments)


@pytest.mark.parametrize(("name", "case_id"), ADAPTERS)
def test_an_adapter_adds_nothing_to_the_timed_launch(trial_of, timed_contender, name, case_id):
    trial = trial_of(f"moeverify_kernels.{name}", case_id)
    # The fake device's replay makes copies of its own.
    contender, call = timed_contender(trial, is_captured=False), whole_call(trial)
    with AdaptersOps() as timed:
        contender.batch(1)
    with AdaptersOps() as whole:
        call()
    assert (timed.names, len(whole.names) > 0) == ([], True)


@pytest.mark.parametrize(("name", "case_id"), ADAPTERS)
def test_on_a_side_stream_no_adapter_waits_for_the_host(trial_of, monkeypatch, name, case_id):
    call = whole_call(trial_of(f"moeverify_kernels.{name}", case_id))
    for function, answer in {"is_initialized": True, "current_stream": "side", "default_stream": "default"}.items():
        monkeypatch.setattr(torch.cuda, function, lambda answer=answer: answer)
    with AdaptersOps() as whole:
        call()
    assert whole.names
    assert not {"_local_scalar_dense", "is_nonzero", "nonzero"} & set(whole.names)


@pytest.mark.parametrize("sequence", ["stream", "graph"])
@pytest.mark.parametrize("routing", parse_case("stage2:").domains()["routing"].choices)
def test_there_the_case_refuses_just_the_routings_that_drop(trial_of, routing, sequence):
    fields = f"stage2:T=40,D=256,I=256,E=2,routing={routing},sequence={sequence}"
    drops = not trial_of("moeverify_kernels.aiter_triton:stage2", fields).draw().routes.live.all()

    def is_refused(adapter, more=""):
        try:
            return not adapter.moeverify["supports"](parse_case(fields + more))
        except NotImplementedError:
            return True

    assert is_refused(aiter_triton.stage2) == drops
    for mode, plan in PLAN_OF_MODE.items():
        assert is_refused(aiter_opus.stage2, f",plan={plan}") == (drops and mode != "atomic")
    assert not is_refused(aiter_opus.stage2, f",plan={PLAN_OF_MODE['fp8']},reduce=0")


def test_elsewhere_the_ids_refuse_dropped_routes(trial_of):
    call = whole_call(
        trial_of("moeverify_kernels.aiter_opus:stage2", f"{OPUS_STAGE2},routing=single,plan={PLAN_OF_MODE['bf16']}")
    )
    with pytest.raises(NotImplementedError, match="none can be dropped"):
        call()


IDLE = ("error", "launch with the operands cleared")
WRONG = ("mismatch", "graph replay before timing, finished with the operands cleared")


@pytest.mark.parametrize(
    ("name", "op", "outcome"),
    [
        ("returns_what_was_prepared", "wgrad", WRONG),
        ("copies_what_was_prepared", "wgrad", IDLE),
        ("finishes_with_what_was_prepared", "wgrad", IDLE),
        ("works_when_finishing", "wgrad", WRONG),
        ("escapes_the_graph", "wgrad", IDLE),
        ("launches_wrongly", "wgrad", WRONG),
        ("returns_no_steps", "wgrad", ("error", "preparation")),
        ("sorts_when_preparing", "sort", IDLE),
    ],
)
def test_a_launch_that_does_not_do_the_work_is_found(trial_of, timed_contender, name, op, outcome):
    with pytest.raises(Finding) as found:
        timed_contender(trial_of(f"prepared:{name}", f"{op}:"))
    assert (found.value.status, found.value.call) == outcome
