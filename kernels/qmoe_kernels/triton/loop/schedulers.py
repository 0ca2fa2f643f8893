"""Which rows and which matrix a slot of the grid gets.

A scheduler returns the matrix (-1: none, the rows are zeroed), the rows to read, the rows to write, and
which of them exist. Slots are counted on the host for the worst case; one with `NO_ROWS` ends at once.
`rows` and `groups` change from call to call, so they are passed apart from the route.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from qmoe_kernels.triton.launching.launch import device_function
from qmoe_kernels.triton.primitives.numbers import Numbers, load_integers

GROUPS_AT_ONCE = tl.constexpr(256)
NO_ROWS = tl.constexpr(-2)


@device_function
def dense(
    route: tl.tuple, slot: tl.tensor, first: tl.tensor, rows: tl.tensor, groups: tl.tensor, P: tl.constexpr
) -> tuple:
    here = slot * P.rows + tl.arange(0, P.rows)
    return slot * 0, here, here, here < rows


class Batches(NamedTuple):
    """Batch b of the result is batch `left[b]` of x times matrix `right[b]`. `None` means b itself."""

    left: Numbers | None
    right: Numbers | None
    matrices: int


@device_function
def batched(
    route: tl.tuple, slot: tl.tensor, first: tl.tensor, rows: tl.tensor, groups: tl.tensor, P: tl.constexpr
) -> tuple:
    """x has `groups` batches of `rows` rows."""
    tiles = (rows + P.rows - 1) // P.rows
    batch, here = slot // tiles, slot % tiles * P.rows + tl.arange(0, P.rows)
    left = batch if route.left is None else load_integers(route.left, batch, True)
    right = batch if route.right is None else load_integers(route.right, batch, True)
    found = (left >= 0) & (left < groups) & (right >= 0) & (right < route.matrices)
    return (
        tl.where(found, right, -1),
        tl.where(found, left, 0) * rows + here,
        batch * rows + here,
        here < rows,
    )


class Groups(NamedTuple):
    """Rows `offsets[z]:offsets[z + 1]` go to matrix `ids[z]`, or z if there are no ids."""

    offsets: Numbers | None
    ids: Numbers | None
    matrices: int


@device_function
def between_offsets(offsets: tl.tuple, z: tl.tensor, rows: tl.tensor, groups: tl.tensor) -> tuple:
    """The rows before the first offset and after the last count as groups -1 and `groups`."""
    starts = tl.maximum(load_integers(offsets, z, (z >= 0) & (z <= groups)), 0)
    stops = tl.minimum(load_integers(offsets, z + 1, z < groups), rows)
    return starts, tl.where(z == groups, rows, stops)


@device_function
def find_group(
    source: tl.tuple,
    slot: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    HEIGHT: tl.constexpr,
    BOUNDS: tl.constexpr,
) -> tuple:
    """A slot's group, its first row, the group's end, and how many slots have rows.

    `BOUNDS` reads from `source` where groups start and stop.
    """
    tile, group, start, stop = slot, slot * 0, slot * 0, slot * 0
    for base in range(-1, groups + 1, GROUPS_AT_ONCE):
        z = base + tl.arange(0, GROUPS_AT_ONCE)
        starts, stops = BOUNDS(source, z, rows, groups)
        tiles = (tl.maximum(stops - starts, 0) + HEIGHT - 1) // HEIGHT
        within = tile - (tl.cumsum(tiles, 0) - tiles)
        mine = (within >= 0) & (within < tiles)
        group += tl.sum(tl.where(mine, z, 0), 0)
        start += tl.sum(tl.where(mine, starts + within * HEIGHT, 0), 0)
        stop += tl.sum(tl.where(mine, stops, 0), 0)
        tile -= tl.sum(tiles, 0)
    return group, start, stop, slot - tile


@device_function
def grouped(
    route: tl.tuple, slot: tl.tensor, first: tl.tensor, rows: tl.tensor, groups: tl.tensor, P: tl.constexpr
) -> tuple:
    group, start, stop, used = find_group(route.offsets, slot, rows, groups, P.rows, between_offsets)
    matrix = group if route.ids is None else load_integers(route.ids, group, (group >= 0) & (group < groups))
    here = start + tl.arange(0, P.rows)
    found = (matrix >= 0) & (matrix < route.matrices) & (group < groups)
    return tl.where(slot < used, tl.where(found, matrix, -1), NO_ROWS), here, here, here < stop


@device_function
def _within_counts(counts: tl.tuple, z: tl.tensor, rows: tl.tensor, groups: tl.tensor) -> tuple:
    inside = (z >= 0) & (z < groups)
    starts = tl.where(inside, z, 0) * rows
    return starts, starts + tl.minimum(load_integers(counts, z, inside), rows)


@device_function
def counted_slots(counts: tl.tuple, rows: tl.tensor, groups: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """How many of `masked`'s slots have rows. They come first."""
    return find_group(counts, rows * 0, rows, groups, P.rows, _within_counts)[3]


@device_function
def masked(
    route: tl.tuple, slot: tl.tensor, first: tl.tensor, rows: tl.tensor, groups: tl.tensor, P: tl.constexpr
) -> tuple:
    """Each matrix has a batch of `rows` rows. The route counts those that exist; no other is written."""
    matrix, start, stop, _ = find_group(route, slot, rows, groups, P.rows, _within_counts)
    here = start + tl.arange(0, P.rows)
    return matrix, here, here, here < stop


class Pairs(NamedTuple):
    """Pair i reads row `i // top_k` and goes to matrix `ids[i]`. One that goes to none is not written.

    `table` is int32 [1 + slots, 1 + tile rows]: after a first row that may count the slots in use, each
    slot's matrix and then its pairs, padded with -1.
    """

    ids: Numbers | None
    table: Tensor | None
    matrices: int
    top_k: int


@device_function
def note_slot(
    route: tl.tuple, slot: tl.tensor, matrix: tl.tensor, pairs: tl.tensor, wanted: tl.tensor
) -> None:
    entry = route.table + (slot + 1) * (pairs.shape[0] + 1)
    tl.store(entry, matrix, wanted)
    tl.store(entry + 1 + tl.arange(0, pairs.shape[0]), pairs, wanted)


@device_function
def used_slots(route: tl.tuple) -> tl.tensor:
    """Only a sort counts them. They come first."""
    return tl.load(route.table)


@device_function
def single(
    route: tl.tuple, slot: tl.tensor, first: tl.tensor, rows: tl.tensor, groups: tl.tensor, P: tl.constexpr
) -> tuple:
    """So few pairs seldom share a matrix, so each has a slot to itself."""
    matrix, place = load_integers(route.ids, slot, True), tl.arange(0, P.rows)
    found = (matrix >= 0) & (matrix < route.matrices)
    return tl.where(found, matrix, NO_ROWS), slot // route.top_k + place * 0, slot + place * 0, place == 0


@device_function
def scanned(
    route: tl.tuple, slot: tl.tensor, first: tl.tensor, rows: tl.tensor, groups: tl.tensor, P: tl.constexpr
) -> tuple:
    """Few pairs need no sort: every block looks through the ids. A slot's `first` one notes the result."""
    positions = tl.arange(0, P.pairs)
    ids = load_integers(route.ids, positions, positions < rows)
    routed = (ids >= 0) & (ids < route.matrices)
    counts = tl.histogram(tl.where(routed, ids, 0), P.matrices, routed)
    tiles = (counts + P.rows - 1) // P.rows
    earlier = tl.cumsum(tiles, 0) <= slot
    matrix, tile = tl.sum(earlier.to(tl.int32), 0), slot - tl.sum(tl.where(earlier, tiles, 0), 0)
    # The pair of rank r comes after every position that has seen at most r of the matrix's pairs.
    seen = tl.cumsum((routed & (ids == matrix)).to(tl.int32), 0)
    ranks = tl.maximum(seen - tile * P.rows, 0)
    pairs = tl.cumsum(tl.histogram(ranks % P.rows, P.rows, ranks < P.rows), 0)
    live = pairs < rows
    matrix = tl.where(matrix < route.matrices, matrix, NO_ROWS)
    note_slot(route, slot, matrix, tl.where(live, pairs, -1), first)
    return matrix, pairs // route.top_k, pairs, live


@device_function
def listed(
    route: tl.tuple, slot: tl.tensor, first: tl.tensor, rows: tl.tensor, groups: tl.tensor, P: tl.constexpr
) -> tuple:
    """What `scanned` or a sort noted in an earlier launch."""
    entry = route.table + (slot + 1) * (P.rows + 1)
    pairs = tl.load(entry + 1 + tl.arange(0, P.rows))
    return tl.load(entry), pairs // route.top_k, pairs, pairs >= 0
