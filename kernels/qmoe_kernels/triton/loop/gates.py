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
    limit_after: float
    gate_cap: float
    up_cap: float


@device_function
def _capped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(x / CAP)`. Near zero the exponential would cancel, so Taylor's series takes over."""
    if CAP < 3e38:
        z = x * (1.0 / CAP)
        square, e = z * z, tl.exp(-2.0 * tl.abs(z))
        series = 1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        x = tl.where(square < 0.09, x * series, tl.where(x < 0, -CAP, CAP) * (1.0 - e) / (1.0 + e))
    return x


@device_function
def _silu(x: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return _capped(x, G.gate_cap) / (1.0 + tl.exp(-G.alpha * x))


@device_function
def _gelu(x: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))


@device_function
def _gelu_tanh(x: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return x / (1.0 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))


@device_function
def _relu(x: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)


@device_function
def _relu2(x: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return tl.where(x < 0, 0.0, x * x)


_FUNCTIONS = {
    Nonlinearity.SILU: _silu,
    Nonlinearity.GELU: _gelu,
    Nonlinearity.GELU_TANH: _gelu_tanh,
    Nonlinearity.RELU: _relu,
    Nonlinearity.RELU2: _relu2,
}


def gate_of(activation: Activation) -> Gate:
    return Gate(_FUNCTIONS[activation.function], activation.gated, *map(float, activation.constants))


@device_function
def activate(values: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """[channels, rows] -> the same, or half the channels if gated. Comparing keeps NaN, unlike `minimum`."""
    if G.gated:
        HALF: tl.constexpr = values.shape[0] // 2
        ROWS: tl.constexpr = values.shape[1]
        gate, up = values.reshape(HALF // 8, 2, 8, ROWS).permute(0, 2, 3, 1).reshape(HALF, ROWS, 2).split()
        up = _capped(up, G.up_cap)
        if G.limit_after != 0:
            gate = G.function(gate, G)
        if G.limit < 3e38:
            gate = tl.where(gate > G.limit, G.limit, gate)
            up = tl.where(up > G.limit, G.limit, tl.where(up < -G.limit, -G.limit, up))
        if G.limit_after == 0:
            gate = G.function(gate, G)
        values = gate * (up + G.up_offset)
    else:
        values = G.function(values, G)
    return values
