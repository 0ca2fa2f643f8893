"""How activations are quantized."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.codes import E4M3_MAX, pack_bits
from qmoe_kernels.quantizers.rounding import TINY, divided, largest_element, round_blocks
from qmoe_kernels.schemes import ScaleCode, Scheme
from qmoe_kernels.tensor import QuantizedTensor


def quantize_rows(x: Tensor, scheme: Scheme, input_scale: Tensor | None) -> QuantizedTensor:
    """float32 [M, K] in `scheme`. No row influences another."""
    rows, width = x.shape
    outer = None
    if scheme.scale_code in (ScaleCode.NONE, ScaleCode.E4M3):
        reach = largest_element(scheme) * (E4M3_MAX if scheme.scale_code is ScaleCode.E4M3 else 1)
        outer = divided(x.abs().amax(-1), reach).clamp(min=TINY)
        if input_scale is not None:
            outer = torch.where(input_scale > 0, input_scale, outer)
        x = x / outer[:, None]
    block_k = scheme.block_k or width
    fields = round_blocks(F.pad(x, (0, -width % block_k)).unflatten(-1, (-1, block_k)), scheme, torch.float32)
    codes = pack_bits(fields["codes"].flatten(-2)[:, :width], scheme.bits).contiguous()
    scale = fields["scale"][..., 0] if "scale" in fields else None
    return QuantizedTensor(scheme, (rows, width), codes, scale, row_scale=outer)
