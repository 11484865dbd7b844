"""A GPU that is full or taken is no fault of the kernel. The runtime's errors are stood in for, on any machine."""

from contextlib import nullcontext

import plain
import pytest
import torch

from moeverify.architectures import IEEE
from moeverify.child import checking
from moeverify.child.loading import LoadedKernel
from moeverify.child.requests import VERDICT_ONLY, Check
from moeverify.child.target import Target

TARGET = Target("sm_90", "sm_90", "interpreted", 0, IEEE)
FULL = "CUDA error: out of memory"
TAKEN = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
ILLEGAL = "CUDA error: an illegal memory access was encountered"


def raising(message):
    def fail(*_):
        raise RuntimeError(message)

    return fail


@pytest.fixture
def checked(monkeypatch):
    def checked(kernel, case_id="wgrad:T=1,N=16,K=16"):
        monkeypatch.setattr(checking, "loaded", lambda *_: LoadedKernel.of("kernel", kernel))
        return checking.check(Check("kernel", TARGET, case_id, VERDICT_ONLY))

    return checked


@pytest.fixture
def break_gpu(monkeypatch):
    def break_gpu(message):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "synchronize", raising(message))
        raise RuntimeError(message)

    return break_gpu


@pytest.mark.parametrize(("message", "is_tried_again"), [(FULL, True), (TAKEN, False)])
def test_a_gpu_that_fails_before_the_first_call_gives_no_verdict(
    checked, break_gpu, monkeypatch, message, is_tried_again
):
    monkeypatch.setattr("moeverify.child.trial.draw_problem", lambda *_: break_gpu(message))
    found = checked(plain.sound)
    assert (found.result.status, message in found.result.message) == ("invalid", True)
    assert (found.process_is_spent, found.ran_out_of_memory) == (True, is_tried_again)


def test_a_gpu_that_fails_in_a_call_is_the_kernels_doing(checked, break_gpu):
    found = checked(plain.on_one_token(lambda dw: break_gpu(ILLEGAL)))
    assert (found.result.status, ILLEGAL in found.result.message, found.process_is_spent) == ("crashed", True, True)


@pytest.mark.parametrize(("message", "status"), [(FULL, "invalid"), ("not permitted when capturing", "passed")])
def test_running_out_of_memory_does_not_excuse_a_kernel_from_the_graph(checked, monkeypatch, message, status):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "graph", nullcontext)
    calls = iter([lambda dw: dw, raising(message)])
    found = checked(plain.on_one_token(lambda dw: next(calls)(dw)), "wgrad:T=1,N=16,K=16,sequence=graph")
    assert (found.result.status, found.process_is_spent) == (status, True)
    assert any("cannot be captured" in note for note in found.result.notes) == (status == "passed")
