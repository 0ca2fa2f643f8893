"""Quantized weights and the ops that read them."""

from qmoe_kernels.activation import CLAMPED_SWIGLU, SWIGLU, Activation, Nonlinearity
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.embedding import embedding
from qmoe_kernels.ops.fused_moe import fused_moe
from qmoe_kernels.ops.grouped_matmul import grouped_matmul
from qmoe_kernels.ops.matmul import matmul
from qmoe_kernels.packed import PackedWeight, pack
from qmoe_kernels.quantizers import quantize
from qmoe_kernels.schemes import SCHEMES, Scheme, get_scheme
from qmoe_kernels.tensor import QuantizedTensor

__all__ = [
    "CLAMPED_SWIGLU",
    "SCHEMES",
    "SWIGLU",
    "Activation",
    "Nonlinearity",
    "PackedWeight",
    "QmoeError",
    "QuantizedTensor",
    "Scheme",
    "embedding",
    "fused_moe",
    "get_scheme",
    "grouped_matmul",
    "matmul",
    "pack",
    "quantize",
]
