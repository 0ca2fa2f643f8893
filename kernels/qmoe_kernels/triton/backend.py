"""The GPU back end. It has kernels of its own for every op."""

import torch

from qmoe_kernels.packed import WeightSpec
from qmoe_kernels.protocol.backend import Backend
from qmoe_kernels.tensor import QuantizedTensor
from qmoe_kernels.triton.launching.launch import INTERPRETED, target_of
from qmoe_kernels.triton.layouts import packing
from qmoe_kernels.triton.loop import inputs
from qmoe_kernels.triton.loop.plans import is_native, quantized_step
from qmoe_kernels.triton.ops import linear, matmuls, moe
from qmoe_kernels.triton.passes import affine, rows
from qmoe_kernels.triton.vendor import ruled


class Triton(Backend):
    name = "triton"
    compiles = slow_in_float32 = True
    pack = staticmethod(packing.pack)
    unpack = staticmethod(packing.unpack)
    embedding = staticmethod(rows.embedding)
    project = matmul = staticmethod(linear.matmul)
    project_groups = grouped_matmul = staticmethod(matmuls.grouped_matmul)
    fused_moe = staticmethod(moe.fused_moe)
    gather_matmul = staticmethod(matmuls.gather_matmul)
    masked_matmul = staticmethod(matmuls.masked_matmul)
    coded_matmul = staticmethod(matmuls.coded_matmul)
    quantize_activations = staticmethod(inputs.quantize_activations)
    quantize_affine = staticmethod(affine.quantize_affine)
    dequantize = staticmethod(rows.dequantize)

    def describe(self, spec: WeightSpec, device: torch.device) -> str:
        if device.type == "cuda" and len(spec.shape) == 2 and ruled.takes_floats(spec):
            return "torch's matmul"
        place = "interpreter" if INTERPRETED else "on a GPU"
        mode = f"{spec.input_scheme} activations" if spec.quantize_activations else "weight-only"
        return f"Triton {target_of(device).name if device.type == 'cuda' else place}, {mode}"

    def quantizes_input(self, weight: QuantizedTensor, forced: bool) -> bool:
        if weight.input_scheme is None or quantized_step(weight.scheme, weight.input_scheme) is None:
            return False
        return forced or (weight.device.type == "cuda" and is_native(weight.scheme, target_of(weight.device)))


BACKEND = Triton()
