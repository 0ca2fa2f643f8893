"""The ops, as calls into the C++ library. A served token makes about a hundred, so they stay lean."""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qmoe_kernels.activation import Activation, Nonlinearity
from qmoe_kernels.cpu.layout import format_of, packed_shape
from qmoe_kernels.cpu.library import DTYPES, function
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.protocol.operands import Experts

# The arguments that `_weight`, `_bias` and `_rows` give.
_WEIGHT, _BIAS, _ROWS = "ppp", "pi", "piip"
_embedding = function("qmoe_embedding", _WEIGHT + "piipi")
_matmul = function("qmoe_matmul", _WEIGHT + _BIAS + _ROWS)
_grouped_matmul = function("qmoe_grouped_matmul", _WEIGHT + _BIAS + _ROWS + "pipii")
MOE_SIGNATURE = 2 * (_WEIGHT + _BIAS) + _ROWS + "pipiipi"
_fused_moe = function("qmoe_fused_moe", MOE_SIGNATURE)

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


@functools.cache
def _layout(key: str) -> tuple[int, tuple[int, ...], torch.dtype]:
    """The address of a weight's `Format`, and the shape and dtype of its first tensor."""
    spec = WeightSpec.decode(key)
    dtype = spec.scale_dtype if spec.scheme.is_float else torch.uint8
    return ctypes.addressof(format_of(spec)), packed_shape(spec), dtype


def _weight(weight: PackedWeight) -> tuple[int, int, int | None]:
    """The kernels trust these addresses, so this refuses tensors cast, cut or moved since packing."""
    address, shape, dtype = _layout(weight.key)
    packed, row_scale = weight.operands[0], None
    intact = packed.dtype is dtype and packed.shape == shape and packed.is_cpu and packed.is_contiguous()
    if weight.spec.has_row_scale:
        scale = weight.operands[1]
        intact = intact and scale.dtype is torch.float32 and scale.shape == weight.spec.shape[:-1]
        intact, row_scale = intact and scale.is_cpu and scale.is_contiguous(), scale.data_ptr()
    if not intact:
        raise QmoeError(f"a {weight.spec.scheme} weight's tensors changed after it was packed; pack it again")
    return address, packed.data_ptr(), row_scale


def _bias(bias: Tensor | None) -> tuple[int | None, int]:
    return (None, 0) if bias is None else (bias.data_ptr(), DTYPES[bias.dtype])


def _rows(x: Tensor, out: Tensor) -> tuple[int, int, int, int]:
    return x.data_ptr(), DTYPES[x.dtype], x.shape[0], out.data_ptr()


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


def embedding(ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    ids, tokens = ids.contiguous(), ids.shape[0]
    out = ids.new_empty((tokens, weight.shape[1]), dtype=dtype)
    _embedding(*_weight(weight), ids.data_ptr(), DTYPES[ids.dtype], tokens, out.data_ptr(), DTYPES[dtype])
    return out


def matmul(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    x, bias = x.contiguous(), _dense(bias)
    out = x.new_empty((x.shape[0], weight.shape[0]))
    _matmul(*_weight(weight), *_bias(bias), *_rows(x, out))
    return out


def grouped_matmul(
    x: Tensor, weight: PackedWeight, offsets: Tensor, expert_ids: Tensor, bias: Tensor | None
) -> Tensor:
    x, offsets, ids, bias = x.contiguous(), offsets.contiguous(), expert_ids.contiguous(), _dense(bias)
    out = x.new_empty((x.shape[0], weight.shape[1]))
    groups = offsets.data_ptr(), DTYPES[offsets.dtype], ids.data_ptr(), DTYPES[ids.dtype], ids.shape[0]
    _grouped_matmul(*_weight(weight), *_bias(bias), *_rows(x, out), *groups)
    return out


def fused_moe(
    x: Tensor,
    layer: Experts,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    kernel: Callable[..., None] = _fused_moe,
    locate: Callable[[PackedWeight], tuple[int, int, int | None]] = _weight,
) -> Tensor:
    """Experts behind a cache have a `kernel` of their own, and `locate` gives its addresses of a weight."""
    x, ids, shares = x.contiguous(), top_k_index.contiguous(), top_k_weights.contiguous()
    gate_up_bias, down_bias, out = _dense(layer.gate_up_bias), _dense(layer.down_bias), torch.empty_like(x)
    weights = *locate(layer.gate_up), *_bias(gate_up_bias), *locate(layer.down), *_bias(down_bias)
    routing = ids.data_ptr(), DTYPES[ids.dtype], shares.data_ptr(), DTYPES[shares.dtype], ids.shape[1]
    activation = ctypes.addressof(_activation(layer.activation))
    kernel(*weights, *_rows(x, out), *routing, activation, layer.weight_on_input)
    return out
