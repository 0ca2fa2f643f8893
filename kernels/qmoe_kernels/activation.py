"""The nonlinearity between an expert's two projections."""

import functools
import math
from dataclasses import dataclass
from enum import StrEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.errors import QmoeError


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
    With `limit_after`, the first factor is `min(f(gate), limit)`. A cap is a soft limit, `c * tanh(x / c)`:
    `up_cap` bounds up before the clamp, and `gate_cap` bounds the g that SiLU's sigmoid multiplies.
    """

    function: Nonlinearity = Nonlinearity.SILU
    gated: bool = True
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0
    # Older pickles lack the fields below, and so read these defaults.
    limit_after: bool = False
    gate_cap: float = math.inf
    up_cap: float = math.inf

    def __post_init__(self) -> None:
        object.__setattr__(self, "function", Nonlinearity(self.function))
        if not (self.gate_cap > 0 and self.up_cap > 0):
            raise QmoeError(f"an activation's caps must be positive, found {self.gate_cap} and {self.up_cap}")
        if self.gate_cap < math.inf and self.function is not Nonlinearity.SILU:
            raise QmoeError(f"gate_cap applies to silu alone, not to {self.function}")

    @property
    def constants(self) -> list[float]:
        """The fields after `gated`, in order."""
        return [self.alpha, self.limit, self.up_offset, float(self.limit_after), self.gate_cap, self.up_cap]

    @property
    def arguments(self) -> tuple[str, bool, list[float]]:
        """As a torch op can take it. `activation_from` is the inverse."""
        return self.function.value, self.gated, self.constants

    def __call__(self, projected: Tensor) -> Tensor:
        if not self.gated:
            return self._function(projected)
        gate, up = projected.chunk(2, dim=-1)
        if self.limit == math.inf and not self.up_offset:
            return self._function(gate) * _capped(up, self.up_cap)
        up = _capped(up, self.up_cap).clamp(-self.limit, self.limit) + self.up_offset
        if self.limit_after:
            return self._function(gate).clamp(max=self.limit) * up
        return self._function(gate.clamp(max=self.limit)) * up

    def _function(self, x: Tensor) -> Tensor:
        if self.function is Nonlinearity.SILU:
            return _capped(x, self.gate_cap) * torch.sigmoid(x if self.alpha == 1 else self.alpha * x)
        if self.function is Nonlinearity.RELU:
            return x.relu()
        if self.function is Nonlinearity.RELU2:
            return x.relu().square()
        return F.gelu(x, approximate="tanh" if self.function is Nonlinearity.GELU_TANH else "none")


def _capped(x: Tensor, cap: float) -> Tensor:
    return x if cap == math.inf else cap * torch.tanh(x / cap)


activation_from = functools.cache(Activation)

SWIGLU = Activation()
CLAMPED_SWIGLU = Activation(alpha=1.702, limit=7.0, up_offset=1.0)
"""gpt-oss's activation."""
