"""The products of a training step on grouped and quantised rows, and a differentiable layer, in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from moeverify_references import Activation
from moeverify_suites.specimens.bases.groups import Groups, groups_of_ids
from moeverify_suites.specimens.bases.torch_formats import Stored


def summed_down(name: str) -> str:
    """MX blocks lie along the summed axis."""
    return "mx.32x1" if name.startswith("mx") else name


@dataclass
class PaddedWgrad:
    """It is not told where a group's rows end, so it sums the padding too."""

    # From a group's first row and its rows, those whose scales they get.
    scale_rows: Callable[[int, Tensor], Tensor] = lambda start, rows: rows
    scales: Callable[[Tensor], Tensor] = lambda scales: scales
    # From the starts and the number of rows, each group's span.
    spans: Callable[[list[int], int], list[tuple[int, int]]] = lambda starts, rows: list(pairwise(starts))

    def __call__(
        self,
        grad: Tensor,
        grad_scale: Tensor,
        a_format: str,
        input: Tensor,
        input_scale: Tensor,
        w_format: str,
        padded_starts: Tensor,
        block_size_m: int,
    ) -> Tensor:
        dw = grad.new_zeros((len(padded_starts) - 1, grad.shape[1], input.shape[1]), dtype=torch.bfloat16)
        operands = [
            Stored(summed_down(a_format), grad, self.scales(grad_scale)),
            Stored(summed_down(w_format), input, input_scale),
        ]
        parts = [(each.elements(), each.scales(each.values.shape)) for each in operands]
        for expert, (start, end) in enumerate(self.spans(padded_starts.tolist(), len(grad))):
            if end > start:
                rows = torch.arange(start, end, device=grad.device)
                left, right = (elements[rows] * scales[self.scale_rows(start, rows)] for elements, scales in parts)
                dw[expert] = left.T @ right
        return dw


@dataclass
class GroupedWgrad:
    """It gathers its input, and takes grad sorted."""

    # From a group's routes and top_k, the rows of the input.
    input_rows: Callable[[Tensor, int], Tensor] = lambda routes, top_k: routes // top_k
    # From a group's rows of grad and their gates, the bias gradient.
    bias_sum: Callable[[Tensor, Tensor], Tensor] = lambda rows, gates: (rows * gates).sum(0)
    allocate: Callable[..., Tensor] = Tensor.new_zeros

    def __call__(
        self,
        grad: Tensor,
        input: Tensor,
        group_starts: Tensor,
        gather_index: Tensor,
        row_weights: Tensor,
        top_k: int,
        bias_grad: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        dw = self.allocate(grad, (len(group_starts) - 1, grad.shape[1], input.shape[1]))
        db = grad.new_zeros(dw.shape[:2], dtype=torch.float32)
        for expert, (start, end) in enumerate(pairwise(group_starts.tolist())):
            if end > start:
                rows, gates = grad[start:end].float(), row_weights[start:end, None]
                dw[expert] = (rows * gates).T @ input[self.input_rows(gather_index[start:end], top_k)].float()
                db[expert] = self.bias_sum(rows, gates)
        return (dw, db) if bias_grad else dw


def with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    """Has the first one's value, and passes its gradient on as the second would."""
    return value.detach() + (other - other.detach())


def eager_activation(activation: Activation, g: Tensor, u: Tensor) -> Tensor:
    """In the operands' dtype, as model code writes it."""
    g, u = g.clamp(max=activation.limit), activation.up(u)
    if activation.name == "swiglu":
        return g * torch.sigmoid(1.702 * g) * u
    return (torch.nn.functional.silu(g) if activation.name == "silu" else torch.nn.functional.gelu(g)) * u


def fused_activation(activation: Activation, g: Tensor, u: Tensor) -> Tensor:
    return eager_activation(activation, g.float(), u.float()).to(g.dtype)


@dataclass
class TrainingLayer:
    """Each product is rounded to the operands' dtype, and a token's routes are summed in fp32."""

    groups: Callable[[Tensor, int], Groups] = groups_of_ids
    activate: Callable[[Activation, Tensor, Tensor], Tensor] = fused_activation
    # From y and the gates.
    gate: Callable[[Tensor, Tensor], Tensor] = lambda y, gates: y * gates
    # What the layer reads in place of x, w1, w2 and the gates.
    read: Callable[..., tuple[Tensor, ...]] = lambda *inputs: inputs

    def __call__(
        self,
        x: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        activation: str = "silu",
        swiglu_limit: float | None = None,
    ) -> Tensor:
        x, w1, w2, topk_weights = self.read(x, w1, w2, topk_weights)
        wide, firsts, seconds = x.float(), w1.unbind(), w2.unbind()
        out = torch.zeros_like(wide)
        for expert, routes in self.groups(topk_ids, len(w1)):
            tokens = routes // topk_ids.shape[1]
            z = _product(wide[tokens].to(x.dtype), firsts[expert])
            y = _product(self.activate(Activation(activation, swiglu_limit), *z.chunk(2, 1)), seconds[expert])
            out = out.index_add(0, tokens, self.gate(y, topk_weights.flatten()[routes, None]).float())
        return out.to(x.dtype)


def _product(rows: Tensor, weights: Tensor) -> Tensor:
    return (rows.float() @ weights.float().T).to(rows.dtype)
