"""PyTorch wgrad kernels that misbehave in one way each."""

import ctypes
import os
import sys
import time

import torch

import moeverify


def sound(grad, input, topk_ids, topk_weights, weight_shape):
    dw = torch.zeros(weight_shape, dtype=grad.dtype, device=grad.device)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, slots = (topk_ids == expert).nonzero().T
        dw[expert] = (grad[tokens].float() * topk_weights[tokens, slots, None]).T @ input[tokens].float()
    return dw


def on_one_token(misbehave):
    """Sound, except that with a single token the result passes through `misbehave`."""

    def kernel(grad, input, topk_ids, topk_weights, weight_shape):
        dw = sound(grad, input, topk_ids, topk_weights, weight_shape)
        return misbehave(dw) if len(grad) == 1 else dw

    return kernel


def throw(error):
    raise error


def complain_and_abort(dw):
    print("Memory access fault by GPU node-2", file=sys.stderr)
    os.abort()


def flood(dw):
    for _ in range(3000):
        print("x" * 10_000)
    return dw


segfaults = on_one_token(lambda dw: ctypes.string_at(0))
aborts = on_one_token(complain_and_abort)
hangs = on_one_token(lambda dw: time.sleep(1e6))
exits = on_one_token(lambda dw: sys.exit(0))
vanishes = on_one_token(lambda dw: os._exit(0))
raises = on_one_token(lambda dw: {}["tile"])
refuses = on_one_token(lambda dw: throw(NotImplementedError("no decode")))
runs_out_of_memory = on_one_token(lambda dw: dw.new_empty(1 << 46))
floods = on_one_token(flood)
returns_none = on_one_token(lambda dw: None)
returns_fp32 = on_one_token(lambda dw: dw.float())
returns_flat = on_one_token(lambda dw: dw.flatten())
returns_meta = on_one_token(lambda dw: dw.to("meta"))
returns_empty = on_one_token(torch.empty_like)
indexes_out_of_range = on_one_token(lambda dw: dw[torch.tensor([99, 0, 1, 2], device=dw.device)])
resizes_a_buffer = on_one_token(lambda dw: dw.new_empty(3).resize_(dw.shape).copy_(dw))


def ignores_gates(grad, input, topk_ids, topk_weights, weight_shape):
    return sound(grad, input, topk_ids, torch.ones_like(topk_weights), weight_shape)


def names_no_gates(grad, input, topk_ids, /, weight_shape, tile=64):
    return sound(grad, input, topk_ids, torch.ones_like(topk_ids).float(), weight_shape)


def reads_padding(grad, input, sorted_token_ids, expert_ids, num_tokens_post_padded, top_k, weight_shape, block_size_m):
    dw = torch.zeros(weight_shape, device=grad.device)
    for block in range(int(num_tokens_post_padded) // block_size_m):
        ids = sorted_token_ids[block * block_size_m :][:block_size_m]
        tokens = (ids // top_k).clamp(max=len(grad) - 1)
        dw[expert_ids[block]] += grad[tokens].float().T @ input[tokens].float()
    return dw.to(grad.dtype)


def gates_in_place(grad, input, topk_ids, topk_weights, weight_shape):
    dw = sound(grad, input, topk_ids, topk_weights, weight_shape)
    grad *= topk_weights[:, :1]
    return dw


def overruns_its_output(grad, input, topk_ids, topk_weights, weight_shape):
    dw = sound(grad, input, topk_ids, topk_weights, weight_shape)
    ctypes.memset(dw.data_ptr() + dw.nbytes, 0, 2)
    return dw


_workspaces = []


def overruns_its_workspace_later(grad, input, topk_ids, topk_weights, weight_shape):
    if _workspaces:
        ctypes.memset(_workspaces.pop().data_ptr() + 8, 0, 2)
    else:
        _workspaces.append(grad.new_empty(4))
    return sound(grad, input, topk_ids, topk_weights, weight_shape)


def overruns_its_input(grad, input, topk_ids, topk_weights, weight_shape):
    ctypes.memset(input.data_ptr() - 2, 0, 2)
    return sound(grad, input, topk_ids, topk_weights, weight_shape)


@moeverify.kernel(deterministic=True)
def claims_determinism(grad, input, topk_ids, topk_weights, weight_shape):
    jitter = 1 + 2.0**-11 * torch.rand_like(topk_weights)
    return sound(grad, input, topk_ids, topk_weights * jitter, weight_shape)


@moeverify.kernel(configs=[{"gain": 1}, {"gain": None}, {"gain": 2}], supports=lambda case: case.T > 1)
def has_configs(grad, input, topk_ids, topk_weights, weight_shape, config):
    if config["gain"] is None:
        raise NotImplementedError
    return sound(grad, input, topk_ids, topk_weights, weight_shape) * (config["gain"] if len(grad) == 2 else 1)


@moeverify.kernel(supports=lambda case: case.T < 40)
def for_decode(grad, input, topk_ids, topk_weights, weight_shape):
    assert len(grad) < 40
    assert torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count > 1
    with torch.cuda.device(grad.device):
        return sound(grad, input, topk_ids, topk_weights, weight_shape)


def sets_defaults(grad, input, topk_ids, topk_weights, weight_shape):
    torch.set_default_dtype(torch.bfloat16)
    assert topk_weights.dtype == torch.float32
    return sound(grad, input, topk_ids, topk_weights, weight_shape)


_first_shape = []


def remembers_its_first_shape(grad, input, topk_ids, topk_weights, weight_shape):
    _first_shape.append(weight_shape)
    return sound(grad, input, topk_ids, topk_weights, _first_shape[0])


def wants_unknown(grad, inputs, weight_shape):
    raise AssertionError


def mixes_layouts(grad, input, sorted_token_ids, sorted_expert_ids, weight_shape):
    raise AssertionError


def either_stage(a, a_scale, w, w_scale, topk_ids):
    raise AssertionError
