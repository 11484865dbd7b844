"""Sound wgrad kernels whose result then passes through a Triton kernel with one pattern of memory access."""

import torch
import triton
import triton.language as tl
from plain import sound


@triton.jit
def _copy(source, destination, spare, grad, count, PATTERN: tl.constexpr):
    program = tl.program_id(0)
    lanes = program * 256 + tl.arange(0, 256)
    inside = lanes < count
    values = tl.load(source + lanes, inside)
    if PATTERN == "reads past the end":
        tl.load(source + lanes + 1, inside)  # marked: reads past the end
    elif PATTERN == "writes before the start":
        tl.store(destination + lanes - 1, values, inside)  # marked: writes before the start
    elif PATTERN == "updates past the end":
        tl.atomic_add(spare + lanes, 1.0)  # marked: updates past the end
    elif PATTERN == "reads a gap":
        tl.load(grad + tl.arange(0, 32))  # marked: reads a gap
    elif PATTERN == "adds unwritten":
        values += tl.load(destination + lanes, inside)  # marked: adds unwritten
    elif PATTERN == "discards unwritten":
        values = tl.where(inside, values, tl.load(destination + lanes, inside))
    elif PATTERN == "races":
        tl.store(spare + 1, program)
        values += (tl.load(spare + 1) - program).to(values.dtype)
    elif PATTERN == "races on a spare element":
        tl.store(spare + 1, program)
    elif PATTERN == "agrees with other programs":
        tl.store(spare + 1, 7)
        values += (tl.load(spare + 1) - 7).to(values.dtype)
    elif PATTERN == "holds a lock":
        lock = spare.to(tl.pointer_type(tl.int32))
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(spare + 1, tl.load(spare + 1) + 1)
        values += (tl.load(spare + 1) * 0).to(values.dtype)
        tl.atomic_xchg(lock, 0)
    elif PATTERN == "hints at aligned rows":
        tl.multiple_of(source + tl.arange(0, 2)[:, None] * (count // 96) + tl.arange(0, 4)[None, :], (16, 16))
    elif PATTERN == "hints at an aligned count":
        tl.multiple_of(count, 64)
    elif PATTERN == "uses assembly":
        values = tl.inline_asm_elementwise("mov.b16 $0, $1;", "=h,h", [values], values.dtype, True, 1)
    elif PATTERN == "uses an unknown instruction":
        values += tl.inline_asm_elementwise("v_sad_u8 $0, $1, $1, 0", "=v,v", [lanes], tl.int32, True, 1)
    elif PATTERN == "uses an unknown modifier":
        values += tl.inline_asm_elementwise("v_sub_f32 $0, $1, $1 mul:2", "=v,v", [lanes * 1.0], tl.float32, True, 1)
    elif PATTERN == "never ends":
        while tl.load(spare, volatile=True) == 0:
            pass
    elif PATTERN == "reads its neighbour with no barrier":
        tl.store(destination + lanes, values, inside)
        other = tl.load(destination + (lanes ^ 128), inside, volatile=False)  # marked: no barrier
        values += other * 0
    tl.store(destination + lanes, values, inside)


def _with(pattern):
    def kernel(grad, input, topk_ids, topk_weights, weight_shape):
        dw = sound(grad, input, topk_ids, topk_weights, weight_shape)
        copy, spare = torch.empty_like(dw), torch.zeros(2)
        _copy[lambda meta: [triton.cdiv(meta["count"], 256)]](dw, copy, spare, grad, dw.numel(), pattern)
        return copy

    return kernel


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return _with(name.replace("_", " "))
