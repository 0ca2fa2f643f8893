"""`quantizers/loops.py` on the C++ kernels. Tensors are float32."""

from collections.abc import Callable

import torch
from torch import Tensor

from qmoe_kernels.codes import E2M1_MAX, E4M3_MAX
from qmoe_kernels.cpu import library
from qmoe_kernels.quantizers.levels import Levels
from qmoe_kernels.schemes import Element, Scheme, Shift

_LEVELS_AND_GRID = "pppiiif"
_extremes = library.function("qmoe_block_extremes", "piipp")
_encode_rows = library.function("qmoe_encode_rows", "piiip" + _LEVELS_AND_GRID)
_fit = library.function("qmoe_fit_levels", "piipiiippp" + _LEVELS_AND_GRID)
_quantize_groups = library.function("qmoe_quantize_groups", "piiiipp" + "iiif")
_feed_back = library.function("qmoe_feed_back", "piipp" + _LEVELS_AND_GRID)

_SMALL_FLOATS = {Element.E2M1: (1, 0, E2M1_MAX), Element.E4M3: (3, -6, E4M3_MAX)}
"""Mantissa bits, the least normal exponent and the largest value."""


def _grid(scheme: Scheme) -> tuple[float, ...]:
    return scheme.bits, *_SMALL_FLOATS.get(scheme.element, (0, 0, 2**scheme.bits - 1))


def _call(function: Callable[..., None], *arguments: Tensor | float) -> None:
    held = [value.contiguous() if isinstance(value, Tensor) else value for value in arguments]
    function(*(value.data_ptr() if isinstance(value, Tensor) else value for value in held))


def extremes(blocks: Tensor) -> tuple[Tensor, Tensor]:
    low, high = blocks.new_empty(2, len(blocks), 1)
    _call(_extremes, blocks, *blocks.shape, low, high)
    return low, high


def encode_rows(blocks: Tensor, levels: Levels, scheme: Scheme, rows: int) -> Tensor:
    codes = blocks.new_empty(rows, scheme.row_bytes(blocks.numel() // rows), dtype=torch.uint8)
    _call(_encode_rows, blocks, rows, len(blocks) // rows, blocks.shape[1], codes, *levels, *_grid(scheme))
    return codes


def fit(blocks: Tensor, importance: Tensor, levels: Levels, scheme: Scheme) -> tuple[Tensor, Levels]:
    error, scale, offset = results = blocks.new_empty(3, *levels.scale.shape)
    settings = (len(importance), error.shape[1], int(scheme.shift is Shift.OFFSET))
    _call(_fit, blocks, *blocks.shape, importance, *settings, *results, *levels, *_grid(scheme))
    return error, Levels(scale, offset, levels.zero)


def feed_back(columns: Tensor, coupling: Tensor, levels: Levels, scheme: Scheme) -> Tensor:
    rounded = columns.new_empty(columns.shape)
    for given, shares, result, *terms in zip(columns, coupling, rounded, *levels, strict=True):
        _call(_feed_back, given, *given.shape, shares, result, *terms, *_grid(scheme))
    return rounded


def quantize_groups(x: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Activations [M, K] of any float dtype, as E4M3 codes and a float32 scale for each group of a row."""
    x, (rows, width), size = x.contiguous(), x.shape, scheme.block_k
    codes = x.new_empty((rows, width), dtype=torch.uint8)
    scales = x.new_empty((rows, -(-width // size)), dtype=torch.float32)
    given = x.data_ptr(), library.DTYPES[x.dtype], rows, width, size
    _quantize_groups(*given, codes.data_ptr(), scales.data_ptr(), *_grid(scheme))
    return codes, scales
