"""The 5D layout in which block-scaled tensor cores read their scales.

Scales [R, C] are padded with zero bytes to [128 r, 4 c] and stored as [r, c, 32, 4, 4]. The scale of row
`i` and column `j` is at `[i // 128, j // 4, i % 32, i % 128 // 32, j % 4]`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.errors import QmoeError

SCALE_DTYPES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu)


def tiled_shape(rows: int, columns: int) -> tuple[int, ...]:
    return (rows + 127) // 128, (columns + 3) // 4, 32, 4, 4


def _bits(scales: Tensor) -> Tensor:
    """Torch can neither pad nor index-assign its 8-bit floats."""
    return scales.view(torch.uint8) if scales.dtype in SCALE_DTYPES else scales


def swizzle_scales(scales: Tensor) -> Tensor:
    """[..., R, C] -> [..., ceil(R / 128), ceil(C / 4), 32, 4, 4]. Each matrix is padded on its own."""
    if scales.ndim < 2:
        raise QmoeError(f"expected scales of shape [..., R, C], found {list(scales.shape)}")
    *lead, rows, columns = scales.shape
    down, across, *_ = tiled_shape(rows, columns)
    padded = F.pad(_bits(scales), (0, -columns % 4, 0, -rows % 128))
    return padded.reshape(*lead, down, 4, 32, across, 4).transpose(-4, -2).contiguous().view(scales.dtype)


def unswizzle_scales(tiled: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `swizzle_scales`."""
    shape = tiled_shape(rows, columns)
    if tiled.shape[-5:] != shape or min(rows, columns) < 0:
        raise QmoeError(f"{rows} x {columns} scales are tiled as {list(shape)}, found {list(tiled.shape)}")
    padded = _bits(tiled).transpose(-4, -2).reshape(*tiled.shape[:-5], shape[0] * 128, shape[1] * 4)
    return padded[..., :rows, :columns].contiguous().view(tiled.dtype)


def set_scale_factor(
    tiled: Tensor, row: int, col: int, values: Tensor | float | list[float], vector_size: int
) -> None:
    """Write one to four scales of `row` in place, starting with the one that covers element `col`.

    `vector_size` is the number of elements to a scale. `values` are converted to the dtype of `tiled`, so
    a uint8 tensor takes codes.
    """
    if tiled.ndim != 5 or tiled.shape[2:] != (32, 4, 4):
        raise QmoeError(f"expected tiled scales of shape [r, c, 32, 4, 4], found {list(tiled.shape)}")
    values = torch.as_tensor(values, device=tiled.device).flatten()
    if not 1 <= len(values) <= 4 or vector_size < 1:
        raise QmoeError(
            f"expected one to four scales and a positive vector size, found {len(values)} and {vector_size}"
        )
    is_code = tiled.dtype == torch.uint8 and values.dtype in SCALE_DTYPES
    if tiled.dtype == torch.uint8 and not is_code and (values.is_floating_point() or (values >> 8).any()):
        raise QmoeError("uint8 scales take codes from 0 to 255; to write values, view them as E4M3 or E8M0")
    first, rows, columns = col // vector_size, tiled.shape[0] * 128, tiled.shape[1] * 4
    if not (0 <= row < rows and 0 <= first <= columns - len(values)):
        raise QmoeError(
            f"{len(values)} scales at row {row}, element {col} lie outside {rows} rows of {columns} scales"
        )
    column = torch.arange(first, first + len(values), device=tiled.device)
    _bits(tiled)[row // 128, column // 4, row % 32, row % 128 // 32, column % 4] = _bits(
        values if is_code else values.to(tiled.dtype)
    )
