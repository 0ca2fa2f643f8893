"""Weights, biases and rows of activations, as the C++ library takes them."""

import ctypes
import functools

import torch
from torch import Tensor

from qmoe_kernels.cpu.layout import format_of, packed_shape
from qmoe_kernels.cpu.library import DTYPES
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.packed import PackedWeight, WeightSpec

WEIGHT, BIAS, ROWS = "ppp", "pi", "piip"
"""The signatures of what the functions below give."""


@functools.cache
def _layout(key: str) -> tuple[int, tuple[int, ...], torch.dtype]:
    """The address of a weight's `Format`, and the shape and dtype of its first tensor."""
    spec = WeightSpec.decode(key)
    dtype = spec.scale_dtype if spec.scheme.is_float else torch.uint8
    return ctypes.addressof(format_of(spec)), packed_shape(spec), dtype


def weight_arguments(weight: PackedWeight) -> tuple[int, int, int | None]:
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


def bias_arguments(bias: Tensor | None) -> tuple[int | None, int]:
    return (None, 0) if bias is None else (bias.data_ptr(), DTYPES[bias.dtype])


def row_arguments(x: Tensor, out: Tensor) -> tuple[int, int, int, int]:
    return x.data_ptr(), DTYPES[x.dtype], x.numel() // x.shape[-1], out.data_ptr()


def contiguous(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()
