"""Ids and router weights, whose dtype is a run-time value so that it needs no variant of its own."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from qmoe_kernels.triton.launching.launch import aligned, device_function
from qmoe_kernels.triton.primitives.intrinsics import convert, require

# Triton compiles apart for 1 and for multiples of 16, so no kind is either.
_KINDS = {torch.int32: 4, torch.int64: 8, torch.bfloat16: 7, torch.float16: 10, torch.float32: 23}


class Numbers(NamedTuple):
    """`kind` is an integer's size in bytes, or a float's mantissa width."""

    data: Tensor
    kind: int


def numbers(tensor: Tensor | None) -> Numbers | None:
    if tensor is None:
        return None
    flat = aligned(tensor)
    if not flat.ndim or flat.stride(-1) != 1:
        # A single number counts as contiguous whatever its stride, which `view` would refuse.
        flat = flat.as_strided((tensor.numel(),), (1,))
    return Numbers(flat.view(torch.uint8), _KINDS[tensor.dtype])


@device_function
def load_integers(source: tl.tuple, at: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """As int32; -1 where not `wanted`."""
    return tl.load(source.data.to(tl.pointer_type(tl.int32)) + at * (source.kind // 4), wanted, -1)


@device_function
def load_checked(
    source: tl.tuple,
    at: tl.tensor,
    wanted: tl.tensor,
    least: tl.tensor,
    largest: tl.tensor,
    FAULT: tl.constexpr,
) -> tl.tensor:
    """As `load_integers`, with an error for one that is out of range, be it only by its upper half."""
    values, wide = load_integers(source, at, wanted), wanted & (source.kind == 8)
    upper = tl.load(source.data.to(tl.pointer_type(tl.int32)) + 2 * at + 1, wide, 0)
    whole = upper == tl.where(wide, values >> 31, 0)
    require(tl.where(wanted, whole & (values >= least) & (values <= largest), True), FAULT)
    return values


@device_function
def load_floats(source: tl.tuple, at: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    single = tl.load(source.data.to(tl.pointer_type(tl.float32)) + at, wanted & (source.kind == 23), 0.0)
    bits = tl.load(source.data.to(tl.pointer_type(tl.uint16)) + at, wanted & (source.kind != 23), 0)
    brain = convert(bits.to(tl.bfloat16, bitcast=True), tl.float32)
    half = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where(source.kind == 23, single, tl.where(source.kind == 7, brain, half))
