"""How close a kernel's result must be to the reference's."""

import torch
from torch import Tensor

TOLERANCE = 0.03
"""For a row's error, as a share of its norm. Rounding to bfloat16 gives 0.5%, and the CPU's int8 1.5%."""

REQUANTIZED_TOLERANCE = {8: 0.05, 4: 0.08}
"""By the bits of the activations between two projections: one near an edge may take either code."""

_ELEMENT_FACTOR = 4 / 3
_CHUNK = 1 << 24


def _size(rows: Tensor) -> Tensor:
    """Each row's norm and largest value."""
    return torch.stack([torch.linalg.vector_norm(rows, dim=1), rows.abs().amax(1)])


def wrong_rows(found: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> Tensor:
    """For each row of `found`, whether it is too far from its row of `expected`, which it repeats in turn.

    Both its norm and each element are bounded. A row of very few elements can be small by chance, so the
    other rows' size counts a little too. Rows that the reference cannot give as finite numbers say nothing.
    """
    tiny, expected = torch.finfo(expected.dtype).tiny, expected.float()
    size = _size(expected)
    typical = size.nan_to_num(0, 0).mean(1, keepdim=True)
    bounds = torch.maximum(size, typical / expected.shape[1]) * tolerance + tiny
    bounds[1] *= _ELEMENT_FACTOR
    wrong = []
    for rows in torch.arange(len(found), device=found.device).split(max(1, _CHUNK // found.shape[1])):
        probes = rows % len(expected)
        within = _size(found[rows] - expected[probes]) <= bounds[:, probes]
        wrong.append(~(within | ~size[:, probes].isfinite()).all(0))
    return torch.cat(wrong)


def agrees(found: Tensor, expected: Tensor) -> bool:
    """Whether every row of two results of the same shape is within the bounds."""
    return not wrong_rows(found.reshape(-1, found.shape[-1]), expected.reshape(-1, found.shape[-1])).any()
