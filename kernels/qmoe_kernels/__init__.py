"""Quantized weights and the ops that read them."""

from qmoe_kernels.activation import CLAMPED_SWIGLU, SWIGLU, Activation, Nonlinearity
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.adapter import Adapter, Factors
from qmoe_kernels.ops.coded_matmul import batched_matmul, block_scaled_matmul
from qmoe_kernels.ops.embedding import embedding
from qmoe_kernels.ops.fused_moe import fused_moe
from qmoe_kernels.ops.gather_matmul import gather_matmul
from qmoe_kernels.ops.grouped_matmul import grouped_matmul
from qmoe_kernels.ops.masked_matmul import masked_matmul
from qmoe_kernels.ops.matmul import matmul
from qmoe_kernels.ops.quantize import dequantize, quantize_activations, quantize_affine
from qmoe_kernels.packed import PackedWeight, pack
from qmoe_kernels.protocol.options import Epilogue
from qmoe_kernels.quantizers import quantize
from qmoe_kernels.scale_layout import set_scale_factor, swizzle_scales, unswizzle_scales
from qmoe_kernels.schemes import SCHEMES, Scheme, get_scheme
from qmoe_kernels.tensor import QuantizedTensor

__all__ = [
    "CLAMPED_SWIGLU",
    "SCHEMES",
    "SWIGLU",
    "Activation",
    "Adapter",
    "Epilogue",
    "Factors",
    "Nonlinearity",
    "PackedWeight",
    "QmoeError",
    "QuantizedTensor",
    "Scheme",
    "batched_matmul",
    "block_scaled_matmul",
    "dequantize",
    "embedding",
    "fused_moe",
    "gather_matmul",
    "get_scheme",
    "grouped_matmul",
    "masked_matmul",
    "matmul",
    "pack",
    "quantize",
    "quantize_activations",
    "quantize_affine",
    "set_scale_factor",
    "swizzle_scales",
    "unswizzle_scales",
]
