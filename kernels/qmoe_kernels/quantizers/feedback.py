"""Error feedback: round a matrix column by column, and let later columns make up for earlier ones.

This is GPTQ in its LDL form, which needs one Cholesky factor and no inverse. Blocks go in order of their
inputs' energy, and so do the columns inside each. No column leaves its block, so the result needs no
act-order.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.quantizers.levels import Levels
from qmoe_kernels.quantizers.loops import loops_for
from qmoe_kernels.quantizers.search import choose_levels
from qmoe_kernels.schemes import Scheme

_DAMPING = 0.01


class _Factors(NamedTuple):
    order: Tensor  # [blocks, block size], the columns in the order of rounding
    within: Tensor  # [blocks, block size, block size], what a column takes on from its own block
    across: Tensor  # [blocks, block size, K], and from earlier blocks
    importance: Tensor  # [blocks, block size], the cost of the error that nothing makes up for


class InputMoments:
    """The mean of `outer(x, x)` over a weight's inputs, [K, K]. Weights with one input can share it."""

    def __init__(self, moments: Tensor) -> None:
        if moments.ndim != 2 or moments.shape[0] != moments.shape[1] or not moments.sum().isfinite():
            raise QmoeError(f"input moments must be finite and of shape [K, K], found {list(moments.shape)}")
        self.moments = moments.float()
        self._factors: dict[int, _Factors] = {}

    def factors(self, block_k: int) -> _Factors:
        if block_k not in self._factors:
            self._factors[block_k] = _factor(self.moments, block_k)
        return self._factors[block_k]


def _factor(moments: Tensor, block_k: int) -> _Factors:
    padding = -len(moments) % block_k
    energy = F.pad(moments.diagonal(), (0, padding)).view(-1, block_k)
    blocks = energy.amax(-1).argsort(descending=True, stable=True)
    order = energy.argsort(dim=-1, descending=True, stable=True)[blocks] + blocks[:, None] * block_k
    backward = order.flatten().flip(0)
    ordered = F.pad(moments, (0, padding, 0, padding)).index_select(0, backward).index_select(1, backward)
    ordered /= float(energy.mean()) or 1.0
    ordered.diagonal().add_(_DAMPING)
    lower, failed = torch.linalg.cholesky_ex(ordered)
    if failed:
        raise QmoeError("input moments must be positive semi-definite, as the mean of outer(x, x) is")
    coupling = lower.T.flip(0, 1)
    pivots = coupling.diagonal().clone()
    coupling = coupling.div_(pivots[:, None]).unflatten(0, (-1, block_k))
    within = coupling.unflatten(2, (-1, block_k)).diagonal(dim1=0, dim2=2).permute(2, 0, 1).contiguous()
    identity = torch.eye(block_k).to(moments).expand_as(within)
    across = torch.linalg.solve_triangular(within, identity, upper=False, unitriangular=True) @ coupling
    return _Factors(order, within, across, pivots.square().view(-1, block_k))


def round_with_feedback(
    blocks: Tensor, scheme: Scheme, dtype: torch.dtype, inputs: InputMoments
) -> tuple[Tensor, Levels]:
    """float32 [rows, blocks in a row, block size] -> the same with every value on a level, and the levels."""
    rows, count, size = blocks.shape
    factors, columns = inputs.factors(size), blocks.flatten(1).T.contiguous()
    change = torch.empty_like(columns)
    levels = blocks.new_empty(len(Levels._fields), rows, count)
    for turn, (order, within, across, importance) in enumerate(zip(*factors, strict=True)):
        done, original = turn * size, columns.index_select(0, order)
        target = torch.addmm(original, across[:, :done], change[:done])
        chosen = choose_levels(target.T.contiguous()[:, None], scheme, dtype, importance[None])
        rounded = loops_for(blocks).feed_back(target, within, chosen, scheme)
        torch.sub(original, rounded, out=change[done : done + size])
        columns.index_copy_(0, order, rounded)
        levels.index_copy_(2, order[:1] // size, torch.stack(chosen))
    return columns.T.contiguous().view_as(blocks), Levels(*levels.view(len(levels), -1, 1))
