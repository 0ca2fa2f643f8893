"""Tensors as the kernels of csrc/host take them."""

import ctypes
from typing import Self

import torch
from torch import Tensor

from qmoe_kernels.cpu.library import DTYPES
from qmoe_kernels.errors import QmoeError


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _check_shape(tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise QmoeError(f"expected a tensor of shape {list(shape)}, found {list(tensor.shape)}")


def dense(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    _check_shape(tensor, shape)
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


class Pointer(int):
    """The address of a struct. It keeps the struct alive, as a recorded call needs."""

    struct: ctypes.Structure

    @classmethod
    def to(cls, struct: ctypes.Structure) -> Self:
        pointer = cls(ctypes.addressof(struct))
        pointer.struct = struct
        return pointer


class _Matrix(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("dtype", "rows", "columns", "stride")),
    )
    tensor: Tensor


def matrix(tensor: Tensor, shape: tuple[int, ...], written: bool = False) -> Pointer:
    """A pointer to a `Matrix` with a row for each index of the first axis, or one row for a vector.

    Rows may lie apart. If a row's values do, they are copied, or refused where the kernel would write them.
    """
    _check_shape(tensor, shape)
    if not tensor.is_floating_point() or tensor.dtype not in DTYPES:
        raise QmoeError(f"expected float32, bfloat16 or float16, found {tensor.dtype}")
    rows = tensor[None] if tensor.ndim == 1 else tensor
    if not rows[:1].is_contiguous():
        if written:
            raise QmoeError(f"cannot write to a tensor of shape {list(shape)} with strides {tensor.stride()}")
        rows = rows.contiguous()
    struct = _Matrix(rows.data_ptr(), DTYPES[rows.dtype], len(rows), rows.shape[1:].numel(), rows.stride(0))
    struct.tensor = rows
    return Pointer.to(struct)
