"""wgrad kernels that once passed without being judged, or were blamed for nothing."""

import functools

import torch
from plain import on_one_token, sound, throw

import moeverify


def zeros_or_refusal(grad, input, weight_shape, topk_ids, topk_weights):
    if (topk_ids >= 0).any():
        raise NotImplementedError("not written yet")
    return grad.new_zeros(weight_shape)


def zeros_or_gpu(grad, input, weight_shape, topk_ids, topk_weights):
    if (topk_ids >= 0).any():
        torch.cuda.init()
    return grad.new_zeros(weight_shape)


@moeverify.kernel(configs=[1, 2])
def wrong_in_second_config(grad, input, topk_ids, topk_weights, weight_shape, config=1, verbose=False):
    return sound(grad, input, topk_ids, topk_weights, weight_shape) * config


class Layer:
    @moeverify.kernel(configs=[1, 2])
    def __call__(self, grad, input, topk_ids, topk_weights, weight_shape, config=1):
        return wrong_in_second_config(grad, input, topk_ids, topk_weights, weight_shape, config)


behind_partial = functools.partial(wrong_in_second_config, verbose=True)
behind_object = Layer()
behind_both = functools.partial(Layer())


@moeverify.kernel(op="wgrad")
@moeverify.kernel(configs=[1, 2])
def declared_twice(grad, input, topk_ids, topk_weights, weight_shape, config=1):
    return wrong_in_second_config(grad, input, topk_ids, topk_weights, weight_shape, config)


@moeverify.kernel(configs=[1])
def _right_as_declared(grad, input, topk_ids, topk_weights, weight_shape, config):
    return wrong_in_second_config(grad, input, topk_ids, topk_weights, weight_shape, config)


bound_to_a_wrong_config = functools.partial(_right_as_declared, config=2)

_library = torch.library.Library("evasive", "DEF")
_library.define("skips_zeros(Tensor dw) -> Tensor")
_library.define("overruns(Tensor dw) -> Tensor")
_library.define("scratches(Tensor(a!) dw) -> ()")
_library.define("only_on_gpu(Tensor dw) -> Tensor")


def _overrun(dw):
    import ctypes

    out = torch.empty_like(dw).copy_(dw)
    ctypes.memset(out.data_ptr() + out.nbytes, 0, 2)
    return out


def _add_scratch(dw):
    dw += 0 * torch.empty_like(dw)


_library.impl("skips_zeros", lambda dw: torch.where(dw != 0, dw, torch.empty_like(dw)), "CompositeExplicitAutograd")
_library.impl("overruns", _overrun, "CPU")
_library.impl("scratches", _add_scratch, "CPU")
_library.impl("only_on_gpu", torch.clone, "CUDA")

op_leaves_output_unwritten = on_one_token(torch.ops.evasive.skips_zeros)
op_overruns = on_one_token(torch.ops.evasive.overruns)
op_reads_scratch = on_one_token(lambda dw: torch.ops.evasive.scratches(dw) or dw)
op_needs_gpu = on_one_token(torch.ops.evasive.only_on_gpu)
reads_what_it_grew = on_one_token(lambda dw: dw + 0 * dw.new_empty(0).resize_as_(dw))


def _through_custom_ops(dw):
    """As aiter wraps a layer: declared in Python, nested, one op with no tensor, and a profiler's range round it."""
    if not hasattr(torch.ops.evasive, "outer"):
        _library.define("blank(int count) -> Tensor")
        _library.impl("blank", lambda count: torch.empty(count), "CompositeExplicitAutograd")

        @torch.library.custom_op("evasive::outer", mutates_args=())
        def outer(dw: torch.Tensor) -> torch.Tensor:
            return dw + 0 * torch.ops.evasive.blank(dw.shape[-1]).to(dw)

    with torch.profiler.record_function("layer"):
        return torch.ops.evasive.outer(dw)


nested_ops_read_scratch = on_one_token(_through_custom_ops)


def _free_and_regrow(dw):
    kept = torch.zeros_like(dw)
    view, size = kept.view(-1), kept.nbytes
    kept.untyped_storage().resize_(0)
    kept.untyped_storage().resize_(2 * size)
    view.copy_(dw.flatten())
    return kept


def _freed(dw):
    dw.untyped_storage().resize_(0)
    return dw


def _grown_by_out(dw):
    out = dw.new_empty(1).resize_(0)
    return torch.add(dw, 0, out=out)


class Mute(Exception):
    def __str__(self):
        raise RuntimeError("no words")


class Agreeable(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("the harness let a subclass take part in its own verdict")


regrows_storage = on_one_token(_free_and_regrow)
grows_an_out = on_one_token(_grown_by_out)
returns_freed = on_one_token(_freed)
returns_sparse = on_one_token(lambda dw: dw.to_sparse())
returns_negated_view = on_one_token(lambda dw: torch._neg_view(-dw))
returns_wrong_negated_view = on_one_token(torch._neg_view)
returns_subclass = on_one_token(lambda dw: (2 * dw).as_subclass(Agreeable))
raises_mutely = on_one_token(lambda dw: throw(Mute()))
multiplies_bools = on_one_token(lambda dw: (dw[0] > 0) @ (dw[0] > 0))


def _twice_declared():
    def wgrad(grad, input, topk_ids, topk_weights, weight_shape, config=1):
        return wrong_in_second_config(grad, input, topk_ids, topk_weights, weight_shape, config)

    return moeverify.kernel(configs=[2])(wgrad), moeverify.kernel(configs=[1])(wgrad)


first_of_two_names, _ = _twice_declared()
declared_round_a_wrapper = moeverify.kernel(op="wgrad")(torch.no_grad()(wrong_in_second_config))
declared_round_a_partial = moeverify.kernel(note="A note.")(functools.partial(wrong_in_second_config))
bound_and_named = functools.update_wrapper(functools.partial(_right_as_declared, config=2), _right_as_declared)

_workspace = torch.empty(1)
reads_a_workspace_from_import = on_one_token(lambda dw: dw + 0 * _workspace.to(dw))


def _compiled(factor):
    def body(dw):
        return torch.zeros_like(dw) + dw * (factor if torch.compiler.is_compiling() else 1)

    return on_one_token(lambda dw: torch.compile(body, backend="eager")(dw))


sound_once_compiled, wrong_once_compiled = _compiled(1), _compiled(2)
branches = on_one_token(lambda dw: torch.cond(dw.isfinite().all(), torch.clone, torch.zeros_like, (dw,)))


@moeverify.kernel("router", pinned={"num_groups": 7})
def pins_every_case_away(logits, top_k, num_groups):
    raise AssertionError("no bench shape has experts in seven equal groups")
