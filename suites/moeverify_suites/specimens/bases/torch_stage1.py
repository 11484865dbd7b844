"""Stage 1 in PyTorch, one expert at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify_references import Activation, decode_e8m0, encode
from moeverify_references.formats import FORMAT_OF_DTYPE, FloatFormat
from moeverify_references.mx import BLOCK, in_blocks, scale_codes
from moeverify_suites.specimens.bases.torch_products import TorchProducts


@dataclass
class TorchStage1(TorchProducts):
    # From the products, the gates and the bias.
    preactivation: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda products, gates, bias: products * gates + bias
    gate_and_up: Callable[[Tensor], tuple[Tensor, ...]] = lambda z: z.chunk(2, dim=1)
    settings: Callable[[Activation], Activation] = lambda activation: activation
    clamp_gate: Callable[[Tensor, float], Tensor] = lambda g, limit: g.clamp(max=limit)
    sigmoid: Callable[[Tensor], Tensor] = torch.sigmoid
    tanh: Callable[[Tensor], Tensor] = torch.tanh
    normal_cdf: Callable[[Tensor], Tensor] = lambda x: 0.5 * (1 + torch.erf(x * math.sqrt(0.5)))
    swiglu_alpha: float = 1.702
    before_mx: Callable[[Tensor], Tensor] = lambda h: h
    block_maximum: Callable[[Tensor], Tensor] = lambda blocks: blocks.abs().amax(-1)
    scale_rule: Callable[[Tensor, FloatFormat], Tensor] = scale_codes
    encode: Callable[[Tensor, FloatFormat], Tensor] = encode

    def __call__(
        self,
        a: Tensor,
        a_scale: Tensor,
        w: Tensor,
        w_scale: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        activation: str = "silu",
        swiglu_limit: float | None = None,
        situ_beta: float = 4.0,
        situ_linear_beta: float = 25.0,
        bias: Tensor | None = None,
        doweight: bool = False,
        inter_dim_pad: int = 0,
        requantize: bool = True,
    ) -> Tensor | tuple[Tensor, Tensor]:
        settings = self.settings(Activation(activation, swiglu_limit, situ_beta, situ_linear_beta))
        inter_dim, depth, top_k = w.shape[1] // 2, a.shape[1], topk_ids.shape[1]
        width = inter_dim - inter_dim_pad
        gates = topk_weights if doweight else torch.ones_like(topk_weights)
        bias = gates.new_zeros(w.shape[:2]) if bias is None else bias
        out = w.new_empty((*topk_ids.shape, inter_dim), dtype=torch.uint8 if requantize else torch.bfloat16)
        out_scale = w.new_empty((*topk_ids.shape, inter_dim // BLOCK))
        for expert, routes in self.groups(topk_ids, len(w)):
            token, slot = routes // top_k, routes % top_k
            rows, weights = self.activations(a, a_scale, (token,), depth), self.weights(w, w_scale, expert, depth)
            z = self.preactivation(self.product(rows, weights), gates[token, slot, None], bias[expert])
            h = self._activated(settings, *self.gate_and_up(z))[:, :width]
            if requantize:
                codes, scales = self._quantized(self.before_mx(h), FORMAT_OF_DTYPE[a.dtype])
                out[token, slot, :width], out_scale[token, slot, : width // BLOCK] = codes, scales
            else:
                out[token, slot, :width] = h.bfloat16()
        return (out.view(a.dtype), out_scale) if requantize else out

    def _activated(self, settings: Activation, g: Tensor, u: Tensor) -> Tensor:
        if settings.name == "situv2":
            beta, linear_beta = settings.situ_beta, settings.situ_linear_beta
            return beta * self.tanh(g / beta) * self.sigmoid(g) * (linear_beta * self.tanh(u / linear_beta))
        g, u = self.clamp_gate(g, settings.limit), u.clamp(-settings.limit, settings.limit)
        if settings.name == "swiglu":
            return g * self.sigmoid(self.swiglu_alpha * g) * (u + 1)
        return g * (self.normal_cdf(g) if settings.name == "gelu" else self.sigmoid(g)) * u

    def _quantized(self, h: Tensor, fmt: FloatFormat) -> tuple[Tensor, Tensor]:
        blocks = in_blocks(h)
        scales = self.scale_rule(self.block_maximum(blocks), fmt)
        return self.encode(blocks / decode_e8m0(scales)[..., None], fmt).flatten(-2), scales
