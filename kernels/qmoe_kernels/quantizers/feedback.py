"""Error feedback: round a matrix column by column, and let later columns make up for earlier ones.

This is GPTQ in its LDL form, which needs one Cholesky factor and no inverse. Blocks go in order of their
inputs' energy, and so do the columns inside each. No column leaves its block, so the result needs no
act-order.
"""

from collections.abc import Sequence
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
    matrices: Sequence[Tensor], scheme: Scheme, dtype: torch.dtype, inputs: Sequence[InputMoments]
) -> list[tuple[Tensor, Levels]]:
    """Each float32 [rows, blocks in a row, block size] -> the same, rounded, and its levels.

    The matrices go through each step together, since one block of one matrix is little work.
    """
    rows, count, size = matrices[0].shape
    factors = [moments.factors(size) for moments in inputs]
    # Both are [matrices, columns in the order of rounding, rows].
    columns, change = matrices[0].new_empty(2, len(matrices), count * size, rows)
    for ordered, matrix, own in zip(columns, matrices, factors, strict=True):
        torch.index_select(matrix.flatten(1).T.contiguous(), 0, own.order.flatten(), out=ordered)
    within = torch.stack([own.within for own in factors], 1)
    importance = torch.stack([own.importance for own in factors], 1)
    levels = columns.new_empty(len(matrices), len(Levels._fields), rows, count)
    for turn in range(count):
        done, block = turn * size, slice(turn * size, (turn + 1) * size)
        target = columns[:, block].clone(memory_format=torch.contiguous_format)
        for part, changed, own in zip(target, change, factors, strict=True):
            part.addmm_(own.across[turn, :, :done], changed[:done])
        chosen = choose_levels(target.mT.transpose(0, 1).contiguous(), scheme, dtype, importance[turn])
        chosen = Levels(*(term.view(rows, -1).T for term in chosen))
        rounded = loops_for(target).feed_back(target, within[turn], chosen, scheme)
        torch.sub(columns[:, block], rounded, out=change[:, block])
        columns[:, block], levels[..., turn] = rounded, torch.stack(chosen, 1)
    results = []
    for rounded, terms, own in zip(columns, levels, factors, strict=True):
        values = rounded.index_select(0, own.order.flatten().argsort()).T.contiguous()
        terms = terms.index_select(2, own.order[:, 0].argsort())
        results.append((values.view(rows, count, size), Levels(*terms.view(len(terms), -1, 1))))
    return results
