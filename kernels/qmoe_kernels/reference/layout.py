"""The reference layout: a `QuantizedTensor`'s own tensors, in field order."""

import torch
from torch import Tensor

from qmoe_kernels.packed import PackedWeight, WeightSpec, from_fields
from qmoe_kernels.tensor import QuantizedTensor


def describe(spec: WeightSpec, device: torch.device) -> str:
    return "torch reference"


def quantizes_input(weight: QuantizedTensor, forced: bool) -> bool:
    return forced


def pack(weight: QuantizedTensor, spec: WeightSpec) -> list[Tensor]:
    return [tensor.contiguous() for tensor in weight.tensors().values()]


def unpack(weight: PackedWeight) -> QuantizedTensor:
    return from_fields(weight.spec, weight.tensors)
