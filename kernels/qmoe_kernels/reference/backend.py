"""The reference back end. Its layout is a `QuantizedTensor`'s own tensors, in field order."""

import torch
from torch import Tensor

from qmoe_kernels.packed import PackedWeight, WeightSpec, from_fields
from qmoe_kernels.protocol.backend import Backend
from qmoe_kernels.reference import ops
from qmoe_kernels.tensor import QuantizedTensor


class Reference(Backend):
    name = "reference"
    embedding = staticmethod(ops.embedding)
    project = staticmethod(ops.matmul)
    project_groups = staticmethod(ops.grouped_matmul)
    fused_moe = staticmethod(ops.fused_moe)

    def describe(self, spec: WeightSpec, device: torch.device) -> str:
        return "torch reference"

    def quantizes_input(self, weight: QuantizedTensor, forced: bool) -> bool:
        return forced

    def pack(self, weight: QuantizedTensor, spec: WeightSpec) -> list[Tensor]:
        return [tensor.contiguous() for tensor in weight.tensors().values()]

    def unpack(self, weight: PackedWeight) -> QuantizedTensor:
        return from_fields(weight.spec, weight.tensors)


BACKEND = Reference()
