"""The reference layout: a `QuantizedTensor`'s own tensors, in field order."""

import torch
from torch import Tensor

from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.schemes import ScaleCode, Shift
from qmoe_kernels.tensor import QuantizedTensor


def describe(spec: WeightSpec, device: torch.device) -> str:
    return "torch reference"


def quantizes_input(weight: QuantizedTensor, forced: bool) -> bool:
    return forced


def pack(weight: QuantizedTensor, spec: WeightSpec) -> list[Tensor]:
    return [tensor.contiguous() for tensor in weight.tensors().values()]


def unpack(weight: PackedWeight) -> QuantizedTensor:
    spec = weight.spec
    present = {
        "codes": True,
        "scale": spec.scheme.scale_code is not ScaleCode.NONE,
        "zero": spec.scheme.shift is Shift.ZERO_POINT,
        "offset": spec.scheme.shift is Shift.OFFSET,
        "row_scale": spec.has_row_scale,
    }
    fields = dict(zip(filter(present.get, present), weight.tensors, strict=True))
    return QuantizedTensor(spec.scheme, spec.shape, **fields)  # type: ignore[arg-type]
