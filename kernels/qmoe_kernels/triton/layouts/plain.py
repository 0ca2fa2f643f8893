"""Reading the plain layout: rows of floats, E4M3 bytes or E2M1 nibbles, with any strides.

Float scales form a grid with any strides. Byte scales are in the 5D layout.
"""

import triton.language as tl

from qmoe_kernels.triton.launching.launch import device_function
from qmoe_kernels.triton.layouts.paired import interleave, spread
from qmoe_kernels.triton.primitives.intrinsics import convert


@device_function
def locate(a: tl.tuple, matrix: tl.tensor, rows: tl.tensor, step: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """Where the codes of `rows` begin in that step."""
    along = tl.cast(step, tl.int64) * (A.depth // A.packing) * a.column_stride
    return a.codes + matrix * a.matrix_stride + rows.to(tl.int64) * a.row_stride + along


@device_function
def load_codes(
    a: tl.tuple, matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, step: tl.tensor, A: tl.constexpr
) -> tl.tensor:
    """One step of `rows`, as stored. Rows that are not `live`, and columns past the end, are zero."""
    COUNT: tl.constexpr = A.depth // A.packing
    columns = tl.arange(0, COUNT)
    starts = locate(a, matrix, rows, 0, A)
    if A.as_fp8:
        starts = starts.to(tl.pointer_type(tl.float8e4nv))
    pointers = starts[:, None] + columns.to(tl.int64)[None, :] * a.column_stride
    wanted = None if live is None else live[:, None]
    if A.ragged:
        inside = (step * COUNT + columns < a.width)[None, :]
        wanted = inside if live is None else wanted & inside
    pointers += tl.cast(step, tl.int64) * COUNT * a.column_stride
    return tl.load(pointers) if wanted is None else tl.load(pointers, wanted, 0.0)


@device_function
def tiled_offsets(rows: tl.tensor, columns: tl.tensor, band: tl.tensor) -> tl.tensor:
    """Where the 5D layout keeps scales [rows, columns]. A `band` of 128 rows has that many bytes."""
    down = (rows // 128).to(tl.int64) * band + rows % 32 * 16 + rows % 128 // 32 * 4
    return down[:, None] + (columns // 4 * 512 + columns % 4)[None, :]


@device_function
def load_scales(
    a: tl.tuple, matrix: tl.tensor, rows: tl.tensor, step: tl.tensor, A: tl.constexpr
) -> tl.tensor:
    """One step's scales as stored, [rows, groups]."""
    start = a.scales + matrix * a.scale_matrix_stride
    if A.scale_dtype == tl.uint8:
        COUNT: tl.constexpr = A.depth // A.group
        pointers = start + tiled_offsets(rows, tl.arange(0, COUNT), a.scale_row_stride) + step * (COUNT * 128)
        if A.ragged:
            columns = step * COUNT + tl.arange(0, COUNT)
            scales = tl.load(pointers, (columns * (A.group // A.packing) < a.width)[None, :], 0)
        else:
            scales = tl.load(pointers)
    else:
        pointers = start + (rows // A.block_rows).to(tl.int64) * a.scale_row_stride
        scales = tl.load(pointers + step // A.block_steps * a.scale_column_stride)[:, None]
    return scales


@device_function
def decode(codes: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """Stored codes -> float32 [rows, depth], not scaled."""
    codes = codes.to(tl.uint8, bitcast=True)
    return A.decode(interleave(codes, codes >> 4) if A.packing == 2 else codes)


@device_function
def dequantize(codes: tl.tensor, scales: tl.tensor, A: tl.constexpr) -> tl.tensor:
    return decode(codes, A) * spread(A.decode_scale(scales), A.depth)


@device_function
def read(
    w: tl.tuple, matrix: tl.tensor, rows: tl.tensor, step: tl.tensor, copied: None, W: tl.constexpr
) -> tuple:
    """As `paired.read`."""
    values = load_codes(w, matrix, rows, None, step, W)
    if W.scaled:
        values = dequantize(values, load_scales(w, matrix, rows, step, W), W)
    elif W.bits:
        values = decode(values, W)
    return convert(values, W.work), 1.0
