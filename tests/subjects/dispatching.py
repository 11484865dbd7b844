"""dgrad kernels that go wrong only on one narrow path of their own, each chosen in another way."""

import math

import torch
import triton
import triton.language as tl

import moeverify

CHUNK = 3000
INSTANCES = {(48, 5): 1.0, (72, 7): 2.0}
TILES_UP_TO = [(200, 1.0), (210, 2.0), (1 << 30, 1.0)]


def sound(grad, weight, topk_ids, topk_weights):
    dx = grad.new_zeros((len(grad), weight.shape[2]), dtype=torch.float32)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, slots = (topk_ids == expert).nonzero().T
        dx[tokens] += grad[tokens].float() @ weight[expert].float() * topk_weights[tokens, slots, None]
    return dx.to(grad.dtype)


def in_a_window(grad, weight, topk_ids, topk_weights):
    dx = sound(grad, weight, topk_ids, topk_weights)
    if 700 < len(grad) <= 710:
        dx[-1] = 0  # marked: in a window
    return dx


def in_one_entry_of_a_table(grad, weight, topk_ids, topk_weights):
    return sound(grad, weight, topk_ids, topk_weights) * INSTANCES.get((len(weight), topk_ids.shape[1]), 1.0)


def in_one_row_of_a_search(grad, weight, topk_ids, topk_weights):
    return sound(grad, weight, topk_ids, topk_weights) * next(by for most, by in TILES_UP_TO if len(grad) <= most)


def in_one_arm_of_a_match(grad, weight, topk_ids, topk_weights):
    match len(weight), topk_ids.shape[1]:
        case (44, 3) | (52, 11):
            topk_weights = topk_weights.flip(1)
    return sound(grad, weight, topk_ids, topk_weights)


def on_whole_chunks(grad, weight, topk_ids, topk_weights):
    dx = sound(grad, weight, topk_ids, topk_weights)
    chunks, rest = divmod(len(grad), CHUNK)
    dx[chunks * CHUNK - (rest == 0) : chunks * CHUNK] = 0
    return dx


def on_a_remainder_and_a_dtype(grad, weight, topk_ids, topk_weights):
    dx, (_, outputs, inputs) = sound(grad, weight, topk_ids, topk_weights), weight.shape
    tail, is_wide = inputs % 192, outputs > 300
    if is_wide and tail == 136 and grad.dtype == torch.float16:
        dx[:, -tail:] = 0
    return dx


def _is_small(tokens):
    return tokens < 6


def _has_many(experts):
    return math.ceil(experts / 50) == 3


def in_nested_helpers(grad, weight, topk_ids, topk_weights):
    if _is_small(len(grad)) and _has_many(len(weight)):  # noqa: SIM102
        if grad.dtype == torch.float32:
            topk_weights = topk_weights.abs() / 2
    return sound(grad, weight, topk_ids, topk_weights)


def on_an_experts_count(grad, weight, topk_ids, topk_weights):
    count = int((topk_ids == 0).sum())
    return sound(grad, weight, topk_ids.masked_fill(topk_ids == 0, -1) if count == 333 else topk_ids, topk_weights)


@triton.jit
def _factor(width, LIMIT: tl.constexpr):
    factor = 1.0
    if tl.cdiv(width, 32) == LIMIT:
        factor = 0.5  # marked: in a device function
    return factor


@triton.jit
def _copy(source, destination, count, width, IS_TALL: tl.constexpr):
    lanes = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    values = tl.load(source + lanes, lanes < count)
    if IS_TALL:
        values = (values * _factor(width, 21)).to(values.dtype)
    if tl.load(source) != tl.load(source):
        values = values * 0  # marked: never on finite values
    tl.store(destination + lanes, values, lanes < count)


def in_a_device_function(grad, weight, topk_ids, topk_weights):
    dx = sound(grad, weight, topk_ids, topk_weights)
    out = torch.empty_like(dx)
    _copy[(triton.cdiv(dx.numel(), 4096),)](dx, out, dx.numel(), dx.shape[1], IS_TALL=len(dx) >= 90)
    return out


@moeverify.kernel("dgrad")
def states_its_limits(grad, weight, topk_ids, topk_weights):
    assert weight.shape[1] <= 5000
    if weight.shape[2] > 3000:
        raise NotImplementedError("too wide")
    if len(grad) > 3_000_000:
        grad = grad.contiguous()
    return sound(grad, weight, topk_ids, topk_weights)


_compiled = {}
exec("def factor(experts, top_k, tokens): return 2 if (experts, top_k, tokens) == (256, 8, 48) else 1", _compiled)


def without_source(grad, weight, topk_ids, topk_weights):
    return sound(grad, weight, topk_ids, topk_weights) * _compiled["factor"](len(weight), *topk_ids.shape[::-1])


def loses_a_stretch(grad, weight, topk_ids, topk_weights):
    return sound(grad.index_fill(1, torch.arange(20, 27, device=grad.device), 0), weight, topk_ids, topk_weights)


def doubles_a_slot(grad, weight, topk_ids, topk_weights):
    return sound(grad, weight, topk_ids, topk_weights * topk_weights.new_tensor([1, 2, 1]))


def misplaces_a_token(grad, weight, topk_ids, topk_weights):
    dx = sound(grad, weight, topk_ids, topk_weights)
    dx[7] = dx[19]
    return dx


def adds_noise_to_a_tile(grad, weight, topk_ids, topk_weights):
    dx = sound(grad, weight, topk_ids, topk_weights)
    dx[:, 32:48] += torch.randn((len(dx), 16), generator=torch.Generator().manual_seed(0)).to(dx.device) * 9
    return dx


@moeverify.kernel(extra_roundings=1)
def rounds_before_its_gate(grad, weight, topk_ids, topk_weights):
    products = torch.einsum("tn,tsnk->tsk", grad.float(), weight[topk_ids.long()].float()).to(grad.dtype)
    return (products * topk_weights[..., None]).masked_fill((topk_ids < 0)[..., None], 0).sum(1).to(grad.dtype)


@triton.jit
def _spoil(out):
    lanes = tl.arange(0, 16)
    if tl.program_id(0) == 1:
        tl.store(out + lanes, (lanes * 3 + 900).to(out.dtype.element_ty))  # marked: stores noise


def stores_noise(grad, weight, topk_ids, topk_weights):
    dx = sound(grad, weight, topk_ids, topk_weights)
    _spoil[(2,)](dx)
    return dx


_prepared = {}


def _with_kept_weights(held, grad, weight, *routing):
    key = (weight.data_ptr(), weight._version, weight.shape)
    if _prepared.get("key") != key:
        _prepared.update(key=key, copy=weight.clone(), held=held)
    return sound(grad, _prepared["copy"], *routing)


def keeps_weights_by_address(grad, weight, topk_ids, topk_weights):
    return _with_kept_weights(None, grad, weight, topk_ids, topk_weights)


def holds_the_weights_that_it_keeps(grad, weight, topk_ids, topk_weights):
    return _with_kept_weights(weight, grad, weight, topk_ids, topk_weights)


def takes_the_next_tokens_gates(grad, weight, topk_ids, topk_weights):
    return sound(grad, weight, topk_ids, topk_weights.roll(5, 0))


def returns_zeros(grad, weight, topk_ids, topk_weights):
    return sound(grad, weight, topk_ids, topk_weights * 0)
