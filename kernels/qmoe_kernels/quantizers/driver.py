"""Quantize a weight a few rows at a time, so that working memory stays small."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.codes import E4M3_MAX
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.quantizers.feedback import InputMoments, round_with_feedback
from qmoe_kernels.quantizers.levels import Levels
from qmoe_kernels.quantizers.loops import loops_for
from qmoe_kernels.quantizers.rounding import TINY, has_tensor_scale, largest_element, round_up
from qmoe_kernels.quantizers.search import choose_levels
from qmoe_kernels.schemes import Element, ScaleCode, Scheme, get_scheme
from qmoe_kernels.tensor import FLOAT_DTYPES, QuantizedTensor

_CPU_CHUNK = 1 << 19
_LARGE_CHUNK = 1 << 24
_UNSCALED_BLOCK = 128


@torch.no_grad()
def quantize(
    weight: Tensor,
    scheme: Scheme | str,
    *,
    search: bool = False,
    importance: Tensor | None = None,
    inputs: InputMoments | None = None,
    scale_dtype: torch.dtype | None = None,
    peak: float | None = None,
) -> QuantizedTensor:
    """Quantize [..., N, K] on its device. By default, a block's scale follows from its extremes.

    Args:
        search: search each block's scale for the least squared error.
        importance: [K], what the error of each column costs in that search, which it turns on. The mean
            square of each input suits.
        inputs: make up for each column's error in the others, for the least error on such inputs.
        scale_dtype: the precision of float scales and offsets. By default, integer schemes have the
            weight's dtype and the others float32.
        peak: the magnitude that a tensor-wide scale is set for, so that several weights can share one.
            By default each matrix has its own.
    """
    scheme = get_scheme(scheme)
    if weight.dtype == torch.float64:
        weight = weight.float()
    if weight.dtype not in FLOAT_DTYPES:
        raise QmoeError(f"only float32, bfloat16 and float16 weights can be quantized, found {weight.dtype}")
    if weight.ndim < 2 or weight.numel() == 0:
        raise QmoeError(f"a weight needs a non-empty shape [..., N, K], found {list(weight.shape)}")
    check_finite(weight)
    if scheme.is_float:
        return QuantizedTensor.from_float(weight)
    if inputs is not None and (importance is not None or len(inputs.moments) != weight.shape[-1]):
        raise QmoeError(
            f"`inputs` must describe {weight.shape[-1]} inputs, and takes the place of `importance`"
        )
    importance = _column_costs(weight, importance) if search or importance is not None else None
    dtype = scale_dtype or (weight.dtype if scheme.element is Element.UINT else torch.float32)
    fields: dict[str, Tensor] = {}
    lead, each = weight.shape[:-2], None if inputs is None else [inputs]
    for index, matrix in enumerate(weight.reshape(-1, *weight.shape[-2:])):
        [made] = _quantize_matrices([matrix], scheme, dtype, [peak], importance, each)
        for name, tensor in made.items():
            if name not in fields:
                fields[name] = tensor.new_empty((*lead, *tensor.shape))
            fields[name].view(-1, *tensor.shape)[index] = tensor
    return QuantizedTensor(scheme, tuple(weight.shape), **fields)  # type: ignore[arg-type]


@torch.no_grad()
def quantize_together(
    weights: Sequence[Tensor],
    scheme: Scheme,
    inputs: Sequence[InputMoments],
    scale_dtype: torch.dtype,
    peaks: Sequence[float | None],
) -> list[QuantizedTensor]:
    """What `quantize` gives for each of some finite matrices of one shape, in far fewer steps."""
    made = _quantize_matrices(weights, scheme, scale_dtype, peaks, None, inputs)
    return [QuantizedTensor(scheme, tuple(weights[0].shape), **fields) for fields in made]  # type: ignore[arg-type]


def check_finite(weight: Tensor) -> None:
    """Refuse a tensor that holds NaN or infinity, saying where."""
    # Either would make the sum so too, and a sum is the fastest pass there is.
    if weight.sum().isfinite() or all(extreme.isfinite() for extreme in weight.aminmax()):
        return
    flat = int((~weight.isfinite()).flatten().view(torch.uint8).argmax())
    index = [int(axis) for axis in torch.unravel_index(torch.tensor(flat), weight.shape)]
    found = "NaN" if weight[tuple(index)].isnan() else "infinity"
    raise QmoeError(f"the weight holds {found} at index {index}; only finite weights can be used")


def _column_costs(weight: Tensor, importance: Tensor | None) -> Tensor:
    width = weight.shape[-1]
    if importance is None:
        return torch.ones(width, dtype=torch.float32, device=weight.device)
    if importance.shape != (width,) or not (importance.isfinite() & (importance >= 0)).all():
        raise QmoeError(f"importance must be {width} finite values, none negative, one for each column")
    costs = importance.to(weight.device, torch.float32)
    # A column that nothing was seen to use must not be free to take any value.
    return (costs / costs.max().clamp(min=TINY)).clamp_(min=1e-6)


def _row_scale(matrix: Tensor, scheme: Scheme, dtype: torch.dtype, peak: float | None) -> Tensor | None:
    if scheme.scale_code not in (ScaleCode.NONE, ScaleCode.E4M3):
        return None
    if peak is not None and has_tensor_scale(scheme):
        peaks = torch.full((1,), peak, dtype=torch.float32, device=matrix.device)
    else:
        peaks = torch.cat([torch.maximum(-rows.amin(-1), rows.amax(-1)) for rows in _chunks(matrix, 1)])
        peaks = peaks.max() if has_tensor_scale(scheme) else peaks
    if scheme.scale_code is ScaleCode.E4M3:
        peaks, dtype = peaks / E4M3_MAX, torch.float32
    return round_up(peaks / largest_element(scheme), dtype).expand(len(matrix))


def _chunks(matrix: Tensor, block_n: int, large: bool = False) -> Iterator[Tensor]:
    size = _CPU_CHUNK if matrix.is_cpu and not large else _LARGE_CHUNK
    return (rows.float() for rows in matrix.split(block_n * math.ceil(size / (block_n * matrix.shape[1]))))


def _quantize_matrices(
    matrices: Sequence[Tensor],
    scheme: Scheme,
    dtype: torch.dtype,
    peaks: Sequence[float | None],
    importance: Tensor | None,
    inputs: Sequence[InputMoments] | None,
) -> list[dict[str, Tensor]]:
    cut = [_Blocked(matrix, scheme, dtype, peak) for matrix, peak in zip(matrices, peaks, strict=True)]
    if importance is not None:
        importance = F.pad(importance, (0, -len(importance) % cut[0].block_k)).view(-1, cut[0].block_k)
    for chunks in zip(*(matrix.chunks(large=inputs is not None) for matrix in cut), strict=True):
        if inputs is None:
            rounded = [(blocks, choose_levels(blocks, scheme, dtype, importance)) for blocks in chunks]
        else:
            rounded = round_with_feedback(chunks, scheme, dtype, inputs)
        for matrix, (blocks, levels) in zip(cut, rounded, strict=True):
            matrix.encode(blocks, levels)
    return [matrix.fields() for matrix in cut]


class _Blocked:
    """A matrix that hands out its rows as whole blocks, a chunk at a time, and collects their codes."""

    def __init__(self, matrix: Tensor, scheme: Scheme, dtype: torch.dtype, peak: float | None) -> None:
        self._matrix, self._scheme, self._dtype = matrix, scheme, dtype
        self._row_scale = _row_scale(matrix, scheme, dtype, peak)
        unscaled = scheme.scale_code is ScaleCode.NONE
        self.block_n = 1 if unscaled else scheme.block_n or len(matrix)
        self.block_k = scheme.block_k or (_UNSCALED_BLOCK if unscaled else matrix.shape[1])
        self._pieces: list[dict[str, Tensor]] = []

    def chunks(self, large: bool) -> Iterator[Tensor]:
        """Each is float32 [rows, blocks in a row, block size]."""
        start = 0
        for chunk in _chunks(self._matrix, self.block_n, large):
            height, width = chunk.shape
            if self._row_scale is not None:
                chunk = chunk / self._row_scale[start : start + height, None]
            if any(spare := (0, -width % self.block_k, 0, -height % self.block_n)):
                # Repeating the edge leaves a partial block's extremes as they are.
                chunk = F.pad(chunk[None], spare, mode="replicate")[0]
            yield chunk.contiguous().unflatten(1, (-1, self.block_k))
            start += height

    def encode(self, blocks: Tensor, levels: Levels) -> None:
        terms = levels.fields(self._scheme, self._dtype)
        piece = {name: tensor.view(len(blocks), -1)[:: self.block_n] for name, tensor in terms.items()}
        codes = loops_for(blocks).encode_rows(blocks.flatten(0, 1), levels, self._scheme, len(blocks))
        self._pieces.append(piece | {"codes": _trim(codes, self._scheme, self._matrix.shape[1])})

    def fields(self) -> dict[str, Tensor]:
        joined = {name: torch.cat([piece[name] for piece in self._pieces]) for name in self._pieces[0]}
        joined["codes"] = joined["codes"][: len(self._matrix)]
        return joined if self._row_scale is None else joined | {"row_scale": self._row_scale}


def _trim(codes: Tensor, scheme: Scheme, width: int) -> Tensor:
    """Cut the padding off each row's bit stream."""
    codes = codes[:, : scheme.row_bytes(width)]
    if spare := -width * scheme.bits % 8:
        codes[:, -1] &= 0xFF >> spare
    return codes
