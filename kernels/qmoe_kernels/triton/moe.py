"""A layer of experts: gate and up with the activation, down, and the weighted sum.

Rows between the launches are numbered by token-expert pair, so that nothing is ever permuted. Few pairs
take those three launches. Many take one more first, which sorts them by expert.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe_kernels.activation import Activation
from qmoe_kernels.options import is_batch_invariant
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.triton import schedulers
from qmoe_kernels.triton.intrinsics import await_inputs
from qmoe_kernels.triton.launch import launch, target_of
from qmoe_kernels.triton.layout import operand
from qmoe_kernels.triton.matmuls import most_slots, output, read_input, routed_tiling, run
from qmoe_kernels.triton.numbers import load_integers, numbers
from qmoe_kernels.triton.plans import Tiling, make_plan
from qmoe_kernels.triton.sums import Weighting, add_up
from qmoe_kernels.triton.target import Target

FEW_PAIRS = 256
SCANNED_PAIRS = 1024
"""The most pairs that blocks look through for themselves."""

_SORT_BLOCK = 1024


@triton.jit(do_not_specialize=["count"])
def _sort(
    ids: tl.tuple,
    offsets: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """Each block lists one expert's pairs, in order, after those of all earlier experts."""
    await_inputs(TARGET)
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.full((BLOCK,), 0, tl.int32)
    for start in tl.range(0, count, BLOCK, num_stages=3):
        found = load_integers(ids, start + lanes, start + lanes < count)
        earlier += ((found >= 0) & (found < expert)).to(tl.int32)
    end = tl.sum(earlier, 0)
    tl.store(offsets, 0, expert == 0)
    for start in tl.range(0, count, BLOCK, num_stages=3):
        mine = load_integers(ids, start + lanes, start + lanes < count) == expert
        tl.store(order + end + tl.cumsum(mine.to(tl.int32), 0) - 1, start + lanes, mine)
        end += tl.sum(mine.to(tl.int32), 0)
    tl.store(offsets + expert + 1, end)


def moe_tilings(
    gate_up: WeightSpec, down: WeightSpec, dtype: torch.dtype, target: Target, pairs: int
) -> list[Tiling]:
    tilings = [routed_tiling(spec, dtype, target, pairs, spec.shape[0]) for spec in (gate_up, down)]
    height = min(tiling.rows for tiling in tilings)
    most = SCANNED_PAIRS * 16 // height
    if pairs > most or height > 32 or is_batch_invariant():
        return tilings
    first, second = (tiling._replace(rows=height, coded=False) for tiling in tilings)
    return [first._replace(pairs=FEW_PAIRS if pairs <= FEW_PAIRS else most), second]


def _route(
    index: Tensor, experts: int, tiling: Tiling
) -> tuple[schedulers.Pairs | schedulers.Groups, Any, Any]:
    """The route, and the schedulers that read it for the two projections."""
    pairs, top_k, ids = index.numel(), index.shape[1], numbers(index)
    if tiling.pairs:
        table = index.new_empty((most_slots(pairs, experts, tiling.rows), tiling.rows + 1), dtype=torch.int32)
        return schedulers.Pairs(ids, table, experts, top_k), schedulers.scanned, schedulers.listed
    offsets, order = (index.new_empty(size, dtype=torch.int32) for size in (experts + 1, pairs))
    arguments = (ids, offsets, order, pairs, _SORT_BLOCK, target_of(index.device))
    launch(_sort, (experts,), index.device, *arguments, num_warps=8)
    route = schedulers.Groups(numbers(offsets), None, experts, order, top_k)
    return route, schedulers.grouped, schedulers.grouped


def fused_moe(
    x: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
    weight_on_input: bool,
) -> Tensor:
    (tokens, top_k), (experts, hidden, intermediate) = top_k_index.shape, down.shape
    pairs, target = tokens * top_k, target_of(x.device)
    first, second = moe_tilings(gate_up.spec, down.spec, x.dtype, target, pairs)
    route, *schedules = _route(top_k_index, experts, first)
    by_pair = route._replace(top_k=1)

    shares = top_k_weights if weight_on_input else None
    if first.coded and (weight_on_input or gate_up.spec.has_input_scale):
        source, route = read_input(x, gate_up, first, top_k_index, top_k, shares), by_pair
    else:
        source = read_input(x, gate_up, first, shares=shares)
    inner = output(x, (pairs, intermediate), None, gate_up_bias)
    plan = make_plan(gate_up.spec, x.dtype, target, first, schedules[0], False, activation)
    run(plan, source, operand(gate_up), inner, route, most_slots(pairs, experts, plan.rows), pairs, experts)

    # One expert's result may pass float16's range when the weighted sum does not.
    wide = x.dtype if x.dtype == torch.bfloat16 else torch.float32
    parts = output(x, (tokens, top_k, hidden), wide, down_bias)
    source = read_input(inner.data, down, second, top_k_index if down.spec.has_input_scale else None)
    plan = make_plan(down.spec, x.dtype, target, second, schedules[1])
    run(plan, source, operand(down), parts, by_pair, most_slots(pairs, experts, plan.rows), pairs, experts)

    weighting = Weighting(
        None if weight_on_input else numbers(top_k_weights), None, numbers(top_k_index), experts
    )
    return add_up(parts.data, output(x, (tokens, hidden), None), by=weighting)
