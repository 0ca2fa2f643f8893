"""The nonlinearity between an expert's two projections."""

import math
from dataclasses import dataclass
from enum import StrEnum

import torch
import torch.nn.functional as F
from torch import Tensor


class Nonlinearity(StrEnum):
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    RELU = "relu"
    RELU2 = "relu2"


@dataclass(frozen=True)
class Activation:
    """`f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, or `f(up)` when not gated.

    Gate is the first half of the input. `alpha` applies to SiLU alone: `f(g) = g * sigmoid(alpha * g)`.
    """

    function: Nonlinearity = Nonlinearity.SILU
    gated: bool = True
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "function", Nonlinearity(self.function))

    def __call__(self, projected: Tensor) -> Tensor:
        if not self.gated:
            return self._function(projected)
        gate, up = projected.chunk(2, dim=-1)
        up = up.clamp(-self.limit, self.limit) + self.up_offset
        return self._function(gate.clamp(max=self.limit)) * up

    def _function(self, x: Tensor) -> Tensor:
        if self.function is Nonlinearity.SILU:
            return x * torch.sigmoid(self.alpha * x)
        if self.function is Nonlinearity.RELU:
            return x.relu()
        if self.function is Nonlinearity.RELU2:
            return x.relu().square()
        return F.gelu(x, approximate="tanh" if self.function is Nonlinearity.GELU_TANH else "none")


SWIGLU = Activation()
CLAMPED_SWIGLU = Activation(alpha=1.702, limit=7.0, up_offset=1.0)
"""gpt-oss's activation."""
