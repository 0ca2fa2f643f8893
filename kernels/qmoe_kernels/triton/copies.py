"""Tiles of a weight's codes through the copy engine (TMA), for persistent kernels.

The engine sees a matrix as bands of eight rows, and a gated one as pairs of a band of gate and one of up.
So a tile arrives in the order that `kernel._channels` gives, and rows past the edge are zeros.
"""

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from qmoe_kernels.triton.kernel import Plan
from qmoe_kernels.triton.launch import device_function
from qmoe_kernels.triton.operands import Operand
from qmoe_kernels.triton.paired import BAND

_BAND: int = BAND.value


def descriptor(w: Operand, width: int, plan: Plan) -> TensorDescriptor:
    """For contiguous matrices that give `width` columns of the result, a multiple of eight."""
    codes, bands, halves = w.codes, width // _BAND, plan.channels // plan.columns
    band = codes.stride(-4) if codes.dtype == torch.int32 else _BAND * w.width
    shape = [codes.numel() // (bands * halves * band), bands, halves]
    strides, box = [bands * halves * band, band, bands * band], [1, plan.columns // _BAND, halves]
    if codes.dtype == torch.int32:
        # In the paired layout, a band's step is one run.
        return TensorDescriptor(codes, [*shape, band], [*strides, 1], [*box, _BAND * codes.shape[-1]])
    fp8 = codes.view(torch.float8_e4m3fn)
    return TensorDescriptor(
        fp8, [*shape, _BAND, w.width], [*strides, w.width, 1], [*box, _BAND, plan.w.depth]
    )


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
