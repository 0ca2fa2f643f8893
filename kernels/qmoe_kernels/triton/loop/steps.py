"""One pass of the main loop: add a step of K to the sums [channels, rows].

The weight is the left operand. Tensor cores take that one from registers, where it was decoded, and need
only 16 columns of the right one, so few tokens waste little. Tall FP8 tiles swap the two, which leaves
each thread two tokens' scales to load.
"""

import triton.language as tl

from qmoe_kernels.triton.launching.launch import device_function
from qmoe_kernels.triton.layouts import plain
from qmoe_kernels.triton.layouts.paired import concatenate
from qmoe_kernels.triton.loop import copies, inputs
from qmoe_kernels.triton.primitives.intrinsics import PORTABLE, convert, dot


@device_function
def decoded(
    sums: tl.tensor,
    x: tl.tuple,
    rows: tl.tuple,
    w: tl.tuple,
    tile: tl.tuple,
    step: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """Float activations against weights decoded to the same dtype."""
    copied = copies.load(tile, step, P) if P.persistent else None
    weights, scales = P.w.read(w, tile.matrix, tile.channels, step * (P.x.depth // P.w.depth), copied, P.w)
    if P.x.depth > P.w.depth:
        # Past the end of K the activations are zero, so any step of the weight will do.
        second = tl.minimum(2 * step + 1, (w.width - 1) // P.w.depth) if P.x.ragged else 2 * step + 1
        weights = concatenate(weights, P.w.read(w, tile.matrix, tile.channels, second, None, P.w)[0])
    values, _ = inputs.read(x, rows, step, P.x, None)
    weights, values = convert(weights, P.x.work), convert(values, P.x.work).T
    if P.w.late:
        sums += dot(weights, values, tl.full(sums.shape, 0.0, tl.float32), P.target) * scales
    else:
        sums = dot(weights, values, sums, P.target)
    return sums


@device_function
def transposed(
    sums: tl.tensor,
    x: tl.tuple,
    rows: tl.tuple,
    w: tl.tuple,
    tile: tl.tuple,
    step: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """`x @ w`: the block keeps one step of the weight's columns and walks down its rows."""
    inner = tl.minimum(step * P.x.depth + tl.arange(0, P.x.depth), x.rows.width - 1).to(tl.int64)
    weights, _ = P.w.read(w, tile.matrix, inner, tile.index, None, P.w)
    if w.outer is not None:
        weights *= tl.load(w.outer + tile.matrix * x.rows.width + inner)[:, None]
    values, _ = inputs.read(x, rows, step, P.x, None)
    return dot(convert(weights, P.x.work).T, convert(values, P.x.work).T, sums, P.target)


@device_function
def _as_fp8(codes: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Devices without FP8 get float16, which holds every code."""
    if W.target.has_fnuz:
        values = tl.where(codes == 0x80, 0, codes).to(tl.float8e4b8, bitcast=True)
    elif W.target.has_fp8:
        values = codes.to(tl.float8e4nv, bitcast=True)
    else:
        values = W.decode(codes).to(tl.float16)
    return values


@device_function
def _weight_scales(w: tl.tuple, tile: tl.tuple, step: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P.swapped:
        first = tile.index * P.columns + tl.arange(0, 1)
        scales = plain.load_scales(w, tile.matrix, first, step, P.w)
        place = tl.arange(0, P.channels)[:, None]
        if P.gated:
            up = plain.load_scales(w, tile.matrix, first + tile.width, step, P.w)
            scales = tl.where(place % 16 < 8, scales, up)
        elif P.channels > 128:
            second = tl.minimum(first + 128, tile.width - 1)
            scales = tl.where(place < 128, scales, plain.load_scales(w, tile.matrix, second, step, P.w))
    else:
        scales = plain.load_scales(w, tile.matrix, tile.channels, step, P.w)
    return scales


@device_function
def fp8(
    sums: tl.tensor,
    x: tl.tuple,
    rows: tl.tuple,
    w: tl.tuple,
    tile: tl.tuple,
    step: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """E4M3 on both sides. Each step has a fresh accumulator, because FP8 tensor cores add with few bits."""
    if P.persistent:
        weights = copies.load(tile, step, P)
    else:
        weights = plain.load_codes(w, tile.matrix, tile.channels, None, step, P.w)
    values, scales = inputs.read(x, rows, step, P.x, P.quantize)
    factor = 4.0 if P.target.has_fnuz else 1.0
    if P.coded.scaled:
        factor *= scales.T
    if P.w.scaled:
        factor *= _weight_scales(w, tile, step, P)
    weights, values = _as_fp8(weights, P.w), _as_fp8(values, P.w)
    if P.swapped:
        part = tl.dot(values, weights.T, max_num_imprecise_acc=128).T
    else:
        part = tl.dot(weights, values.T, max_num_imprecise_acc=128)
    return sums + part * factor


@device_function
def _emulate(codes: tl.tensor, scales: tl.tensor, step: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """A run-time condition stops Triton decoding in the tensor cores' layout, which narrows the loads."""
    codes = tl.where(step >= 0, codes.to(tl.uint8, bitcast=True), 0)
    return convert(plain.dequantize(codes, scales, F), tl.bfloat16)


@device_function
def block_scaled(
    sums: tl.tensor,
    x: tl.tuple,
    rows: tl.tuple,
    w: tl.tuple,
    tile: tl.tuple,
    step: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """Byte scales on both sides. A code times its scale is exact in bfloat16, so the two ways agree."""
    weights = plain.load_codes(w, tile.matrix, tile.channels, None, step, P.w)
    weight_scales = plain.load_scales(w, tile.matrix, tile.channels, step, P.w)
    values, scales = inputs.read(x, rows, step, P.x, P.quantize)
    if P.native and not PORTABLE:
        if P.w.has_outer:
            weight_scales = weight_scales.to(tl.float8e4nv, bitcast=True)
            scales = scales.to(tl.float8e4nv, bitcast=True)
        LEFT: tl.constexpr = "e2m1" if P.w.bits == 4 else "e4m3"
        RIGHT: tl.constexpr = "e2m1" if P.coded.bits == 4 else "e4m3"
        sums = tl.dot_scaled(weights, weight_scales, LEFT, values.T, scales, RIGHT, sums)
    else:
        weights, values = _emulate(weights, weight_scales, step, P.w), _emulate(values, scales, step, P.coded)
        sums = dot(weights, values.T, sums, P.target)
    return sums
