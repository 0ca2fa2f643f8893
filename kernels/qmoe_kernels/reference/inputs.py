"""What quantizing activations does to their values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.codes import E4M3_MAX, decode_elements, decode_scales
from qmoe_kernels.quantizers.rounding import TINY, largest_element, round_blocks
from qmoe_kernels.schemes import ScaleCode, Scheme


def round_trip(x: Tensor, scheme: Scheme, input_scale: Tensor | None) -> Tensor:
    """float32 [M, K], quantized to `scheme` and back. No row influences another."""
    width = x.shape[-1]
    outer = x.new_ones(())
    if scheme.scale_code in (ScaleCode.NONE, ScaleCode.E4M3):
        reach = largest_element(scheme) * (E4M3_MAX if scheme.scale_code is ScaleCode.E4M3 else 1)
        outer = (x.abs().amax(-1, keepdim=True) / reach).clamp(min=TINY)
        if input_scale is not None:
            outer = torch.where(input_scale > 0, input_scale, outer)
    block_k = scheme.block_k or width
    blocks = F.pad(x / outer, (0, -width % block_k)).unflatten(-1, (-1, block_k))
    fields = round_blocks(blocks, scheme, torch.float32)
    values = decode_elements(fields["codes"], scheme.element)
    if "scale" in fields:
        values *= decode_scales(fields["scale"], scheme.scale_code)
    return values.flatten(-2)[:, :width] * outer
