"""Search each block's levels for the least weighted squared error."""

import math

import torch
from torch import Tensor

from qmoe_kernels.codes import decode_scales, encode_e4m3
from qmoe_kernels.quantizers.levels import Levels
from qmoe_kernels.quantizers.loops import loops_for
from qmoe_kernels.quantizers.rounding import TINY, plain_levels
from qmoe_kernels.schemes import Element, ScaleCode, Scheme, Shift

# Where the end levels start, in steps inside the extremes. The error has many shallow minima, so several
# starts with one least-squares refit beat one start with many.
_INSETS = (-0.2, 0.15, 0.5, 0.85)
_DEEPER, _DEEPEST = 0.35, 0.5
_E4M3_STEPS = (0, -2, -1, 1, 2, 3, 4, 5)  # four codes up, the block's peak lands on 4 instead of 6
_LARGEST_E4M3_CODE = 126
_ROWS_FOR_A_GUESS = 64
_MOST_UNUSUAL = 10


def is_searched(scheme: Scheme) -> bool:
    """E4M3 is not: its error is nearly the same at any scale that does not clip."""
    return scheme.element is not Element.E4M3 and scheme.block_n == 1


def choose_levels(blocks: Tensor, scheme: Scheme, dtype: torch.dtype, importance: Tensor | None) -> Levels:
    """Levels for the rows of a matrix, cut into blocks: float32 [rows, blocks in a row, block size].

    With no `importance` [blocks in a row, block size], this is plain rounding. With it, no block's weighted
    error is above that of the plain levels.
    """
    loops, flat = loops_for(blocks), blocks.flatten(0, 1)
    low, high = loops.extremes(flat)
    if scheme.block_n != 1 and scheme.scale_code is not ScaleCode.NONE:
        shape = (-1, scheme.block_n or len(blocks), blocks.shape[1])
        low = low.view(shape).amin(1, keepdim=True).expand(shape).reshape(-1, 1)
        high = high.view(shape).amax(1, keepdim=True).expand(shape).reshape(-1, 1)
    plain = plain_levels(low, high, scheme, dtype)
    if importance is None or not is_searched(scheme):
        return plain
    if scheme.element is Element.UINT:
        _, candidates = loops.fit(flat, importance, _integer_starts(low, high, flat.shape[1], scheme), scheme)
        for term, first in zip(candidates, plain, strict=True):
            term[:, :1] = first
        candidates = candidates.rounded_to(dtype)
    else:
        candidates = Levels.of(_coded_scales(plain.scale, scheme.scale_code))
    errors, _ = loops.fit(flat, importance, candidates, scheme)
    # A constant block gives starts with no scale. The first of equal errors is the plain one.
    errors = errors.nan_to_num_(torch.inf, torch.inf).masked_fill_(candidates.scale == 0, torch.inf)
    best = errors.argmin(-1, keepdim=True)
    return Levels(*(term.gather(-1, best) for term in candidates))


def guess_importance(weight: Tensor) -> Tensor:
    """With no data, an `importance` [K] for a trained matrix [N, K] that reads the residual stream.

    A few channels of that stream are far larger than the rest. Training leaves their columns unusually
    small or unusually large, and an even search would sacrifice just those. In an output projection, small
    columns are idle ones, and this guess does harm.
    """
    if len(weight) < _ROWS_FOR_A_GUESS:
        return weight.new_ones(weight.shape[1], dtype=torch.float32)
    power = weight.new_zeros(weight.shape[1], dtype=torch.float32)
    for rows in weight.split(_ROWS_FOR_A_GUESS):
        power += rows.float().square().sum(0)
    ratio = (power / power.median()).nan_to_num(1.0).clamp(1 / _MOST_UNUSUAL, _MOST_UNUSUAL)
    return (ratio + 1 / ratio).square() / 4


def _integer_starts(low: Tensor, high: Tensor, size: int, scheme: Scheme) -> Levels:
    top = 2**scheme.bits - 1
    if scheme.shift is Shift.SYMMETRIC:
        # The codes reach one step further down than up.
        reach = torch.linspace(-0.5, 2.0, len(_INSETS) ** 2).to(low)
        half = 2 ** (scheme.bits - 1)
        scale = torch.maximum(-low / (half + reach), high / (half - 1 + reach))
        return Levels.of(scale, zero=torch.full_like(scale, half))
    # With few levels for many values, it pays to give up more of the extremes.
    deeper = min(max(math.log2(size) - scheme.bits - 3, 0) * _DEEPER, _DEEPEST)
    below, above = torch.cartesian_prod(*[low.new_tensor(_INSETS) + deeper] * 2).T
    if scheme.shift is Shift.ZERO_POINT:
        low, high = low.clamp(max=0), high.clamp(min=0)
    scale = (high - low) / (top + below + above)
    offset = torch.addcmul(low, scale, below)
    if scheme.shift is Shift.OFFSET:
        return Levels.of(scale, offset)
    return Levels.of(scale, zero=(-offset / scale).nan_to_num_().round_().clamp_(0, top))


def _coded_scales(plain: Tensor, code: ScaleCode) -> Tensor:
    if code is ScaleCode.E8M0:
        return (plain * plain.new_tensor([1.0, 0.5])).clamp_(min=TINY)
    every = torch.arange(_LARGEST_E4M3_CODE + 1, device=plain.device)
    near = (every[:, None] + every.new_tensor(_E4M3_STEPS)).clamp_(1, _LARGEST_E4M3_CODE)
    return decode_scales(near.to(torch.uint8), code).index_select(0, encode_e4m3(plain)[:, 0].int())
