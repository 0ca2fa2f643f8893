"""The main loop that every matmul runs."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qmoe_kernels.triton.launching.launch import device_function
from qmoe_kernels.triton.launching.target import Parameters, Target
from qmoe_kernels.triton.layouts.operands import OperandFormat
from qmoe_kernels.triton.loop import inputs
from qmoe_kernels.triton.loop.gates import Gate, activate
from qmoe_kernels.triton.loop.schedulers import NO_ROWS, counted_slots, masked, used_slots
from qmoe_kernels.triton.primitives.intrinsics import await_inputs, convert, prefetch, uniform

SLOTS_TOGETHER = tl.constexpr(8)
"""Neighbouring tall tiles take this many slots for one tile of channels, and so share it in the cache."""

STEPS_AHEAD = tl.constexpr(8)
"""The steps of its weights that an early block asks for while it waits."""


@dataclass(frozen=True, eq=False)
class Plan(Parameters):
    """One variant of `product`.

    Attributes:
        x, w: the operands' formats. With `quantize`, x is quantized to that format as it is read.
        step: a function of `steps.py`. `native` lets it use block-scaled tensor cores.
        schedule: a function of `schedulers.py`. `pairs` and `matrices` bound what `scanned` looks through.
        rows, channels: the tile. `ragged` says that the last channels do not fill one.
        swapped: the activations are the left operand, and a tile has at most two weight scales.
        split_k: K is cut into as many pieces as the grid has columns. None is empty.
        early: the route was ready before the kernel ahead began, so weights are fetched while that one runs.
        persistent: each block takes many tiles in turn, and the copy engine brings their weights.
        gate, epilogue: the activation, and the caller's function of value, row and column.
        requantize: the format to store the result in, for the next projection.
    """

    x: OperandFormat
    w: OperandFormat
    quantize: OperandFormat | None
    step: Any
    native: bool = False
    schedule: Any = None
    rows: int = 0
    channels: int = 0
    ragged: bool = False
    swapped: bool = False
    split_k: bool = False
    early: bool = False
    persistent: bool = False
    pairs: int = 0
    matrices: int = 0
    transposed: bool = False
    gate: Gate | None = None
    epilogue: Any = None
    requantize: OperandFormat | None = None
    warps: int = 4
    stages: int = 3

    @functools.cached_property
    def target(self) -> Target:
        return self.w.target

    @property
    def name(self) -> str:
        """What profilers call the kernel."""
        tile = f"{self.channels}x{self.rows}x{self.x.depth}"
        return f"{self.step.__name__}_{self.schedule.__name__}_{tile}{'_persistent' * self.persistent}"

    @property
    def coded(self) -> OperandFormat:
        """The format in which activations reach the tensor cores."""
        return self.quantize or self.x

    @property
    def is_masked(self) -> bool:
        """Its worst case has far more slots than are used, so each block takes the used ones in turn."""
        return self.schedule is masked

    @property
    def gated(self) -> bool:
        return self.gate is not None and self.gate.gated

    @functools.cached_property
    def columns(self) -> int:
        """The width of a tile of the result."""
        return self.channels // 2 if self.gated else self.channels


class Output(NamedTuple):
    """Contiguous rows of `width` values, and a bias for each row of each matrix.

    If the values are codes, `scales` are their blocks'.
    """

    data: Tensor
    width: int
    bias: Tensor | None = None
    scales: Tensor | None = None


class Tile(NamedTuple):
    """A block's share of the weight: the matrix, which tile of `width` columns, and its channels.

    `copier` is the copy engine's descriptor of the weight, in a persistent kernel.
    """

    matrix: tl.tensor
    index: tl.tensor
    width: tl.tensor
    channels: tl.tensor
    copier: Any


@device_function
def _place(block: tl.tensor, slots: tl.tensor, tiles: tl.tensor, P: tl.constexpr) -> tuple:
    """A block's slot, and which of the tiles of channels it takes."""
    if P.rows <= 32:
        slot, index = block // tiles, block % tiles
    else:
        band, within = block // (tiles * SLOTS_TOGETHER), block % (tiles * SLOTS_TOGETHER)
        height = tl.minimum(slots - band * SLOTS_TOGETHER, SLOTS_TOGETHER)
        slot, index = band * SLOTS_TOGETHER + within % height, within // height
    return slot, index


@device_function
def _channels(index: tl.tensor, width: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A tile's rows of the weight. Those past the edge repeat the last, so that loads need no mask.

    A gated tile has eight rows of gate, then the same eight of up. One thread then holds both sums.
    """
    place = tl.arange(0, P.channels)
    columns = index * P.columns + (place // 16 * 8 + place % 8 if P.gated else place)
    if P.ragged:
        columns = tl.minimum(columns, width - 1)
    return (columns + place // 8 % 2 * width if P.gated else columns).to(tl.uint32).to(tl.int64)


@device_function
def _span(x: tl.tuple, P: tl.constexpr) -> tuple:
    """The first step of K that this block takes, and how many."""
    start, steps = 0, tl.cdiv(x.rows.width, P.x.depth // P.x.packing)
    if P.split_k:
        start = steps * tl.program_id(1) // tl.num_programs(1)
        steps = steps * (tl.program_id(1) + 1) // tl.num_programs(1) - start
    # Unless it sees that the loop runs, NVIDIA's assembler may serialize the matrix instructions.
    return start, tl.maximum(steps, 1)


@device_function
def _fetch_ahead(x: tl.tuple, w: tl.tuple, tile: tl.tuple, P: tl.constexpr) -> None:
    """Only as far as the shared cache, which stays right whatever the kernel ahead writes."""
    start, count = _span(x, P)
    steps = (start * (P.x.depth // P.w.depth)) + tl.arange(0, STEPS_AHEAD)
    steps = tl.minimum(steps, (start + count - 1) * (P.x.depth // P.w.depth))
    prefetch(P.w.locate(w, tile.matrix, tile.channels[:, None], steps[None, :], P.w), P.target)


@device_function
def _store(
    values: tl.tensor, out: tl.tuple, rows: tl.tensor, live: tl.tensor, index: tl.tensor, P: tl.constexpr
) -> None:
    """Piece s of K writes its share of row r to row `r * pieces + s`."""
    columns, rows = index * P.columns + tl.arange(0, P.columns), rows.to(tl.int64)
    inside = columns < out.width
    if P.split_k:
        rows = rows * tl.num_programs(1) + tl.program_id(1)
    if P.requantize is None:
        values = convert(values, out.data.dtype.element_ty)
    else:
        # Rounded first, so that the codes are those that a pass of its own would give.
        values = tl.where(inside[:, None], convert(convert(values, P.requantize.work), tl.float32), 0.0)
        values, scales = inputs.encode(values.T, P.requantize)
        values = values.T
        tl.store(out.scales + rows[:, None] * tl.cdiv(out.width, P.columns) + index, scales, live[:, None])
    tl.store(
        out.data + (rows * out.width)[None, :] + columns[:, None], values, live[None, :] & inside[:, None]
    )


@device_function
def _finish(sums: tl.tensor, w: tl.tuple, out: tl.tuple, tile: tl.tuple, P: tl.constexpr) -> tl.tensor:
    channels = tile.matrix * (out.width * (P.channels // P.columns)) + tile.channels
    if w.outer is not None and not P.transposed:
        sums *= tl.load(w.outer + channels)[:, None]
    if out.bias is not None:
        sums += convert(tl.load(out.bias + channels), tl.float32)[:, None]
    return sums if P.gate is None else activate(sums, P.gate)


@device_function
def _multiply(
    x: tl.tuple,
    w: tl.tuple,
    out: tl.tuple,
    tile: tl.tuple,
    source: tl.tensor,
    written: tl.tensor,
    live: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One tile: loop over K, finish, store."""
    rows = inputs.prepare(x, source, written, live, tile.matrix, P.x, P.quantize)
    start, count = _span(x, P)
    sums = tl.full((P.channels, P.rows), 0.0, tl.float32)
    for step in range(count):
        sums = P.step(sums, x, rows, w, tile, start + step, P)

    values = _finish(sums * (rows.outer * P.w.gain)[None, :], w, out, tile, P)
    if P.epilogue is not None:
        columns = tile.index * P.columns + tl.arange(0, P.columns)
        values = P.epilogue(values, written[None, :], columns[:, None]).broadcast_to(values.shape)
    _store(values, out, written, live, tile.index, P)


@triton.jit(
    do_not_specialize=["count", "groups", "slots"],
    repr=lambda launch: f"qmoe_{launch.constants['P'].name.value}",
)
def product(
    x: tl.tuple,
    w: tl.tuple,
    copier: tl.tensor,
    out: tl.tuple,
    route: tl.tuple,
    count: tl.tensor,
    groups: tl.tensor,
    slots: tl.tensor,
    P: tl.constexpr,
) -> None:
    """`x @ w.T`: each block finds a tile and multiplies it. `count` and `groups` are for the scheduler."""
    tiles = tl.cdiv(out.width, P.columns)
    if not P.early:
        await_inputs(P.target)
    if P.persistent or P.is_masked:
        if P.is_masked:
            slots = counted_slots(route, count, groups, P)
        elif route is not None:
            slots = used_slots(route)
        # Flattened, the loops load the start of a tile while they finish the one before. Decoding
        # leaves no registers for that.
        FLAT: tl.constexpr = P.persistent and P.native
        for block in tl.range(
            tl.program_id(0), slots * tiles, tl.num_programs(0), flatten=FLAT, disable_licm=P.is_masked
        ):
            slot, index = _place(block, slots, tiles, P)
            matrix, source, written, live = P.schedule(route, slot, False, count, groups, P)
            tile = Tile(matrix.to(tl.int64), index, out.width, _channels(index, out.width, P), copier)
            _multiply(x, w, out, tile, source, written, live, P)
    else:
        slot, index = _place(tl.program_id(0), slots, tiles, P)
        matrix, source, written, live = P.schedule(route, slot, index == 0, count, groups, P)
        matrix = uniform(matrix, P.target)
        tile = Tile(
            tl.maximum(matrix, 0).to(tl.int64), index, out.width, _channels(index, out.width, P), None
        )
        if P.early:
            _fetch_ahead(x, w, tile, P)
            await_inputs(P.target)
        if matrix == NO_ROWS:
            return
        if P.requantize is None:  # noqa: SIM102 (the first test is made when compiling)
            if matrix < 0:
                _store(tl.full((P.columns, P.rows), 0.0, tl.float32), out, written, live, index, P)
                return
        _multiply(x, w, out, tile, source, written, live, P)
