"""Quantizing weights to unsigned codes with a float scale and offset, by MLX's rule."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe_kernels.schemes import Scheme
from qmoe_kernels.triton.launching.launch import aligned, device_function, launch, target_of
from qmoe_kernels.triton.primitives.codes import round_to_byte
from qmoe_kernels.triton.primitives.intrinsics import await_inputs, convert

_GROUPS = 16


@device_function
def _levels(values: tl.tensor, TOP: tl.constexpr) -> tuple:
    """Code 0 is the extreme of larger magnitude, and zero lies on the grid."""
    low, high = tl.min(values, 1), tl.max(values, 1)
    step = tl.maximum(tl.div_rn(high - low, TOP), 1e-7)
    from_low = tl.abs(low) > tl.abs(high)
    anchor, scale = tl.where(from_low, low, high), tl.where(from_low, step, -step)
    ratio = tl.div_rn(anchor, scale)
    size = tl.where(tl.abs(ratio) < 2.0**23, tl.abs(ratio) + 2.0**23 - 2.0**23, tl.abs(ratio))
    steps = tl.where(ratio < 0, -size, size)
    return tl.where(size != 0, tl.div_rn(anchor, steps), scale), tl.where(size != 0, anchor, 0.0)


@triton.jit(do_not_specialize=["rows"])
def _quantize_affine(
    weight: tl.tensor,
    stream: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GIVEN: tl.constexpr,
    COUNT: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """`COUNT` groups of weight [rows, width]. Eight codes fill `BITS` whole bytes of the bit stream."""
    await_inputs(TARGET)
    group = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)
    row, first = group // tl.cdiv(width, GROUP), group % tl.cdiv(width, GROUP) * GROUP
    live, columns = row < rows, first[:, None] + tl.arange(0, GROUP)[None, :]
    start = weight + row[:, None] * width
    values = convert(tl.load(start + columns, live[:, None] & (columns < width), 0.0), tl.float32)
    if GIVEN:
        scale = convert(tl.load(scales + group, live, 0.0), tl.float32)
        offset = convert(tl.load(offsets + group, live, 0.0), tl.float32)
    else:
        # Repeating the edge leaves a partial group's extremes as they are.
        edge = convert(tl.load(start + (width - 1), live[:, None], 0.0), tl.float32)
        scale, offset = _levels(tl.where(columns < width, values, edge), 2.0**BITS - 1)
        tl.store(scales + group, convert(scale, scales.dtype.element_ty), live)
        tl.store(offsets + group, convert(offset, offsets.dtype.element_ty), live)
    codes = round_to_byte(tl.div_rn(values - offset[:, None], scale[:, None]), 2.0**BITS - 1)
    codes = tl.where((columns < width) & (scale != 0)[:, None], codes, 0).to(tl.uint64)

    place = tl.arange(0, 8)[None, None, :]
    words = tl.sum(codes.reshape(COUNT, GROUP // 8, 8) << (place * BITS).to(tl.uint64), 2)
    size = (width * BITS + 7) // 8
    at = (first[:, None] // 8 + tl.arange(0, GROUP // 8)[None, :])[:, :, None] * BITS + place
    stored = live[:, None, None] & (place < BITS) & (at < size)
    tl.store(
        stream + row[:, None, None] * size + at,
        (words[:, :, None] >> (place * 8).to(tl.uint64)).to(tl.uint8),
        stored,
    )


def quantize_affine(
    weight: Tensor, scheme: Scheme, scale: Tensor | None, offset: Tensor | None
) -> list[Tensor]:
    rows, width = weight.shape
    grid = scheme.grid(rows, width)
    stream = weight.new_empty((rows, scheme.row_bytes(width)), dtype=torch.uint8)
    levels = [weight.new_empty(grid) if given is None else aligned(given) for given in (scale, offset)]
    launch(
        _quantize_affine,
        (triton.cdiv(rows * grid[1], _GROUPS),),
        weight.device,
        *(aligned(weight), stream, *levels, rows, width),
        *(scheme.bits, scheme.block_k, scale is not None, _GROUPS, target_of(weight.device)),
    )
    return [stream, *levels] if scale is None else [stream]
