"""Reading activations: as floats, as codes, or as floats that are quantized on the way.

A reader gives one step of a tile's rows as codes and scales. A kernel of its own quantizes many rows
ahead of time with the same functions.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe_kernels.protocol.operands import Coded
from qmoe_kernels.scale_layout import tiled_shape
from qmoe_kernels.schemes import FLOAT, ScaleCode, Scheme
from qmoe_kernels.triton.launching.launch import aligned, cdiv, device_function, launch, target_of
from qmoe_kernels.triton.launching.target import Target
from qmoe_kernels.triton.layouts import plain
from qmoe_kernels.triton.layouts.operands import Operand, OperandFormat, plain_format
from qmoe_kernels.triton.layouts.packing import plain_operand
from qmoe_kernels.triton.primitives.codes import TINY
from qmoe_kernels.triton.primitives.intrinsics import await_inputs, convert, divide
from qmoe_kernels.triton.primitives.numbers import Numbers, load_floats, load_integers, numbers

_ROWS, _DEPTH = 4, 512


class Input(NamedTuple):
    """Activations. `static` is each matrix's input scale, and `shares` multiply each row that is written."""

    rows: Operand
    static: Tensor | None = None
    shares: Numbers | None = None


class Rows(NamedTuple):
    """A tile's rows inside a kernel: their numbers, which exist, their shares and their outer scales."""

    source: tl.tensor
    live: tl.tensor
    share: tl.tensor
    outer: tl.tensor


@device_function
def _load_values(x: tl.tuple, rows: tl.tuple, step: tl.tensor, X: tl.constexpr) -> tl.tensor:
    values = convert(plain.load_codes(x.rows, 0, rows.source, rows.live, step, X), tl.float32)
    return values if x.shares is None else values * rows.share[:, None]


@device_function
def _outer_scale(
    x: tl.tuple, rows: tl.tuple, matrix: tl.tensor, X: tl.constexpr, Q: tl.constexpr
) -> tl.tensor:
    """The checkpoint's input scale, or without one the scale that fits the row."""
    static = tl.full(rows.source.shape, 0.0, tl.float32)
    if x.static is not None:
        static = tl.load(x.static + matrix + rows.source * 0, rows.live, 1.0)
    peak = tl.full((rows.source.shape[0], X.depth), 0.0, tl.float32)
    for step in tl.range(tl.where(tl.min(static, 0) > 0, 0, tl.cdiv(x.rows.width, X.depth)), num_stages=2):
        peak = tl.maximum(peak, tl.abs(_load_values(x, rows, step, X)))
    REACH: tl.constexpr = Q.largest * (448.0 if Q.scaled else 1.0)
    return tl.where(static > 0, static, tl.maximum(tl.div_rn(tl.max(peak, 1), REACH), TINY))


@device_function
def prepare(
    x: tl.tuple,
    source: tl.tensor,
    written: tl.tensor,
    live: tl.tensor,
    matrix: tl.tensor,
    X: tl.constexpr,
    Q: tl.constexpr,
) -> tl.tuple:
    """`X` is the format in memory, and `Q` the one to quantize to, if any."""
    source = tl.where(live, source, 0)
    ones = tl.full(source.shape, 1.0, tl.float32)
    share = ones if x.shares is None else load_floats(x.shares, written, live)
    if Q is None:
        outer = share if x.rows.outer is None else share * tl.load(x.rows.outer + source)
    elif Q.has_outer:
        outer = _outer_scale(x, Rows(source, live, share, ones), matrix, X, Q)
    else:
        outer = ones
    return Rows(source, live, share, outer)


@device_function
def encode(values: tl.tensor, Q: tl.constexpr) -> tuple:
    """float32 [rows, whole blocks] as the codes and block scales of `Q`, as `reference.inputs` defines."""
    COUNT: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    scales = 1.0
    if Q.scaled:
        blocks = values.reshape(COUNT, WIDTH // Q.group, Q.group)
        scales = Q.encode_scale(divide(tl.max(tl.abs(blocks), 2), Q.largest), Q.target)
        values = divide(blocks, Q.decode_scale(scales)[:, :, None]).reshape(COUNT, WIDTH)
    codes = Q.encode_element(values, Q.target)
    if Q.packing == 2:
        low, high = codes.reshape(COUNT, WIDTH // 2, 2).split()
        codes = low | high << 4
    return codes, scales


@device_function
def read(x: tl.tuple, rows: tl.tuple, step: tl.tensor, X: tl.constexpr, Q: tl.constexpr) -> tuple:
    """One step as codes and scales: as stored, or quantized to `Q`."""
    if Q is None:
        # A tall tile's few missing rows read row 0, and are never stored. That costs less than masks.
        live = rows.live if rows.live.shape[0] < 64 else None
        codes = plain.load_codes(x.rows, 0, rows.source, live, step, X)
        scales = plain.load_scales(x.rows, 0, rows.source, step, X) if X.scaled else 1.0
    else:
        values = _load_values(x, rows, step, X)
        codes, scales = encode(divide(values, rows.outer[:, None]) if Q.has_outer else values, Q)
    return codes, scales


@triton.jit(do_not_specialize=["count"])
def _quantize(
    x: tl.tuple,
    out: tl.tuple,
    ids: tl.tuple,
    counts: tl.tuple,
    count: tl.tensor,
    matrices: tl.tensor,
    top_k: tl.tensor,
    X: tl.constexpr,
    Q: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Row i of `out` is row `i // top_k` of x, for the matrix `ids[i]`. The 5D layout's padding is zeroed.

    With `counts`, each matrix has an equal batch of the rows, and only its first few are quantized. The
    grid's columns take turns with the steps.
    """
    await_inputs(X.target)
    written = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live, matrix = written < count, 0
    if ids is not None:
        matrix = tl.minimum(tl.maximum(load_integers(ids, written, live), 0), matrices - 1)
    if counts is not None:
        matrix = written // (count // matrices)
        live = written % (count // matrices) < load_integers(counts, matrix, live)
        if tl.max(live.to(tl.int32), 0) == 0:
            return
    rows = prepare(x, written // top_k, written, live, matrix, X, Q)
    if Q.has_outer:
        tl.store(out.outer + written, rows.outer, live & (tl.program_id(1) == 0))
    for step in tl.range(tl.program_id(1), tl.cdiv(x.rows.width, X.depth), tl.num_programs(1), num_stages=2):
        codes, scales = read(x, rows, step, X, Q)
        columns = step * codes.shape[1] + tl.arange(0, codes.shape[1])
        pointers = out.codes + written.to(tl.int64)[:, None] * out.row_stride + columns[None, :]
        tl.store(pointers, codes, live[:, None] & (columns < out.width)[None, :])
        if Q.scaled:
            groups = step * scales.shape[1] + tl.arange(0, scales.shape[1])
            inside = live[:, None] & (groups * Q.group < x.rows.width)[None, :]
            if Q.scale_dtype == tl.uint8:
                offsets = plain.tiled_offsets(written, groups, out.scale_row_stride)
                stored = (groups // 4 < out.scale_row_stride // 512)[None, :]
                tl.store(out.scales + offsets, tl.where(inside, scales, 0), stored)
            else:
                offsets = written.to(tl.int64)[:, None] * out.scale_row_stride + groups[None, :]
                tl.store(out.scales + offsets, scales, inside)


def float_input(x: Tensor, static: Tensor | None = None, shares: Tensor | None = None) -> Input:
    """x is [rows, K]. Its strides are spelled out because torch leaves those of a single row arbitrary."""
    width = x.shape[1]
    rows = Operand(aligned(x), None, None, width, 0, width, 1)
    return Input(rows, None if static is None else aligned(static), numbers(shares))


@functools.cache
def _formats(scheme: Scheme, width: int, target: Target) -> tuple[OperandFormat, OperandFormat]:
    return plain_format(FLOAT, width, target, depth=_DEPTH), plain_format(scheme, width, target)


def quantize(
    x: Input,
    scheme: Scheme,
    count: int,
    ids: Tensor | None = None,
    top_k: int = 1,
    counts: Tensor | None = None,
) -> Operand:
    """`count` rows of codes, with their block scales and outer scales as far as the scheme has them."""
    source, width = x.rows.codes, x.rows.width
    device = source.device
    given, wanted = _formats(scheme, width, target_of(device))
    covered, scales = count, None
    if scheme.scale_code is ScaleCode.FLOAT:
        scales = source.new_empty(scheme.grid(count, width), dtype=torch.float32)
    elif wanted.scaled:
        scales = source.new_empty(tiled_shape(*scheme.grid(count, width)), dtype=torch.uint8)
        covered = len(scales) * 128
    out = plain_operand(
        source.new_empty((count, scheme.row_bytes(width)), dtype=torch.uint8),
        scales,
        source.new_empty(count, dtype=torch.float32) if wanted.has_outer else None,
    )
    blocks, matrices = cdiv(covered, _ROWS), 1 if x.static is None else x.static.numel()
    grid = blocks, min(cdiv(width, _DEPTH), cdiv(2 * given.target.processors, blocks))
    route, matrices = (numbers(ids), numbers(counts)), matrices if counts is None else len(counts)
    launch(_quantize, grid, device, x, out, *route, count, matrices, top_k, given, wanted, _ROWS)
    return out


def quantize_activations(x: Tensor, scheme: Scheme, input_scale: Tensor | None) -> Coded:
    return Coded(*quantize(float_input(x, input_scale), scheme, len(x))[:3])
