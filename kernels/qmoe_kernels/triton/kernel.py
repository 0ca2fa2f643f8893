"""The main loop that every matmul runs, and the sum that follows where several blocks share a result."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qmoe_kernels.triton import inputs
from qmoe_kernels.triton.gates import Gate, activate, gated_channels
from qmoe_kernels.triton.intrinsics import await_inputs, convert
from qmoe_kernels.triton.launch import Constant, device_function
from qmoe_kernels.triton.numbers import load_floats, load_integers
from qmoe_kernels.triton.operands import Format
from qmoe_kernels.triton.target import Target

SLOTS_TOGETHER = tl.constexpr(8)
"""Neighbouring blocks take this many slots for one tile of channels, so that they share it in the cache."""


@dataclass(frozen=True)
class Plan(Constant):
    """One variant of `product`.

    Attributes:
        x, w: the operands' formats. With `quantize`, x is quantized to that format as it is read.
        step: a function of `steps.py`. `native` lets it use block-scaled tensor cores.
        schedule: a function of `schedulers.py`. `pairs` and `matrices` bound what `scanned` looks through.
        rows, channels: the tile. `unroll` steps make one pass of the loop, and K is cut into `splits`.
        gate, epilogue: the activation, and the caller's function of value, row and column.
    """

    x: Format
    w: Format
    quantize: Format | None
    step: Any
    native: bool = False
    schedule: Any = None
    rows: int = 0
    channels: int = 0
    unroll: int = 1
    splits: int = 1
    pairs: int = 0
    matrices: int = 0
    transposed: bool = False
    gate: Gate | None = None
    epilogue: Any = None
    warps: int = 4
    stages: int = 3

    @property
    def target(self) -> Target:
        return self.w.target

    @property
    def coded(self) -> Format:
        """The format in which activations reach the tensor cores."""
        return self.quantize or self.x

    @property
    def gated(self) -> bool:
        return self.gate is not None and self.gate.gated

    @property
    def columns(self) -> int:
        """The width of a tile of the result."""
        return self.channels // 2 if self.gated else self.channels


class Output(NamedTuple):
    """Contiguous rows of `width` values, and a bias for each row of each matrix."""

    values: Tensor
    width: int
    bias: Tensor | None = None


class Tile(NamedTuple):
    """A block's share of the weight: the matrix, which tile of its channels, and those channels."""

    matrix: tl.tensor
    index: tl.tensor
    channels: tl.tensor


@device_function
def _place(width: tl.tensor, P: tl.constexpr) -> tuple:
    """This block's slot, and its tile of channels."""
    tiles = tl.cdiv(width, P.columns)
    band, within = tl.program_id(0) // (SLOTS_TOGETHER * tiles), tl.program_id(0) % (SLOTS_TOGETHER * tiles)
    height = tl.minimum(tl.num_programs(0) // tiles - band * SLOTS_TOGETHER, SLOTS_TOGETHER)
    return band * SLOTS_TOGETHER + within % height, within // height


@device_function
def _finish(sums: tl.tensor, w: tl.tuple, out: tl.tuple, tile: tl.tuple, P: tl.constexpr) -> tl.tensor:
    channels = tile.matrix * (out.width * (P.channels // P.columns)) + tile.channels
    if w.outer is not None and not P.transposed:
        sums *= tl.load(w.outer + channels)[:, None]
    if out.bias is not None:
        sums += convert(tl.load(out.bias + channels), tl.float32)[:, None]
    return sums if P.gate is None else activate(sums, P.gate)


@triton.jit(do_not_specialize=["count", "groups"])
def product(
    x: tl.tuple,
    w: tl.tuple,
    out: tl.tuple,
    route: tl.tuple,
    count: tl.tensor,
    groups: tl.tensor,
    P: tl.constexpr,
):
    """A tile of `x @ w.T`. Split s of K writes its share of row r to row `r * splits + s`.

    Channels past the weight's edge repeat its last row, so that the loop's loads need no mask for them.
    """
    await_inputs(P.target)
    slot, index = _place(out.width, P)
    matrix, source, written, live = P.schedule(route, slot, index == 0, count, groups, P)
    if tl.max(live.to(tl.int32), 0) == 0:
        return
    if P.gated:
        channels = gated_channels(index, out.width, P.channels)
    else:
        channels = tl.minimum(index * P.channels + tl.arange(0, P.channels), out.width - 1)
    tile = Tile(tl.maximum(matrix, 0).to(tl.int64), index, channels)
    rows = inputs.prepare(x, source, written, live, tile.matrix, P.x, P.quantize)

    passes = tl.where(matrix < 0, 0, tl.cdiv(x.rows.width, P.x.depth // P.x.packing * P.unroll))
    split = tl.program_id(1) if P.splits > 1 else 0
    sums = tl.full((P.channels, P.rows), 0.0, tl.float32)
    for current in range(passes * split // P.splits, passes * (split + 1) // P.splits):
        for part in tl.static_range(P.unroll):
            sums = P.step(sums, x, rows, w, tile, current * P.unroll + part, P)

    values = _finish(sums * rows.outer[None, :], w, out, tile, P)
    columns = index * P.columns + tl.arange(0, P.columns)
    if P.epilogue is not None:
        values = P.epilogue(values, written[None, :], columns[:, None])
    values = convert(tl.where(matrix < 0, 0.0, values), out.values.dtype.element_ty)
    starts = out.values + (written.to(tl.int64) * P.splits + split) * out.width
    tl.store(starts[None, :] + columns[:, None], values, live[None, :] & (columns < out.width)[:, None])


@triton.jit(debug=True)
def combine(
    parts: tl.tensor,
    out: tl.tuple,
    ids: tl.tuple,
    shares: tl.tuple,
    matrices: tl.tensor,
    COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TARGET: tl.constexpr,
):
    """Row r is the sum of rows `r * COUNT` onward of `parts`, always in the same order.

    With `ids`, parts that went to no matrix were never written, and are never read.
    """
    await_inputs(TARGET)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < out.width
    total = tl.full((COLUMNS,), 0.0, tl.float32)
    known = True
    for index in tl.static_range(COUNT):
        part, routed = row * COUNT + index, True
        if ids is not None:
            matrix = load_integers(ids, part, True)
            routed, known = (matrix >= 0) & (matrix < matrices), known & (matrix >= -1) & (matrix <= matrices)
        values = convert(tl.load(parts + part * out.width + columns, inside & routed, 0.0), tl.float32)
        total += values if shares is None else values * load_floats(shares, part, routed)
    if ids is not None:
        tl.device_assert(known, "an expert id is out of range")
    if out.bias is not None:
        total += convert(tl.load(out.bias + columns, inside, 0.0), tl.float32)
    if EPILOGUE is not None:
        total = EPILOGUE(total, row.to(tl.int32), columns)
    tl.store(out.values + row * out.width + columns, convert(total, out.values.dtype.element_ty), inside)
