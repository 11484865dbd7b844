"""Stage 2 in PyTorch, one expert at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify_suites.specimens.bases.torch_products import TorchProducts

# Output columns per pass, which keeps the fp32 temporaries small.
_BAND = 512


@dataclass
class TorchStage2(TorchProducts):
    allocate: Callable[[Tensor, tuple[int, ...]], Tensor] = lambda like, shape: like.new_empty(
        shape, dtype=torch.bfloat16
    )
    # From the products, the gates and the bias.
    route: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda products, gates, bias: (products + bias) * gates
    sum_dtype: torch.dtype = torch.float32
    add: Callable[[Tensor, Tensor, Tensor], object] = lambda total, tokens, rows: total.index_add_(0, tokens, rows)
    narrow: Callable[[Tensor], Tensor] = Tensor.bfloat16
    # Whether rows under a zero gate are left out, so that they may hold NaN.
    skips_zero_gates: bool = False

    def __call__(
        self,
        a: Tensor,
        a_scale: Tensor,
        w: Tensor,
        w_scale: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        bias: Tensor | None = None,
        doweight: bool = True,
        inter_dim_pad: int = 0,
    ) -> Tensor:
        (tokens, top_k, inter_dim), model_dim = a.shape, w.shape[1]
        depth = inter_dim - inter_dim_pad
        gates = topk_weights if doweight else torch.ones_like(topk_weights)
        bias = gates.new_zeros(w.shape[:2]) if bias is None else bias
        groups = list(self.groups(topk_ids.masked_fill(gates == 0, -1) if self.skips_zero_gates else topk_ids, len(w)))
        out = self.allocate(w, (tokens, model_dim))
        for first in range(0, model_dim, _BAND):
            band = slice(first, first + _BAND)
            total = w.new_zeros((tokens, min(_BAND, model_dim - first)), dtype=self.sum_dtype)
            for expert, routes in groups:
                token, slot = routes // top_k, routes % top_k
                rows = self.activations(a, a_scale, (token, slot), depth)
                products = self.product(rows, self.weights(w[:, band], w_scale[:, band], expert, depth))
                y = self.route(products, gates[token, slot, None], bias[expert, band])
                self.add(total, token, y.to(self.sum_dtype))
            out[:, band] = self.narrow(total)
        return out
