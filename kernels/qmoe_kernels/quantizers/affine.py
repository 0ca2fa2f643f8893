"""MLX's affine rounding of rows, in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.codes import pack_bits
from qmoe_kernels.quantizers.rounding import round_blocks
from qmoe_kernels.schemes import Scheme

_CHUNK = 1 << 22


def round_affine(weight: Tensor, scheme: Scheme, scale: Tensor | None, offset: Tensor | None) -> list[Tensor]:
    """Rows [R, K] -> codes, and the scales and offsets unless they are given."""
    width, pieces = weight.shape[1], []
    step = max(1, _CHUNK // width)
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        # Repeating the edge leaves a partial group's extremes as they are.
        padded = F.pad(weight[None, rows].float(), (0, -width % scheme.block_k), mode="replicate")[0]
        blocks, found = padded.unflatten(1, (-1, scheme.block_k)), []
        if scale is None or offset is None:
            fields = round_blocks(blocks, scheme, weight.dtype)
            codes, found = fields["codes"], [fields["scale"][..., 0], fields["offset"][..., 0]]
        else:
            steps = ((blocks - offset[rows, :, None]) / scale[rows, :, None]).round()
            codes = steps.masked_fill(scale[rows, :, None] == 0, 0).clamp(0, 2**scheme.bits - 1).byte()
        pieces.append([pack_bits(codes.flatten(1)[:, :width], scheme.bits), *found])
    return [torch.cat(parts) for parts in zip(*pieces, strict=True)]
