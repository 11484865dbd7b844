"""Taking a layer's gradients through autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from moeverify.outcome import Finding, Status


def differentiated(
    layer: Callable[[dict[str, Any]], object], arguments: dict[str, Any], names: Sequence[str]
) -> tuple[Tensor, ...]:
    """Its output, and the gradient of each of these arguments, where `grad` is that of the output."""
    grad, leaves = arguments["grad"], {name: arguments[name].detach().requires_grad_() for name in names}
    # In this thread, the backward pass meets the same hostile allocator and hooks as the forward one.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        out = layer({name: leaves.get(name, value) for name, value in arguments.items() if name != "grad"})
        if not isinstance(out, Tensor) or out.shape != grad.shape:
            found = f"shape {tuple(out.shape)}" if isinstance(out, Tensor) else type(out).__name__
            raise Finding(Status.MISMATCH, f"returned {found}, not a tensor of shape {tuple(grad.shape)}")
        gradients: Sequence[Tensor | None] = [None] * len(leaves)
        if out.requires_grad:
            # Given tensors, `grad` would leave the active torch function modes while it runs.
            edges = [get_gradient_edge(leaf) for leaf in leaves.values()]
            gradients = torch.autograd.grad([get_gradient_edge(out)], edges, [grad], allow_unused=True)
    pairs = zip(gradients, leaves.values(), strict=True)
    return out.detach(), *(torch.zeros_like(leaf) if found is None else found for found, leaf in pairs)
