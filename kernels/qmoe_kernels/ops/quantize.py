"""Quantizing and dequantizing on the device, in one launch each."""

import math

import torch
from torch import Tensor

from qmoe_kernels.backends import default_backend
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.checks import check_float_dtype, check_tensor
from qmoe_kernels.ops.embedding import restore_columns
from qmoe_kernels.ops.library import define
from qmoe_kernels.packed import PackedWeight, Weight, WeightSpec, as_packed
from qmoe_kernels.protocol.backend import get_backend, plain_backend
from qmoe_kernels.protocol.operands import FP8_GROUP, INPUT_SCHEMES, Coded, has_tiled_scales
from qmoe_kernels.quantizers.driver import check_finite
from qmoe_kernels.scale_layout import tiled_shape
from qmoe_kernels.schemes import FP8_BLOCK, SCHEMES, ScaleCode, Scheme, Shift, get_scheme
from qmoe_kernels.tensor import QuantizedTensor


def quantize_activations(x: Tensor, scheme: Scheme | str, input_scale: Tensor | None = None) -> Coded:
    """x [..., K] as codes, block scales and a scale for each row, as far as the scheme has them.

    `fp8-block` means a scale for each 128 of a row. Byte scales come in the 5D layout, for all the rows as
    one matrix. `input_scale` is one float32; without it, or if it is zero, each row gets its own.
    """
    name = scheme if isinstance(scheme, str) else scheme.name
    name = FP8_GROUP.name if name == FP8_BLOCK.name else name
    if name not in INPUT_SCHEMES:
        raise QmoeError(f"activations cannot be quantized to {name!r}; use {', '.join(INPUT_SCHEMES)}")
    if x.ndim == 0 or x.shape[-1] == 0:
        raise QmoeError(f"expected x of shape [..., K] with K above zero, found {list(x.shape)}")
    check_tensor("x", x, x.shape, x.device)
    scheme, lead = INPUT_SCHEMES[name], x.shape[:-1]
    if input_scale is not None and not _has_row_scale(scheme):
        raise QmoeError(f"{name} activations have no tensor-wide scale, so they take no input_scale")
    check_tensor("input_scale", input_scale, (), x.device, (torch.float32,))
    codes, *rest = _quantize_activations(x.detach().reshape(-1, x.shape[-1]), name, input_scale)
    scales = None if scheme.scale_code is ScaleCode.NONE else rest[0]
    if scales is not None and not has_tiled_scales(scheme):
        scales = scales.view(*lead, scales.shape[1])
    return Coded(
        codes.view(*lead, codes.shape[1]), scales, rest[-1].view(lead) if _has_row_scale(scheme) else None
    )


def _has_row_scale(scheme: Scheme) -> bool:
    return scheme.scale_code in (ScaleCode.NONE, ScaleCode.E4M3)


def _activations_kernel(x: Tensor, name: str, input_scale: Tensor | None) -> list[Tensor]:
    if len(x) == 0:
        return _activations_fake(x, name, input_scale)
    coded = get_backend(default_backend(x.device)).quantize_activations(x, INPUT_SCHEMES[name], input_scale)
    return [part.contiguous() for part in coded if part is not None]


def _activations_fake(x: Tensor, name: str, input_scale: Tensor | None) -> list[Tensor]:
    scheme, (rows, width) = INPUT_SCHEMES[name], x.shape
    parts = [x.new_empty((rows, scheme.row_bytes(width)), dtype=torch.uint8)]
    if has_tiled_scales(scheme):
        parts.append(x.new_empty(tiled_shape(rows, scheme.grid(1, width)[1]), dtype=torch.uint8))
    elif scheme.scale_code is ScaleCode.FLOAT:
        parts.append(x.new_empty((rows, scheme.grid(1, width)[1]), dtype=torch.float32))
    return [*parts, x.new_empty(rows, dtype=torch.float32)] if _has_row_scale(scheme) else parts


def quantize_affine(
    weight: Tensor, scheme: Scheme | str, scale: Tensor | None = None, offset: Tensor | None = None
) -> QuantizedTensor:
    """[..., N, K] in a scheme such as `int4-g64`, by MLX's rule or to the given scales and offsets."""
    scheme = get_scheme(scheme)
    if scheme.shift is not Shift.OFFSET or scheme.name not in SCHEMES:
        raise QmoeError(
            f"quantize_affine takes int<bits>-g<group>, not {scheme}; `quantize` takes any scheme"
        )
    if weight.ndim < 2 or weight.numel() == 0:
        raise QmoeError(f"a weight needs a non-empty shape [..., N, K], found {list(weight.shape)}")
    if (scale is None) != (offset is None):
        raise QmoeError("give both scale and offset, or neither")
    check_tensor("weight", weight, weight.shape, weight.device)
    *lead, width = weight.shape
    grid, rows = (*lead, scheme.grid(1, width)[1]), math.prod(lead)
    check_tensor("scale", scale, grid, weight.device)
    if scale is not None:
        check_tensor("offset", offset, grid, weight.device, (scale.dtype,))
    given = [None if part is None else part.detach().reshape(rows, -1) for part in (scale, offset)]
    codes, *found = _quantize_affine(weight.detach().reshape(rows, width), scheme.name, *given)
    if found:
        scale, offset = (part.view(grid) for part in found)
    return QuantizedTensor(scheme, tuple(weight.shape), codes.view(*lead, -1), scale, offset=offset)


def _affine_kernel(weight: Tensor, name: str, scale: Tensor | None, offset: Tensor | None) -> list[Tensor]:
    for tensor in (weight, scale, offset):
        if tensor is not None:
            check_finite(tensor)
    return get_backend(default_backend(weight.device)).quantize_affine(weight, SCHEMES[name], scale, offset)


def _affine_fake(weight: Tensor, name: str, scale: Tensor | None, offset: Tensor | None) -> list[Tensor]:
    scheme, (rows, width) = SCHEMES[name], weight.shape
    grids = [weight.new_empty(rows, scheme.grid(1, width)[1]) for _ in range(2 if scale is None else 0)]
    return [weight.new_empty((rows, scheme.row_bytes(width)), dtype=torch.uint8), *grids]


def dequantize(w: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    """The real weight, from its packed form."""
    w = as_packed(w)
    check_float_dtype("dequantize", dtype)
    if not w.spec.scheme.is_float and (backend := plain_backend(w, w.operands[0])) and w.columns is None:
        return backend.dequantize(w, dtype)
    return restore_columns(_dequantize(w.operands, w.key, dtype), w)


def _dequantize_kernel(operands: list[Tensor], key: str, dtype: torch.dtype) -> Tensor:
    weight = PackedWeight.from_operands(operands, key)
    if 0 in weight.shape:
        return _dequantize_fake(operands, key, dtype)
    return get_backend(weight.spec.backend).dequantize(weight.flatten(), dtype).view(weight.shape)


def _dequantize_fake(operands: list[Tensor], key: str, dtype: torch.dtype) -> Tensor:
    return operands[0].new_empty(WeightSpec.decode(key).shape, dtype=dtype)


_quantize_activations = define("quantize_activations", _activations_kernel, _activations_fake)
_quantize_affine = define("quantize_affine", _affine_kernel, _affine_fake)
_dequantize = define("dequantize", _dequantize_kernel, _dequantize_fake)
