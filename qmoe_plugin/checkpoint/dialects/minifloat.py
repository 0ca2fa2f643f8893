"""FP8 and FP4 matrices, which several dialects lay out alike."""

from typing import Any

import torch

from qmoe_kernels import Scheme
from qmoe_kernels.schemes import FP8_CHANNEL, FP8_TENSOR, Element
from qmoe_plugin.checkpoint.matrix import Factor, StoredMatrix
from qmoe_plugin.checkpoint.modules import expect
from qmoe_plugin.checkpoint.raw import RawTensor

FP4_DTYPES = (torch.uint8, torch.int8)


def minifloat_matrix(
    name: str, scheme: Scheme, codes: RawTensor, scale: RawTensor, divide: bool = False, **terms: Any
) -> StoredMatrix:
    """E4M3 codes [N, K] or E2M1 codes [N, K/2]. `terms` are other attributes of `StoredMatrix`."""
    dtypes = (torch.float8_e4m3fn,) if scheme.element is Element.E4M3 else FP4_DTYPES
    rows, length = expect(codes, dtypes, (None, None)).shape
    if scheme in (FP8_TENSOR, FP8_CHANNEL):
        terms["row_scale"] = Factor(scale, torch.reciprocal) if divide else Factor(scale)
    else:
        terms |= {"scale": scale, "scale_divides": divide}
    return StoredMatrix(name, (rows, length * 8 // scheme.bits), scheme, codes, **terms)


def unblocked_fp8(scale: RawTensor) -> Scheme:
    """Per tensor or per channel, whichever the scale is."""
    return FP8_TENSOR if scale.layout.numel() == 1 else FP8_CHANNEL
