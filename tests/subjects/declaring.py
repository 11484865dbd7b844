"""Kernels that declare formats and conventions, or could."""

import torch
import triton
import triton.language as tl

import moeverify
from moeverify_kernels import moe_gemm
from moeverify_suites.specimens.bases.torch_formats import Stored, TorchGemm

INT8 = [("int8.row", "int8.row")]


def product(a, w, topk_ids):
    return TorchGemm().by_route(Stored("bf16", a), Stored("bf16", w), topk_ids).to(a.dtype)


@moeverify.kernel("gemm")
def asserts_a_limit(a, w, topk_ids):
    assert a.shape[1] % 64 == 0, "K must be a multiple of 64"
    return product(a, w, topk_ids)


@moeverify.kernel("gemm", refuses_with=[AssertionError])
def refuses_by_asserting(a, w, topk_ids):
    return asserts_a_limit(a, w, topk_ids)


@triton.jit
def _asserting(a):
    tl.static_assert(a is None)


@moeverify.kernel("gemm", refuses_with=[AssertionError])
def asserts_on_the_device(a, w, topk_ids):
    _asserting[(1,)](a)


@moeverify.kernel("gemm")
def needs_a_gpu(a, w, topk_ids):
    assert a.is_cuda
    assert torch.cuda.is_available()
    return product(a.to("cuda"), w, topk_ids)


@moeverify.kernel("gemm")
def copies_its_weights(a, w, topk_weights, sorted_token_ids, expert_ids, num_tokens_post_padded):
    return moe_gemm(a, w.clone(), topk_weights, sorted_token_ids, expert_ids, num_tokens_post_padded)


@moeverify.kernel("gemm")
def returns_and_leaves_out_alone(a, w, topk_ids, out):
    return product(a, w, topk_ids)


@moeverify.kernel("gemm")
def adds_to_junk(a, w, topk_ids, out):
    out += product(a, w, topk_ids)


@moeverify.kernel("gemm", out_holds="zeros")
def adds_to_zeros(a, w, topk_ids, out):
    adds_to_junk(a, w, topk_ids, out)


def released_with_an_optional_out(grad, input, topk_ids, topk_weights, weight_shape, out=None, group_sizes=None):
    assert out is None
    assert group_sizes is None
    one_hot = (topk_ids[..., None] == torch.arange(weight_shape[0], device=grad.device)) * topk_weights[..., None]
    return torch.einsum("tse,tn,tk->enk", one_hot.double(), grad.double(), input.double()).to(grad.dtype)


@moeverify.kernel("gemm")
def floors_its_tiles(a, w, topk_ids, tile_config):
    depth = a.shape[1] // tile_config["BLOCK_SIZE_K"] * tile_config["BLOCK_SIZE_K"]
    return product(a[:, :depth], w[..., :depth], topk_ids)


@moeverify.kernel("gemm", operand_formats=INT8)
def gathers_and_scatters(a, a_scale, w, w_scale, group_starts, gather_index, scatter_index, top_k):
    rows = torch.arange(len(gather_index), device=a.device)
    experts, tokens = torch.searchsorted(group_starts, rows, right=True)[:, None] - 1, gather_index // top_k
    y = TorchGemm().by_route(Stored("int8.row", a[tokens], a_scale[tokens]), Stored("int8.row", w, w_scale), experts)
    return y[scatter_index, 0].view(len(a), top_k, w.shape[1]).bfloat16()


def aligns_dropped_routes_first(topk_ids, num_experts, block_size_m):
    from moeverify_references import align_routes

    ids, experts, total = align_routes(topk_ids + 1, num_experts + 1, block_size_m)
    return ids, experts - 1, total


@moeverify.kernel("align", dropped_routes="first")
def declares_dropped_routes_first(topk_ids, num_experts, block_size_m):
    return aligns_dropped_routes_first(topk_ids, num_experts, block_size_m)
