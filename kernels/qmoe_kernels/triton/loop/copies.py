"""Tiles of a weight's codes through the copy engine (TMA), for persistent kernels.

The engine sees a matrix as bands of eight rows, and a gated one as pairs of a band of gate and one of up.
So a tile arrives in the order that `kernel._channels` gives, and rows past the edge are zeros.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from qmoe_kernels.triton.launching.launch import INTERPRETED, device_function
from qmoe_kernels.triton.layouts.operands import Operand
from qmoe_kernels.triton.layouts.paired import BAND
from qmoe_kernels.triton.loop.kernel import Plan

_BAND: int = BAND.value


class _Address(NamedTuple):
    """All that a launch asks of a descriptor's tensor. Unlike the tensor, it keeps no memory alive."""

    pointer: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.pointer


def _describe(base: Any, size: int, row: int, width: int, plan: Plan) -> TensorDescriptor:
    """`size` counts the items of all matrices, and `row` those of a row, or of a band if they are paired."""
    paired, bands, halves = base.dtype == torch.int32, width // _BAND, plan.channels // plan.columns
    band = row if paired else _BAND * row
    shape = [size // (bands * halves * band), bands, halves]
    strides, box = [bands * halves * band, band, bands * band], [1, plan.columns // _BAND, halves]
    if paired:
        # In the paired layout, a band's step is one run.
        return TensorDescriptor(base, [*shape, band], [*strides, 1], [*box, _BAND * 4 * plan.w.bits])
    return TensorDescriptor(base, [*shape, _BAND, row], [*strides, row, 1], [*box, _BAND, plan.w.depth])


_remembered = functools.lru_cache(4096)(_describe)


def descriptor(w: Operand, width: int, plan: Plan) -> TensorDescriptor:
    """For contiguous matrices that give `width` columns of the result, a multiple of eight."""
    codes = w.codes
    dtype, row = (torch.float8_e4m3fn, w.width) if plan.w.as_fp8 else (torch.int32, codes.stride(-4))
    if INTERPRETED:
        return _describe(codes.view(dtype), codes.numel(), row, width, plan)
    return _remembered(_Address(codes.data_ptr(), dtype), codes.numel(), row, width, plan)


@device_function
def load(tile: tl.tuple, step: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """One step of the tile's codes as stored: [channels, words] or [channels, bytes]."""
    matrix, band = tile.matrix.to(tl.int32), tile.index * (P.columns // BAND)
    if P.w.as_fp8:
        codes = tile.copier.load([matrix, band, 0, 0, step * P.w.depth]).reshape(P.channels, P.w.depth)
    else:
        WORDS: tl.constexpr = 4 * P.w.bits
        codes = tile.copier.load([matrix, band, 0, step * (BAND * WORDS)]).reshape(P.channels, WORDS)
    return codes
