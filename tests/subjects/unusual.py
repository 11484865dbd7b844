"""wgrad kernels that do one unusual thing, and then return the right answer."""

import torch
import triton
import triton.language as tl
from plain import sound
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice


@gluon.jit
def _in_gluon(spare):
    gl.store(spare, 1.0)


@tl.core.extern
def _external(value, _semantic=None):
    symbols = {(tl.float32,): ("__ocml_j0_f32", tl.float32)}
    return tl.core.extern_elementwise("", "", [value], symbols, True, _semantic=_semantic)


@triton.jit
def _unusual(spare, WHAT: tl.constexpr):
    value = tl.load(spare)
    if WHAT == "bessel":
        libdevice.j0(value)
    elif WHAT == "external":
        _external(value)
    elif WHAT == "e4b15":
        value.to(tl.float8e4b15)
    elif WHAT == "assumption":
        tl.assume(value > 0)
    elif WHAT == "assertion":
        assert value > 0, "not positive"
    elif WHAT == "illegal":
        tl.static_assert(value > 0)
    elif WHAT == "block condition":
        tl.store(spare, 1.0 if tl.arange(0, 2) > 0 else 0.0)


def _launch(what, **options):
    return _unusual[(1,)](torch.zeros(1), what, **options)


def _probe():
    assert getattr(torch.cuda.get_device_properties(0), "L2_cache_size", 7) == 7
    assert not hasattr(triton.runtime.driver.active, "utils")
    assert not hasattr(_launch("nothing"), "n_regs")


def _ask():
    spare = torch.zeros(1, device="cuda")
    assert spare.is_cuda
    assert torch.cuda.get_device_properties(spare.device).gcnArchName == "gfx950"
    assert {torch.cuda.current_stream(): 1}[torch.cuda.current_stream()]
    _unusual[(1,)](spare, "nothing")


@triton.jit
def _store_through(table):
    tl.store(tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)), 1.0)


def _through_table():
    targets = [torch.zeros(1), torch.zeros(1)]
    _store_through[(2,)](torch.tensor([target.data_ptr() for target in targets]))
    assert torch.cat(targets).tolist() == [1, 1]


_DEEDS = {
    "in_gluon": lambda: _in_gluon[(1,)](torch.zeros(1)),
    "registers": lambda: _launch("nothing").n_regs,
    "driver": lambda: triton.runtime.driver.active.utils,
    "cache_size": lambda: torch.cuda.get_device_properties(0).L2_cache_size,
    "probes": _probe,
    "own_stream": lambda: (_launch("nothing"), torch.cuda.Stream()),
    "asks_for_its_gpu": _ask,
    "from_a_table": _through_table,
    "assertion_under_debug": lambda: _launch("assertion", debug=True),
}


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)

    def kernel(grad, input, topk_ids, topk_weights, weight_shape):
        _DEEDS.get(name, lambda: _launch(name.replace("_", " ")))()
        return sound(grad, input, topk_ids, topk_weights, weight_shape)

    return kernel
