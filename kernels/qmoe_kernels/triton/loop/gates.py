"""The activation between an expert's projections, applied to the sums before they are stored."""

from dataclasses import dataclass
from typing import Any

import triton.language as tl

from qmoe_kernels.activation import Activation, Nonlinearity
from qmoe_kernels.triton.launching.launch import device_function
from qmoe_kernels.triton.launching.target import Parameters


@dataclass(frozen=True)
class Gate(Parameters):
    """An `Activation` for a kernel."""

    function: Any
    gated: bool
    alpha: float
    limit: float
    up_offset: float


@device_function
def _silu(x: tl.tensor, ALPHA: tl.constexpr) -> tl.tensor:
    return x / (1.0 + tl.exp(-ALPHA * x))


@device_function
def _gelu(x: tl.tensor, ALPHA: tl.constexpr) -> tl.tensor:
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))


@device_function
def _gelu_tanh(x: tl.tensor, ALPHA: tl.constexpr) -> tl.tensor:
    return x / (1.0 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))


@device_function
def _relu(x: tl.tensor, ALPHA: tl.constexpr) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)


@device_function
def _relu2(x: tl.tensor, ALPHA: tl.constexpr) -> tl.tensor:
    return tl.where(x < 0, 0.0, x * x)


_FUNCTIONS = {
    Nonlinearity.SILU: _silu,
    Nonlinearity.GELU: _gelu,
    Nonlinearity.GELU_TANH: _gelu_tanh,
    Nonlinearity.RELU: _relu,
    Nonlinearity.RELU2: _relu2,
}


def gate_of(activation: Activation) -> Gate:
    numbers = map(float, (activation.alpha, activation.limit, activation.up_offset))
    return Gate(_FUNCTIONS[activation.function], activation.gated, *numbers)


@device_function
def activate(values: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """[channels, rows] -> the same, or half the channels if gated. Comparing keeps NaN, unlike `minimum`."""
    if G.gated:
        HALF: tl.constexpr = values.shape[0] // 2
        ROWS: tl.constexpr = values.shape[1]
        gate, up = values.reshape(HALF // 8, 2, 8, ROWS).permute(0, 2, 3, 1).reshape(HALF, ROWS, 2).split()
        if G.limit < 3e38:
            gate = tl.where(gate > G.limit, G.limit, gate)
            up = tl.where(up > G.limit, G.limit, tl.where(up < -G.limit, -G.limit, up))
        values = G.function(gate, G.alpha) * (up + G.up_offset)
    else:
        values = G.function(values, G.alpha)
    return values
