"""Whole layers of experts, as calls into the C++ library."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.activation import Activation, Nonlinearity
from qmoe_kernels.cpu.arguments import (
    ROWS,
    WEIGHT,
    bias_arguments,
    contiguous,
    row_arguments,
    weight_arguments,
)
from qmoe_kernels.cpu.host_arguments import Pointer, address, dense
from qmoe_kernels.cpu.layout import format_of
from qmoe_kernels.cpu.library import DTYPES, function
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.protocol.operands import Bank, Experts

_ROUTING = "pipii"
SIGNATURE = "pi" + ROWS + _ROUTING + "pipi"
_fused_moe = function("qmoe_fused_moe", SIGNATURE)
_backward = function("qmoe_moe_backward", 2 * WEIGHT + ROWS + _ROUTING + "ppip")


class Kernel(NamedTuple):
    """Experts behind a cache have a `call` of their own, and `locate` gives its addresses of a weight."""

    call: Callable[..., None] = _fused_moe
    locate: Callable[[PackedWeight], tuple[int, int, int | None]] = weight_arguments


_RESIDENT = Kernel()
_MAX_SLICE = 256
_NO_WEIGHT = (None, None, None, None, 0)
_NONLINEARITIES = (
    Nonlinearity.SILU,
    Nonlinearity.GELU,
    Nonlinearity.GELU_TANH,
    Nonlinearity.RELU,
    Nonlinearity.RELU2,
)


class _Activation(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("function", "gated")),
        *((name, ctypes.c_float) for name in ("alpha", "limit", "up_offset")),
        *((name, ctypes.c_float) for name in ("limit_after", "gate_cap", "up_cap")),
    )


@functools.cache
def _activation(activation: Activation) -> _Activation:
    code = _NONLINEARITIES.index(activation.function)
    return _Activation(code, activation.gated, *activation.constants)


class _Bank(ctypes.Structure):
    _fields_ = (
        *(
            (f"{weight}_{field}", ctypes.c_int64 if field == "bias_dtype" else ctypes.c_void_p)
            for weight in ("gate", "up", "down")
            for field in ("format", "weights", "row_scale", "bias", "bias_dtype")
        ),
        ("slots", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )
    held: tuple[object, ...]


def _linked(bank: Bank, experts: int, following: Pointer | None, kernel: Kernel) -> Pointer:
    (gate, *apart), inward, outward = bank.gate_up, contiguous(bank.gate_up_bias), contiguous(bank.down_bias)
    slots = None if bank.slots is None else dense(bank.slots, torch.int64, (experts + 2,))
    up: tuple[int | None, ...] = _NO_WEIGHT
    if apart:
        up = (
            *kernel.locate(apart[0]),
            *bias_arguments(None if inward is None else inward[:, gate.shape[1] :]),
        )
    down = *kernel.locate(bank.down), *bias_arguments(outward)
    struct = _Bank(*kernel.locate(gate), *bias_arguments(inward), *up, *down, address(slots), following)
    struct.held = inward, outward, slots, following
    return Pointer.to(struct)


def _routing(ids: Tensor, shares: Tensor) -> tuple[int, ...]:
    return ids.data_ptr(), DTYPES[ids.dtype], shares.data_ptr(), DTYPES[shares.dtype], ids.shape[1]


def fuses_banks(banks: Sequence[Sequence[WeightSpec]]) -> bool:
    """Gate and up must be whole, and a slice of the kernel must hold whole spans of every down."""
    widths, spans = {bank[-1].shape[1:] for bank in banks}, [format_of(bank[-1]).span for bank in banks]
    return (
        len(widths) == 1
        and all(0 not in down.shape for *_, down in banks)
        and all(
            len(parts) == 1 or [x.shape[1] for x in parts] == 2 * [down.shape[2]] for *parts, down in banks
        )
        and math.lcm(32, *spans) <= _MAX_SLICE
    )


def fused_banks(
    x: Tensor,
    banks: Sequence[Bank],
    top_k_index: Tensor,
    top_k_weights: Tensor,
    experts: int,
    activation: Activation,
    weight_on_input: bool,
    saved: Tensor | None = None,
    kernel: Kernel = _RESIDENT,
) -> Tensor:
    x, ids, shares, first = x.contiguous(), top_k_index.contiguous(), top_k_weights.contiguous(), None
    for bank in reversed(banks):
        first = _linked(bank, experts, first, kernel)
    out, settings = torch.empty_like(x), (ctypes.addressof(_activation(activation)), weight_on_input)
    kernel.call(
        first, experts, *row_arguments(x, out), *_routing(ids, shares), *settings, *bias_arguments(saved)
    )
    return out


def fused_moe(
    x: Tensor,
    layer: Experts,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    saved: Tensor | None = None,
) -> Tensor:
    bank = Bank([layer.gate_up], layer.down, layer.gate_up_bias, layer.down_bias)
    settings = layer.down.shape[0], layer.activation, layer.weight_on_input
    return fused_banks(x, [bank], top_k_index, top_k_weights, *settings, saved)


def fuses_gradient(layer: Experts) -> bool:
    kind = layer.activation
    return not layer.weight_on_input and not kind.limit_after and kind.gate_cap == kind.up_cap == math.inf


def forward(
    x: Tensor,
    layer: Experts,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    run: Callable[..., Tensor] = fused_moe,
) -> tuple[Tensor, Tensor]:
    """Float16 lacks the range for what lies between the projections."""
    dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
    projected = x.new_empty((top_k_index.numel(), layer.gate_up.shape[1]), dtype=dtype)
    return run(x, layer, top_k_index, top_k_weights, projected), projected


def backward(
    grad: Tensor, layer: Experts, top_k_index: Tensor, top_k_weights: Tensor, projected: Tensor
) -> tuple[Tensor, Tensor]:
    grad, ids, shares = grad.contiguous(), top_k_index.contiguous(), top_k_weights.contiguous()
    x_grad, shares_grad = torch.empty_like(grad), torch.zeros_like(shares, dtype=torch.float32)
    projected = projected.contiguous()
    _backward(
        *(*weight_arguments(layer.gate_up), *weight_arguments(layer.down), *row_arguments(grad, x_grad)),
        *(*_routing(ids, shares), ctypes.addressof(_activation(layer.activation))),
        *(*bias_arguments(projected), shares_grad.data_ptr()),
    )
    if layer.down_bias is not None:
        shares_grad += F.pad(grad.float() @ layer.down_bias.float().T, (1, 1)).gather(1, ids.long() + 1)
    return x_grad, shares_grad.to(shares.dtype)
