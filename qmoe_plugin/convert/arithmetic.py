"""Faster forms of the torch operations that passes over text spend their time in."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.backends import default_backend

# On a CPU, torch builds and keeps a bfloat16 kernel for each shape, and experts get any number of rows.
_TILE_ROWS, _ROW_MULTIPLE = 512, 64

_SUMMED_ROWS = 1024
"""Sums over more rows are added in float32, so that a bfloat16 product's rounding averages out."""


@functools.cache
def fastest_dtype(device: torch.device) -> torch.dtype:
    """Bfloat16, in which models are served, where the device multiplies that faster than float32."""
    if device.type == "cuda":
        is_faster = torch.cuda.is_bf16_supported(including_emulation=False)
    elif is_faster := default_backend(device) == "cpu":
        from qmoe_kernels.cpu.library import isa

        is_faster = isa().endswith("bf16")
    return torch.bfloat16 if is_faster else torch.float32


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, computed in the fastest dtype and given in that of `left`."""
    right = right.to(fastest_dtype(left.device))
    if right.dtype == torch.float32 or not left.is_cpu:
        return (left.to(right.dtype) @ right).to(left.dtype)
    result = left.new_empty(len(left), right.shape[1])
    for tile, rows in zip(result.split(_TILE_ROWS), left.split(_TILE_ROWS), strict=True):
        if rows.dtype == right.dtype and len(rows) == _TILE_ROWS:
            torch.mm(rows, right, out=tile)
        else:
            tile.copy_((_operand(rows) @ right)[: len(rows)])
    return result


def outer_sum(rows: Tensor, factors: Tensor) -> Tensor:
    """`x.T @ x` in float32, where x is each row times its factor."""
    total = rows.new_zeros(rows.shape[1], rows.shape[1], dtype=torch.float32)
    for some, own in zip(rows.split(_SUMMED_ROWS), factors.split(_SUMMED_ROWS), strict=True):
        scaled = _scaled(some, own)
        total += scaled.T @ scaled
    return total


def cross_sum(rows: Tensor, factors: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """`x.T @ table[index]` in float32, where x is each row times its factor."""
    total = rows.new_zeros(rows.shape[1], table.shape[1], dtype=torch.float32)
    for some, own, at in zip(*(x.split(_SUMMED_ROWS) for x in (rows, factors, index)), strict=True):
        total += _scaled(some, own).T @ _operand(table.index_select(0, at))
    return total


def _scaled(rows: Tensor, factors: Tensor) -> Tensor:
    return _operand(rows) * _operand(factors[:, None])


def _operand(rows: Tensor) -> Tensor:
    """In the fastest dtype. Bfloat16 gets rows of zeros added, to one of few heights."""
    rows = rows.to(fastest_dtype(rows.device))
    spare = -len(rows) % _ROW_MULTIPLE if rows.dtype == torch.bfloat16 else 0
    return F.pad(rows, (0, 0, 0, spare)) if spare else rows


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """[rows, choices] -> [rows, 1], as `torch.multinomial`, with one random number for each row."""
    totals = probabilities.cumsum(-1)
    points = torch.rand(len(totals), 1, generator=generator, device=totals.device) * totals[:, -1:]
    return torch.searchsorted(totals, points)
