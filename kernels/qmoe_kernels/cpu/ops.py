"""The matmuls, as calls into the C++ library. A served token makes about a hundred, so they stay lean."""

import ctypes
import functools
from enum import IntEnum

import torch
from torch import Tensor

from qmoe_kernels.cpu.arguments import (
    BIAS,
    ROWS,
    WEIGHT,
    bias_arguments,
    contiguous,
    row_arguments,
    weight_arguments,
)
from qmoe_kernels.cpu.layout import format_of
from qmoe_kernels.cpu.library import DTYPES, function
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.protocol.operands import Coded, has_tiled_scales
from qmoe_kernels.protocol.options import CallOptions
from qmoe_kernels.schemes import Scheme

_embedding = function("qmoe_embedding", WEIGHT + "piipi")
_matmul = function("qmoe_matmul", WEIGHT + BIAS + ROWS + "i")
_grouped_matmul = function("qmoe_grouped_matmul", WEIGHT + BIAS + ROWS + "pipiii")
_coded_matmul = function("qmoe_coded_matmul", "ppppppipi")
_dequantize = function("qmoe_dequantize", WEIGHT + "pi")


class _Product(IntEnum):
    """`Kind` in csrc/matmul.cpp."""

    PLAIN = 0
    COARSE = 1
    TRANSPOSED = 2


def embedding(ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    ids, tokens = ids.contiguous(), ids.shape[0]
    out = ids.new_empty((tokens, weight.shape[1]), dtype=dtype)
    _embedding(
        *weight_arguments(weight), ids.data_ptr(), DTYPES[ids.dtype], tokens, out.data_ptr(), DTYPES[dtype]
    )
    return out


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    out = weight.operands[0].new_empty(weight.shape, dtype=dtype)
    _dequantize(*weight_arguments(weight), out.data_ptr(), DTYPES[dtype])
    return out


def matmul(x: Tensor, weight: PackedWeight, bias: Tensor | None, kind: _Product = _Product.PLAIN) -> Tensor:
    x, bias = x.contiguous(), contiguous(bias)
    out = x.new_empty((*x.shape[:-1], weight.shape[kind is _Product.TRANSPOSED]))
    _matmul(*weight_arguments(weight), *bias_arguments(bias), *row_arguments(x, out), kind)
    return out


def coarse_matmul(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    return matmul(x, weight, bias, _Product.COARSE)


def transposed_matmul(x: Tensor, weight: PackedWeight) -> Tensor:
    return matmul(x, weight, None, _Product.TRANSPOSED)


def grouped_matmul(
    x: Tensor,
    weight: PackedWeight,
    offsets: Tensor,
    expert_ids: Tensor,
    bias: Tensor | None,
    kind: _Product = _Product.PLAIN,
) -> Tensor:
    x, offsets, ids, bias = x.contiguous(), offsets.contiguous(), expert_ids.contiguous(), contiguous(bias)
    out = x.new_empty((x.shape[0], weight.shape[1 + (kind is _Product.TRANSPOSED)]))
    groups = offsets.data_ptr(), DTYPES[offsets.dtype], ids.data_ptr(), DTYPES[ids.dtype], ids.shape[0]
    _grouped_matmul(*weight_arguments(weight), *bias_arguments(bias), *row_arguments(x, out), *groups, kind)
    return out


def transposed_grouped_matmul(x: Tensor, weight: PackedWeight, offsets: Tensor, expert_ids: Tensor) -> Tensor:
    return grouped_matmul(x, weight, offsets, expert_ids, None, _Product.TRANSPOSED)


@functools.cache
def _coded_format(scheme: Scheme, shape: tuple[int, ...]) -> int:
    scale_dtype = torch.uint8 if has_tiled_scales(scheme) else torch.float32
    return ctypes.addressof(format_of(WeightSpec("cpu", scheme, shape, scale_dtype)))


def coded_matmul(
    a: Coded, b: Coded, schemes: tuple[Scheme, Scheme], width: int, options: CallOptions
) -> Tensor:
    (*lead, rows, _), height = b.codes.shape, a.codes.shape[-2]
    dtype = options.dtype if options.dtype and options.epilogue is None else torch.float32
    parts, out = (
        [contiguous(part) for part in (*a, b.codes, b.scales)],
        b.codes.new_empty((*lead, height, rows), dtype=dtype),
    )
    if not all(part is None or part.is_cpu for part in parts):
        raise QmoeError(f"the CPU kernels cannot run operands on {b.codes.device}")
    addresses = [None if part is None else part.data_ptr() for part in parts]
    _coded_matmul(
        _coded_format(schemes[1], (*lead, rows, width)), *addresses, height, out.data_ptr(), DTYPES[dtype]
    )
    return out if options.epilogue is None else options.finish(out, dtype)
