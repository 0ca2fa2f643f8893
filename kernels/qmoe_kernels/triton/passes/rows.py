"""Whole rows of a weight as floats: `embedding` and `dequantize`."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe_kernels.packed import PackedWeight
from qmoe_kernels.triton.launching.launch import launch, target_of
from qmoe_kernels.triton.layouts.operands import STEP
from qmoe_kernels.triton.layouts.packing import operand
from qmoe_kernels.triton.loop.plans import decoded_format
from qmoe_kernels.triton.primitives.intrinsics import await_inputs, convert
from qmoe_kernels.triton.primitives.numbers import load_checked, numbers

_ROWS = 32


@triton.jit(do_not_specialize=["count"], debug=True)
def _read_rows(
    w: tl.tuple,
    ids: tl.tuple,
    out: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    W: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One step of rows `ids`, or without ids of all the rows of matrices that have `height` each."""
    await_inputs(W.target)
    tiles = tl.cdiv(count, ROWS)
    matrix, step = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(1)
    here = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    rows = here
    if ids is not None:
        rows = load_checked(ids, here, here < count, 0, height - 1, "a token id is out of range")
    rows = tl.minimum(tl.maximum(rows, 0), height - 1).to(tl.int64)
    values, _ = W.read(w, matrix, rows, step, None, W)
    if w.outer is not None:
        values *= tl.load(w.outer + matrix * height + rows)[:, None]
    columns = step * W.depth + tl.arange(0, W.depth)
    pointers = out + (matrix * count + here)[:, None] * width + columns[None, :]
    tl.store(
        pointers, convert(values, out.dtype.element_ty), (here < count)[:, None] & (columns < width)[None, :]
    )


def _read(weight: PackedWeight, ids: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    (*lead, count, width), device = shape, weight.device
    out = torch.empty(shape, dtype=dtype, device=device)
    grid = (math.prod(lead) * triton.cdiv(count, _ROWS), triton.cdiv(width, STEP))
    form = decoded_format(weight.spec, target_of(device))
    arguments = (operand(weight), numbers(ids), out, count, weight.shape[-2], width, form, _ROWS)
    launch(_read_rows, grid, device, *arguments, sanitize_overflow=False)
    return out


def embedding(ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    return _read(weight, ids, (len(ids), weight.shape[1]), dtype)


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """A weight of shape [N, K] or [E, N, K]."""
    return _read(weight, None, weight.shape, dtype)
