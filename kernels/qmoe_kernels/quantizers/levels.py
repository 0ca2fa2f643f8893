"""The values that a block's codes can stand for, and how they are stored."""

from typing import NamedTuple

import torch
from torch import Tensor

from qmoe_kernels.codes import encode_e4m3
from qmoe_kernels.schemes import ScaleCode, Scheme, Shift


class Levels(NamedTuple):
    """`(decode(code) - zero) * scale + offset`, each float32 [blocks, candidates]. Unused terms are zero."""

    scale: Tensor
    offset: Tensor
    zero: Tensor

    @classmethod
    def of(cls, scale: Tensor, offset: Tensor | None = None, zero: Tensor | None = None) -> "Levels":
        return cls(scale, *(torch.zeros_like(scale) if term is None else term for term in (offset, zero)))

    def rounded_to(self, dtype: torch.dtype) -> "Levels":
        return Levels(self.scale.to(dtype).float(), self.offset.to(dtype).float(), self.zero)

    def fields(self, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        """`scale`, `zero` and `offset` as a `QuantizedTensor` holds them, as far as the scheme has them."""
        if scheme.scale_code is ScaleCode.NONE:
            return {}
        if scheme.scale_code is ScaleCode.E4M3:
            return {"scale": encode_e4m3(self.scale)}
        if scheme.scale_code is ScaleCode.E8M0:
            return {"scale": (self.scale.view(torch.int32) >> 23).to(torch.uint8)}
        fields = {"scale": self.scale.to(dtype)}
        if scheme.shift is Shift.OFFSET:
            fields["offset"] = self.offset.to(dtype)
        if scheme.shift is Shift.ZERO_POINT:
            fields["zero"] = self.zero.to(torch.uint8)
        return fields
