"""The activations of stage 1."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

ACTIVATIONS = ("silu", "gelu", "swiglu", "situv2", "gelu_tanh", "relu2")
SWIGLU_ALPHA = 1.702
SWIGLU_DEFAULT_LIMIT = 7.0


@dataclass(frozen=True)
class Activation:
    """h = ramp(g) * switch(g) * up(u). No factor ever decreases, so intervals pass through each.

    With u = 1 it is ungated.
    """

    name: str = "silu"
    swiglu_limit: float | None = None
    situ_beta: float = 4.0
    situ_linear_beta: float = 25.0

    def __post_init__(self) -> None:
        if self.name not in ACTIVATIONS:
            raise ValueError(f"unknown activation {self.name!r}; choose from {', '.join(ACTIVATIONS)}")

    def __call__(self, g: Tensor, u: Tensor) -> Tensor:
        return self.ramp(g) * self.switch(g) * self.up(u)

    @property
    def limit(self) -> float:
        if self.name == "swiglu":
            return SWIGLU_DEFAULT_LIMIT if self.swiglu_limit is None else self.swiglu_limit
        if self.name == "situv2":
            return math.inf
        return self.swiglu_limit or math.inf

    def ramp(self, g: Tensor) -> Tensor:
        if self.name == "situv2":
            return self.situ_beta * torch.tanh(g / self.situ_beta)
        return g.clamp(0 if self.name == "relu2" else -math.inf, self.limit)

    def switch(self, g: Tensor) -> Tensor:
        g = g.clamp(max=self.limit)
        if self.name == "gelu":
            return 0.5 * torch.erfc(-g / math.sqrt(2))
        if self.name == "gelu_tanh":
            return torch.sigmoid(math.sqrt(8 / math.pi) * (g + 0.044715 * g**3))
        if self.name == "relu2":
            return g.relu()
        return torch.sigmoid(SWIGLU_ALPHA * g if self.name == "swiglu" else g)

    def gate_slope(self, g: Tensor) -> Tensor:
        """The derivative of ramp(g) * switch(g). At a limit it is that from within."""
        switch = self.switch(g)
        match self.name:
            case "situv2":
                raise ValueError("situv2 has no backward pass here")
            case "relu2":
                slope = 2 * switch
            case "gelu":
                slope = switch + g * torch.exp(-(g**2) / 2) / math.sqrt(2 * math.pi)
            case "gelu_tanh":
                slope = switch * (1 + g * (1 - switch) * math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * g**2))
            case _:
                slope = switch * (1 + g * (1 - switch) * (SWIGLU_ALPHA if self.name == "swiglu" else 1))
        return slope * (g <= self.limit)

    def up_slope(self, u: Tensor) -> Tensor:
        return (u.abs() <= self.limit).to(u.dtype)

    def up(self, u: Tensor) -> Tensor:
        if self.name == "situv2":
            return self.situ_linear_beta * torch.tanh(u / self.situ_linear_beta)
        u = u.clamp(-self.limit, self.limit)
        return u + 1 if self.name == "swiglu" else u
