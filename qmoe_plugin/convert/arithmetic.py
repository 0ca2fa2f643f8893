"""Faster forms of the torch operations that passes over text spend their time in."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.backends import default_backend

# On a CPU, torch builds and keeps a bfloat16 kernel for each shape, and experts get any number of rows.
_TILE_ROWS, _ROW_MULTIPLE = 512, 64


@functools.cache
def _is_faster_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if default_backend(device) != "cpu":
        return False
    from qmoe_kernels.cpu.library import isa

    return isa().endswith("bf16")


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` as float32. It is computed in bfloat16, as a served model's is, where that is faster."""
    if not _is_faster_in_bfloat16(left.device):
        return left.float() @ right.float()
    if not left.is_cpu:
        return (left.bfloat16() @ right.bfloat16()).float()
    result, right = left.new_empty(len(left), right.shape[1], dtype=torch.float32), right.bfloat16()
    for tile, rows in zip(result.split(_TILE_ROWS), left.split(_TILE_ROWS), strict=True):
        tile.copy_((_padded(rows.bfloat16()) @ right)[: len(rows)])
    return result


def _padded(rows: Tensor) -> Tensor:
    """With rows of zeros added, to one of few heights."""
    return F.pad(rows, (0, 0, 0, spare)) if (spare := -len(rows) % _ROW_MULTIPLE) else rows


def outer_sum(rows: Tensor) -> Tensor:
    """`rows.T @ rows`, in the precision of `product`."""
    rows = _padded(rows.bfloat16()) if _is_faster_in_bfloat16(rows.device) else rows.float()
    return rows.T @ rows


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """[rows, choices] -> [rows, 1], as `torch.multinomial`, with one random number for each row."""
    totals = probabilities.cumsum(-1)
    points = torch.rand(len(totals), 1, generator=generator, device=totals.device) * totals[:, -1:]
    return torch.searchsorted(totals, points)
