"""Cutting a matmul into blocks: the rule's choice, and its neighbours, which a device may prefer."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from qmoe_kernels.packed import WeightSpec
from qmoe_kernels.triton.launching.launch import cdiv
from qmoe_kernels.triton.launching.target import Target
from qmoe_kernels.triton.layouts.operands import STEP
from qmoe_kernels.triton.loop import steps
from qmoe_kernels.triton.loop.kernel import Plan
from qmoe_kernels.triton.loop.plans import Tiling, is_light, operand_plan

_INVARIANT_ROWS = 64
_SPLITS = (2, 4, 8, 16, 32)
_FULL = 0.9
"""With this many blocks for each processor, the device counts as full."""


class Work(NamedTuple):
    """One launch: `groups` runs of about `rows` rows. Only a `dense` one can split K.

    With `copyable`, every slot has a matrix and the weight is contiguous, as a persistent kernel needs.
    """

    spec: WeightSpec
    dtype: torch.dtype
    target: Target
    rows: int
    groups: int = 1
    transposed: bool = False
    dense: bool = False
    copyable: bool = False

    @property
    def plan(self) -> Plan:
        return operand_plan(self.spec, self.dtype, self.target, self.transposed, False)

    @property
    def steps(self) -> int:
        return cdiv(self.spec.shape[-2 if self.transposed else -1], STEP)

    def blocks(self, tiling: Tiling) -> int:
        across = cdiv(self.spec.shape[-1 if self.transposed else -2], tiling.channels)
        return self.groups * cdiv(self.rows, tiling.rows) * across * tiling.splits


def tallest(plan: Plan) -> int:
    """The most rows whose sums fit in registers, beside the operands."""
    if plan.step in (steps.decoded, steps.transposed) and plan.x.work == tl.float32:
        return 16
    two_sums = plan.w.late or plan.step is steps.fp8
    roomy = plan.target.has_async_products and (plan.native or plan.step is steps.decoded)
    if plan.target.capability == 90 and is_light(plan) and plan.x.work == tl.float16:
        # The widest tile has no room to store the float32 that a float16 layer needs.
        return 64
    return 128 if roomy and not two_sums else 64


def _widths(work: Work, rows: int) -> list[int]:
    """The channels that a tile of that height may have, widest first."""
    plan = work.plan
    if work.transposed or plan.step is steps.block_scaled:
        return [128]
    if tallest(plan) == 16:
        return [64]
    if work.target.capability == 90 and is_light(plan) and rows == 128:
        return [256]
    broad = work.target.capability == 90 and plan.step is steps.fp8 and rows == 64
    return [256] * broad + [128] + [64] * (rows < 128)


def _can_persist(work: Work, tiling: Tiling) -> bool:
    """The copy engine needs whole bands of gate and of up, rows that start on 16 bytes, and one field."""
    plan, (rows, width) = work.plan, work.spec.shape[-2:]
    fp8 = plan.step is steps.fp8 and plan.native and width % 16 == 0
    paired = plan.step is steps.decoded and plan.w.bits in (4, 8) and plan.w.low_bits and not plan.w.late
    fits = tiling.rows >= 64 and tiling.splits == 1 and rows % 16 == 0
    return bool(work.copyable and work.target.capability == 90 and fits and (fp8 or paired))


def _tile(work: Work, rows: int, channels: int, splits: int = 1) -> Tiling:
    return Tiling(rows, channels, splits, coded=bool(work.spec.quantize_activations) and not work.transposed)


def _smaller_and_smaller(work: Work, height: int) -> Iterator[Tiling]:
    """Tilings in the order of their cost, each with at least the blocks of the one before."""
    for rows in [height, 64] if height > 64 else [height]:
        yield from (_tile(work, rows, channels) for channels in _widths(work, rows))
    channels, splits = _widths(work, rows)[-1], [1, *(n for n in _SPLITS if work.dense and n <= work.steps)]
    yield from (_tile(work, rows, channels, each) for each in splits[1:])
    while work.dense and rows > 16:
        rows //= 2
        yield _tile(work, rows, channels, splits[-1])


def height_for(work: Work) -> int:
    """Groups are uneven, so a short tile has room for a quarter more than their mean. In tall ones that
    would be mostly padding.
    """
    wanted = work.rows if work.dense else min(cdiv(5 * work.rows, 4), 64 if work.rows <= 96 else 128)
    return min(max(triton.next_power_of_2(wanted), 16), tallest(work.plan))


def choose_tiling(work: Work, height: int | None = None) -> Tiling:
    """The cheapest tiling that fills the device, with tiles of that `height` if one is given."""
    options = [*_smaller_and_smaller(work, height or height_for(work))]
    options = [tiling for tiling in options if height in (None, tiling.rows)]
    processors = work.target.processors

    def fills(tiling: Tiling) -> bool:
        # Short tiles wait on memory, which several blocks on a processor hide, unless each has too few steps.
        again = tiling.rows <= 32 and (
            not work.dense or work.steps >= 8 * tiling.splits or tiling.channels > 64
        )
        return work.blocks(tiling) >= processors * (2 if again else _FULL)

    tiling = next(filter(fills, options), None) or max(options, key=work.blocks)
    persistent = work.plan.step is steps.fp8 and tiling.channels == 256 and _can_persist(work, tiling)
    return tiling._replace(persistent=persistent)


def invariant_tiling(work: Work) -> Tiling:
    """One variant, whatever the batch."""
    rows = min(_INVARIANT_ROWS, tallest(work.plan))
    return _tile(work, rows, min(_widths(work, rows)[0], 128))


def heights_near(work: Work, rows: int) -> list[int]:
    """The next shorter and the next taller tile. Only sm90's tensor cores gain from eight rows."""
    least = 8 if work.target.capability == 90 and work.plan.step in (steps.decoded, steps.fp8) else 16
    shorter = [rows // 2] if rows > least else []
    return shorter + ([2 * rows] if rows < min(2 * work.rows, tallest(work.plan)) else [])


def neighbours(work: Work, tiling: Tiling) -> Iterator[Tiling]:
    """Tilings of the same height that differ in one thing, the likeliest to win first."""
    if _can_persist(work, tiling):
        yield tiling._replace(persistent=not tiling.persistent)
    for channels in _widths(work, tiling.rows):
        if channels in (tiling.channels // 2, tiling.channels * 2):
            yield tiling._replace(channels=channels)
    if work.dense and tiling.channels < 256 and work.blocks(tiling) < 4 * work.target.processors:
        for splits in (tiling.splits // 2, tiling.splits * 2):
            if 1 <= splits <= min(work.steps, _SPLITS[-1]):
                yield tiling._replace(splits=splits, persistent=False)
    if tiling.coded and tiling.rows <= 16:
        yield tiling._replace(coded=False)
    if not work.target.capability:
        # AMD's pipeliner gets some tiles wrong, and something must pass.
        yield tiling._replace(pipelined=False)
