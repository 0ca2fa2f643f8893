"""The steps of quantizing that touch every weight, in torch. `cpu/quantize_ops.py` has the same in C++.

Blocks are float32 [blocks, block size].
"""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from qmoe_kernels.backends import default_backend
from qmoe_kernels.codes import decode_elements, encode_e2m1, encode_e4m3, pack_bits
from qmoe_kernels.quantizers.levels import Levels
from qmoe_kernels.schemes import Element, Scheme, Shift


def loops_for(blocks: Tensor) -> ModuleType:
    """The module that has these functions for a tensor's device."""
    native = blocks.is_cpu and default_backend(blocks.device) == "cpu"
    return importlib.import_module("qmoe_kernels.cpu.quantize_ops" if native else __name__)


def extremes(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's least and greatest value, [blocks, 1]."""
    return blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)


def encode(blocks: Tensor, levels: Levels, scheme: Scheme) -> Tensor:
    """The nearest code, one to a byte. Ties go to the even one."""
    steps = (blocks - levels.offset).div_(levels.scale)
    if scheme.element is Element.UINT:
        return steps.round_().add_(levels.zero).clamp_(0, 2**scheme.bits - 1).to(torch.uint8)
    return encode_e2m1(steps) if scheme.element is Element.E2M1 else encode_e4m3(steps)


def encode_rows(blocks: Tensor, levels: Levels, scheme: Scheme, rows: int) -> Tensor:
    """The nearest codes, packed into `rows` bit streams."""
    return pack_bits(encode(blocks, levels, scheme).view(rows, -1), scheme.bits)


def _nearest_steps(blocks: Tensor, levels: Levels, scheme: Scheme) -> Tensor:
    return decode_elements(encode(blocks, levels, scheme), scheme.element).sub_(levels.zero)


def fit(blocks: Tensor, importance: Tensor, levels: Levels, scheme: Scheme) -> tuple[Tensor, Levels]:
    """Round each block to each candidate: the weighted squared error, and the best levels for those codes.

    `importance` is [any divisor of blocks, block size], and repeats.
    """
    weights = importance.repeat(len(blocks) // len(importance), 1)
    total, sums = weights.sum(-1, keepdim=True), []
    for candidate in map(Levels._make, zip(*(term.split(1, -1) for term in levels), strict=True)):
        steps = _nearest_steps(blocks, candidate, scheme)
        miss = blocks - candidate.offset - steps * candidate.scale
        terms = (miss * miss, miss, miss * steps, steps, steps * steps)
        sums.append(torch.stack([(weights * term).sum(-1) for term in terms]))
    error, miss, miss_steps, steps, squares = torch.stack(sums, -1)
    if scheme.shift is not Shift.OFFSET:
        miss = steps = torch.zeros_like(steps)
    spread = squares - steps * steps / total
    slope = torch.where(spread > 1e-4 * squares, (miss_steps - miss * steps / total) / spread, 0.0)
    return error, Levels(levels.scale + slope, levels.offset + (miss - slope * steps) / total, levels.zero)


def feed_back(columns: Tensor, coupling: Tensor, levels: Levels, scheme: Scheme) -> Tensor:
    """Round `columns` [matrices, count, rows] in turn, to `levels` [matrices, rows]. Gives the values.

    Column j of matrix m first takes on `coupling[m, j, i]` times the whole change to each earlier column i.
    """
    rounded, change = torch.empty_like(columns), torch.empty_like(columns)
    for index, column in enumerate(columns.unbind(1)):
        target = column + (coupling[:, index, None, :index] @ change[:, :index])[:, 0]
        rounded[:, index] = _nearest_steps(target, levels, scheme) * levels.scale + levels.offset
        change[:, index] = column - rounded[:, index]
    return rounded
