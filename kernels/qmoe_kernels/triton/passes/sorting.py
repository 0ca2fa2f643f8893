"""Sorting many token-expert pairs into slots, on the device: the table that `schedulers.listed` reads."""

import torch
import triton
import triton.language as tl

from qmoe_kernels.triton.launching.launch import cdiv, launch, target_of
from qmoe_kernels.triton.loop.schedulers import NO_ROWS, Pairs, between_offsets, find_group, note_slot
from qmoe_kernels.triton.primitives.intrinsics import await_inputs
from qmoe_kernels.triton.primitives.numbers import load_integers, numbers

_BLOCK = 1024


@triton.jit(do_not_specialize=["count", "length"])
def _sort(
    ids: tl.tuple,
    offsets: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """Each block lists one expert's pairs among `length` positions, after all those that come earlier."""
    await_inputs(TARGET)
    expert, first, lanes = tl.program_id(0), tl.program_id(1) * length, tl.arange(0, BLOCK)
    # Unless it knows that they run, AMD's compiler can break such loops.
    tl.assume(count > 0)
    earlier = tl.full((BLOCK,), 0, tl.int32)
    for start in tl.range(0, count, BLOCK, num_stages=3):
        found = load_integers(ids, start + lanes, start + lanes < count)
        earlier += ((found >= 0) & (found < expert + (start < first))).to(tl.int32)
    end = tl.sum(earlier, 0)
    for start in tl.range(first, tl.minimum(first + length, count), BLOCK, num_stages=3):
        mine = load_integers(ids, start + lanes, start + lanes < count) == expert
        tl.store(order + end + tl.cumsum(mine.to(tl.int32), 0) - 1, start + lanes, mine)
        end += tl.sum(mine.to(tl.int32), 0)
    last = tl.program_id(1) == tl.num_programs(1) - 1
    tl.store(offsets, 0, last & (expert == 0))
    tl.store(offsets + expert + 1, end, last)


@triton.jit
def _list_slots(
    route: tl.tuple, offsets: tl.tuple, order: tl.tensor, ROWS: tl.constexpr, TARGET: tl.constexpr
) -> None:
    """Each block notes one slot."""
    await_inputs(TARGET)
    slot, routed = tl.program_id(0), load_integers(offsets, route.matrices, True)
    expert, start, stop, used = find_group(offsets, slot, routed, route.matrices, ROWS, between_offsets)
    here = start + tl.arange(0, ROWS)
    note_slot(
        route, slot, tl.where(slot < used, expert, NO_ROWS), tl.load(order + here, here < stop, -1), True
    )
    tl.store(route.table, used, slot == 0)


def sort_pairs(route: Pairs, table: torch.Tensor, count: int) -> None:
    """Fill in the route's `table` for its first `count` ids."""
    experts, device, (rows, width) = route.matrices, table.device, table.shape
    target = target_of(device)
    offsets, order = (table.new_empty(size, dtype=torch.int32) for size in (experts + 1, count))
    length = _BLOCK * cdiv(cdiv(count, _BLOCK), cdiv(target.processors, experts))
    grid = experts, cdiv(count, length)
    launch(_sort, grid, device, route.ids, offsets, order, count, length, _BLOCK, target, num_warps=8)
    launch(_list_slots, (rows - 1,), device, route, numbers(offsets), order, width - 1, target, num_warps=1)
