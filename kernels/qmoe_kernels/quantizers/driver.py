"""Quantize a weight a few rows at a time, so that working memory stays small."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.codes import E4M3_MAX, pack_bits
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.quantizers.rounding import TINY, largest_element, round_blocks
from qmoe_kernels.schemes import ScaleCode, Scheme, get_scheme
from qmoe_kernels.tensor import FLOAT_DTYPES, QuantizedTensor

_CHUNK = {"cpu": 1 << 19}
_DEVICE_CHUNK = 1 << 25


@torch.no_grad()
def quantize(weight: Tensor, scheme: Scheme | str) -> QuantizedTensor:
    """Quantize [..., N, K] on its device. Each matrix gets its own tensor-wide scale.

    Affine scales and offsets have the weight's dtype; other float scales are float32.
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
    fields: dict[str, Tensor] = {}
    lead = weight.shape[:-2]
    for index, matrix in enumerate(weight.reshape(-1, *weight.shape[-2:])):
        for name, tensor in _quantize_matrix(matrix, scheme).items():
            if name not in fields:
                fields[name] = tensor.new_empty((*lead, *tensor.shape))
            fields[name].view(-1, *tensor.shape)[index] = tensor
    return QuantizedTensor(scheme, tuple(weight.shape), **fields)  # type: ignore[arg-type]


def check_finite(weight: Tensor) -> None:
    """Refuse a tensor that holds NaN or infinity, saying where."""
    if weight.numel() == 0 or all(extreme.isfinite() for extreme in weight.aminmax()):
        return
    flat = int((~weight.isfinite()).flatten().view(torch.uint8).argmax())
    index = [int(axis) for axis in torch.unravel_index(torch.tensor(flat), weight.shape)]
    found = "NaN" if weight[tuple(index)].isnan() else "infinity"
    raise QmoeError(f"the weight holds {found} at index {index}; only finite weights can be used")


def _row_scale(matrix: Tensor, scheme: Scheme) -> Tensor | None:
    if scheme.scale_code not in (ScaleCode.NONE, ScaleCode.E4M3):
        return None
    peak = torch.maximum(-matrix.amin(-1), matrix.amax(-1)).float()
    if scheme.scale_code is ScaleCode.E4M3:
        peak = peak.max().expand(len(matrix)) / E4M3_MAX
    elif not scheme.block_n:
        peak = peak.max().expand(len(matrix))
    return (peak / largest_element(scheme)).clamp(min=TINY)


def _quantize_matrix(matrix: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    rows, width = matrix.shape
    row_scale = _row_scale(matrix, scheme)
    block_n = 1 if scheme.scale_code is ScaleCode.NONE else scheme.block_n or rows
    block_k = scheme.block_k or width
    step = block_n * math.ceil(_CHUNK.get(matrix.device.type, _DEVICE_CHUNK) / (block_n * width))
    pieces = []
    for start in range(0, rows, step):
        chunk = matrix[start : start + step].float()
        if row_scale is not None:
            chunk = chunk / row_scale[start : start + step, None]
        height = len(chunk)
        if height % block_n or width % block_k:
            # Repeating the edge leaves a partial block's extremes as they are.
            chunk = F.pad(chunk[None], (0, -width % block_k, 0, -height % block_n), mode="replicate")[0]
        tiles = chunk.unflatten(0, (-1, block_n)).unflatten(2, (-1, block_k)).transpose(1, 2)
        fields = round_blocks(tiles.flatten(2), scheme, matrix.dtype)
        codes = fields.pop("codes").reshape(tiles.shape).transpose(1, 2).reshape(chunk.shape)
        piece = {name: tensor[..., 0] for name, tensor in fields.items()}
        pieces.append(piece | {"codes": pack_bits(codes[:height, :width], scheme.bits)})
    joined = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
    return joined if row_scale is None else joined | {"row_scale": row_scale}
