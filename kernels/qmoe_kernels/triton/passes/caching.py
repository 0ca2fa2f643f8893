"""The cache of experts, on the device: one launch plans a step, and one moves what it needs.

An expert is in host memory, and may also be in a slot of its bank or in the transit area. Transit holds a
whole bank, each expert at its own number. The host decides nothing that depends on the routing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe_kernels.triton.launching.launch import device_function, launch, target_of
from qmoe_kernels.triton.primitives.intrinsics import await_inputs
from qmoe_kernels.triton.primitives.numbers import load_integers, numbers

LEARN, IN_PLACE, EVERY_EXPERT = 1, 2, 4
"""The flags of a plan. Without `IN_PLACE` the experts are gathered in transit, and without `LEARN` the slots
and the counts of hits and misses stay as they are."""

PIECE = 16384
"""The bytes that a block moves at a time: eight loads of 16 for each thread."""

_LEARN, _IN_PLACE, _EVERY_EXPERT = map(tl.constexpr, (LEARN, IN_PLACE, EVERY_EXPERT))
_FROM_SLOT, _FROM_TRANSIT, _TO_SLOT, _TO_TRANSIT = map(tl.constexpr, (1, 2, 4, 8))
_LARGEST = tl.constexpr(2**31 - 1)
_IDS_AT_ONCE = 128


class Tables(NamedTuple):
    """What the device knows of one bank.

    Attributes:
        state: int32 [3, experts]: each expert's score, each expert's slot or -1, each slot's expert or -1.
        moves: int32 [1 + 3 * experts]: their number, then each one's expert, slot, and where from and to.
        counts: int64 [4]: hits, misses, and experts that came from the host.
        shown: a copy of `counts` in host memory.
        present: int32 [1 + experts]: the bank that transit holds, then whether it has each of its experts.
    """

    state: Tensor
    moves: Tensor
    counts: Tensor
    shown: Tensor
    present: Tensor


class Places(NamedTuple):
    """A bank's bytes. An expert has several *fields*, and each field is a stack in each place.

    `fields` is int64 [count, 4]: a row's bytes, then the stack's start in each place, in units of 16 bytes.
    """

    host: Tensor
    slots: Tensor
    transit: Tensor
    fields: Tensor


@device_function
def _count(marks: tl.tensor) -> tl.tensor:
    return tl.sum(marks.to(tl.int32), 0)


@device_function
def _first(marks: tl.tensor, each: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(marks, each, _LARGEST), 0)


@triton.jit(do_not_specialize=["count", "experts", "slots", "bank", "flags"])
def _plan(
    ids: tl.tuple,
    renumbered: tl.tensor,
    tables: tl.tuple,
    count: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    bank: tl.tensor,
    flags: tl.tensor,
    POLICY: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """One block, with a lane for each expert, takes a step of the policy and lists the moves."""
    await_inputs(TARGET)
    each, lanes, four = tl.arange(0, BINS), tl.arange(0, BLOCK), tl.arange(0, 4)
    inside, learns, in_place = each < experts, (flags & _LEARN) != 0, (flags & _IN_PLACE) != 0
    uses = tl.full((BINS,), 0, tl.int32) + (flags & _EVERY_EXPERT)
    for start in range(0, count, BLOCK):
        found = load_integers(ids, start + lanes, start + lanes < count)
        routed = (found >= 0) & (found < experts)
        uses += tl.histogram(tl.where(routed, found, 0), BINS, routed)
    wanted = inside & (uses > 0)
    scores = tl.load(tables.state + each, inside, 0)
    places = tl.load(tables.state + experts + each, inside, -1)
    owners = tl.load(tables.state + 2 * experts + each, inside, -1)
    present = (tl.load(tables.present) == bank) & (tl.load(tables.present + 1 + each, inside, 0) != 0)
    counts = tl.load(tables.counts + four)
    # Threads may share a lane, so none writes before all have read.
    tl.debug_barrier()

    before = places >= 0
    scores += tl.where(learns, wanted.to(tl.int32) * POLICY.use - (scores >> POLICY.decay_bits), 0)
    held = before | (wanted & learns)
    ranks = 2 * scores + before.to(tl.int32) + (wanted & (before | in_place)).to(tl.int32) * POLICY.protected
    for _ in range(_count(held) - slots):
        dropped = _first(held & (ranks == tl.min(tl.where(held, ranks, _LARGEST), 0)), each)
        held &= each != dropped
        owners = tl.where(owners == dropped, -1, owners)
    places, admitted = tl.where(held, places, -1), held & (places < 0)
    for _ in range(_count(admitted)):
        expert, slot = _first(held & (places < 0), each), _first(owners < 0, each)
        places, owners = tl.where(each == expert, slot, places), tl.where(each == slot, expert, owners)
    tl.store(tables.state + each, scores, inside)
    tl.store(tables.state + experts + each, places, inside)
    tl.store(tables.state + 2 * experts + each, owners, inside)

    gathers = (flags & _IN_PLACE) == 0
    gathered = wanted & gathers & (present == 0)
    tl.store(tables.present, bank, gathers)
    tl.store(tables.present + 1 + each, (present | gathered).to(tl.int32), inside & gathers)
    source = tl.where(before, _FROM_SLOT, tl.where(present, _FROM_TRANSIT, 0))
    moving = admitted | gathered
    entry = tables.moves + 3 * tl.cumsum(moving.to(tl.int32), 0) - 2
    tl.store(tables.moves, _count(moving))
    tl.store(entry, each, moving)
    tl.store(entry + 1, tl.maximum(places, 0), moving)
    tl.store(entry + 2, source + tl.where(admitted, _TO_SLOT, 0) + tl.where(gathered, _TO_TRANSIT, 0), moving)

    hits, needed = _count(wanted & before & learns), _count(wanted & learns)
    counts += tl.where(four == 0, hits, tl.where(four == 1, needed - hits, _count(moving & (source == 0))))
    tl.store(tables.counts + four, counts, four < 3)
    tl.store(tables.shown + four, counts, four < 3)

    tl.debug_barrier()
    for start in range(0, tl.where(in_place, count, 0), BLOCK):
        found = load_integers(ids, start + lanes, start + lanes < count)
        routed = (found >= 0) & (found < experts)
        slot = tl.load(tables.state + experts + found, routed, 0)
        tl.store(renumbered + start + lanes, tl.where(routed, slot, found), start + lanes < count)


@device_function
def _move_piece(
    places: tl.tuple,
    field: tl.tensor,
    move: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    ITEM: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """`COUNT` items from item `first` of a row that has `row`."""
    EACH: tl.constexpr = 128 // ITEM.primitive_bitwidth
    expert, slot, flags = tl.load(move), tl.load(move + 1), tl.load(move + 2)
    host = places.host.to(tl.pointer_type(ITEM)) + (tl.load(field + 1) * EACH + expert * row)
    slots = places.slots.to(tl.pointer_type(ITEM)) + (tl.load(field + 2) * EACH + slot * row)
    transit = places.transit.to(tl.pointer_type(ITEM)) + (tl.load(field + 3) * EACH + expert * row)
    source = tl.where((flags & _FROM_SLOT) != 0, slots, tl.where((flags & _FROM_TRANSIT) != 0, transit, host))
    at = first + tl.arange(0, COUNT)
    values = tl.load(source + at, at < row)
    tl.store(slots + at, values, (at < row) & ((flags & _TO_SLOT) != 0))
    tl.store(transit + at, values, (at < row) & ((flags & _TO_TRANSIT) != 0))


@triton.jit(do_not_specialize=["fields"])
def _move(
    places: tl.tuple, moves: tl.tensor, fields: tl.tensor, PIECE: tl.constexpr, TARGET: tl.constexpr
) -> None:
    """The blocks take the pieces of all moves in turn, so even one miss keeps the bus full."""
    await_inputs(TARGET)
    count, blocks, turn = tl.load(moves), tl.num_programs(0), tl.program_id(0)
    for index in range(tl.where(count > 0, fields, 0)):
        field = places.fields + 4 * index
        size = tl.load(field)
        pieces = ((size + PIECE - 1) // PIECE).to(tl.int32)
        for job in range(turn, count * pieces, blocks):
            move, piece = moves + 1 + 3 * (job // pieces), job % pieces
            if size % 16 == 0:
                _move_piece(places, field, move, size // 16 * 4, piece * (PIECE // 4), tl.int32, PIECE // 4)
            else:
                for step in range(16):
                    _move_piece(
                        places, field, move, size, (16 * piece + step) * (PIECE // 16), tl.uint8, PIECE // 16
                    )
        turn = (turn + blocks - count * pieces % blocks) % blocks


def plan(ids: Tensor, tables: Tables, slots: int, bank: int, flags: int, policy: object) -> Tensor:
    """Make room for the experts in `ids`. With `IN_PLACE`, returns the ids of their slots."""
    experts, device = tables.state.shape[1], tables.state.device
    count, bins = 0 if flags & EVERY_EXPERT else ids.numel(), max(triton.next_power_of_2(experts), 64)
    renumbered = ids.new_empty(ids.shape, dtype=torch.int32) if flags & IN_PLACE else tables.moves
    arguments = numbers(ids), renumbered, tables, count, experts, slots, bank, flags
    constants = policy, bins, _IDS_AT_ONCE, target_of(device)
    launch(
        _plan, (1,), device, *arguments, *constants, dependent=False, num_warps=min(max(bins // 128, 1), 8)
    )
    return renumbered


def move(places: Places, moves: Tensor, blocks: int) -> None:
    """Carry out a plan."""
    arguments = places, moves, len(places.fields), PIECE, target_of(moves.device)
    launch(_move, (blocks,), moves.device, *arguments, dependent=False, num_warps=4)
