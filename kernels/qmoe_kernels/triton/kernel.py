"""The main loop that every matmul runs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qmoe_kernels.triton import inputs
from qmoe_kernels.triton.gates import Gate, activate
from qmoe_kernels.triton.intrinsics import await_inputs, convert, uniform
from qmoe_kernels.triton.launch import device_function
from qmoe_kernels.triton.operands import Format
from qmoe_kernels.triton.target import Target

SLOTS_TOGETHER = tl.constexpr(8)
"""Neighbouring blocks take this many slots for one tile of channels, so that they share it in the cache."""

_NO_ROWS = tl.constexpr(-2)


@dataclass(frozen=True)
class Plan:
    """One variant of `product`.

    Attributes:
        x, w: the operands' formats. With `quantize`, x is quantized to that format as it is read.
        step: a function of `steps.py`. `native` lets it use block-scaled tensor cores.
        schedule: a function of `schedulers.py`. `pairs` and `matrices` bound what `scanned` looks through.
        rows, channels: the tile. `ragged` says that the last channels do not fill one.
        swapped: the activations are the left operand, and a tile has one weight scale for each projection.
        splits: the pieces that K is cut into. None is empty.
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
    ragged: bool = False
    swapped: bool = False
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
    def name(self) -> str:
        """What profilers call the kernel."""
        return f"{self.step.__name__}_{self.schedule.__name__}_{self.channels}x{self.rows}x{self.x.depth}"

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

    data: Tensor
    width: int
    bias: Tensor | None = None


class Tile(NamedTuple):
    """A block's share of the weight: the matrix, which tile of `width` columns, and its channels."""

    matrix: tl.tensor
    index: tl.tensor
    width: tl.tensor
    channels: tl.tensor


@device_function
def _place(width: tl.tensor, P: tl.constexpr) -> tuple:
    """This block's slot, and its tile of channels."""
    tiles = tl.cdiv(width, P.columns)
    band, within = tl.program_id(0) // (SLOTS_TOGETHER * tiles), tl.program_id(0) % (SLOTS_TOGETHER * tiles)
    height = tl.minimum(tl.num_programs(0) // tiles - band * SLOTS_TOGETHER, SLOTS_TOGETHER)
    return band * SLOTS_TOGETHER + within % height, within // height


@device_function
def _channels(index: tl.tensor, width: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A tile's rows of the weight. Those past the edge repeat the last, so that loads need no mask.

    A gated tile has eight rows of gate, then the same eight of up. One thread then holds both sums.
    """
    place = tl.arange(0, P.channels)
    columns = index.to(tl.int64) * P.columns + (place // 16 * 8 + place % 8 if P.gated else place)
    if P.ragged:
        columns = tl.minimum(columns, width - 1)
    return columns + place // 8 % 2 * width if P.gated else columns


@device_function
def _store(
    values: tl.tensor,
    out: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    split: tl.tensor,
    index: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Split s of K writes its share of row r to row `r * splits + s`."""
    columns = index * P.columns + tl.arange(0, P.columns)
    pointers = out.data + ((rows.to(tl.int64) * P.splits + split) * out.width)[None, :] + columns[:, None]
    tl.store(
        pointers, convert(values, out.data.dtype.element_ty), live[None, :] & (columns < out.width)[:, None]
    )


@device_function
def _finish(sums: tl.tensor, w: tl.tuple, out: tl.tuple, tile: tl.tuple, P: tl.constexpr) -> tl.tensor:
    channels = tile.matrix * (out.width * (P.channels // P.columns)) + tile.channels
    if w.outer is not None and not P.transposed:
        sums *= tl.load(w.outer + channels)[:, None]
    if out.bias is not None:
        sums += convert(tl.load(out.bias + channels), tl.float32)[:, None]
    return sums if P.gate is None else activate(sums, P.gate)


@triton.jit(
    do_not_specialize=["count", "groups"], repr=lambda launch: f"qmoe_{launch.constants['P'].name.value}"
)
def product(
    x: tl.tuple,
    w: tl.tuple,
    out: tl.tuple,
    route: tl.tuple,
    count: tl.tensor,
    groups: tl.tensor,
    P: tl.constexpr,
) -> None:
    """A tile of `x @ w.T`: find it, loop over K, finish. `count` and `groups` are for the scheduler."""
    await_inputs(P.target)
    slot, index = _place(out.width, P)
    matrix, source, written, live = P.schedule(route, slot, index == 0, count, groups, P)
    matrix = uniform(tl.max(tl.where(live, matrix, _NO_ROWS), 0), P.target)
    if matrix == _NO_ROWS:
        return
    split = tl.program_id(1) if P.splits > 1 else 0
    if matrix < 0:
        _store(tl.full((P.columns, P.rows), 0.0, tl.float32), out, written, live, split, index, P)
        return
    tile = Tile(matrix.to(tl.int64), index, out.width, _channels(index, out.width, P))
    rows = inputs.prepare(x, source, written, live, tile.matrix, P.x, P.quantize)

    steps = tl.cdiv(x.rows.width, P.x.depth // P.x.packing)
    start, stop = steps * split // P.splits, steps * (split + 1) // P.splits
    sums = tl.full((P.channels, P.rows), 0.0, tl.float32)
    # Unless it sees that the loop runs, NVIDIA's assembler may serialize the matrix instructions.
    for step in range(tl.maximum(stop - start, 1)):
        sums = P.step(sums, x, rows, w, tile, start + step, P)

    values = _finish(sums * (rows.outer * P.w.gain)[None, :], w, out, tile, P)
    if P.epilogue is not None:
        columns = index * P.columns + tl.arange(0, P.columns)
        values = P.epilogue(values, written[None, :], columns[:, None]).broadcast_to(values.shape)
    _store(values, out, written, live, split, index, P)
