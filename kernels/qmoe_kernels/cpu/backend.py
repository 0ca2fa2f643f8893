"""The CPU back end."""

import torch
from torch import Tensor

from qmoe_kernels.cpu import layout, moe, ops, quantize_ops
from qmoe_kernels.packed import PackedWeight
from qmoe_kernels.protocol.backend import Backend
from qmoe_kernels.protocol.operands import Coded
from qmoe_kernels.schemes import ScaleCode, Scheme


class Cpu(Backend):
    name = "cpu"
    takes_plain_calls = True
    describe = staticmethod(layout.describe)
    pack = staticmethod(layout.pack)
    unpack = staticmethod(layout.unpack)
    embedding = staticmethod(ops.embedding)
    project = staticmethod(ops.matmul)
    project_coarsely = staticmethod(ops.coarse_matmul)
    project_back = staticmethod(ops.transposed_matmul)
    project_groups = staticmethod(ops.grouped_matmul)
    project_groups_back = staticmethod(ops.transposed_grouped_matmul)
    coded_matmul = staticmethod(ops.coded_matmul)
    fused_moe = staticmethod(moe.fused_moe)
    fuses_banks = staticmethod(moe.fuses_banks)
    fused_banks = staticmethod(moe.fused_banks)
    fuses_gradient = staticmethod(moe.fuses_gradient)
    fused_moe_forward = staticmethod(moe.forward)
    fused_moe_backward = staticmethod(moe.backward)

    def quantize_activations(self, x: Tensor, scheme: Scheme, input_scale: Tensor | None) -> Coded:
        if scheme.scale_code is ScaleCode.FLOAT and x.is_cpu:
            return Coded(*quantize_ops.quantize_groups(x, scheme))
        return super().quantize_activations(x, scheme, input_scale)

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        return (super().dequantize if weight.spec.scheme.is_float else ops.dequantize)(weight, dtype)


BACKEND = Cpu()
