"""The kernels for NVIDIA and AMD GPUs. docs/gpu.md describes them."""

from qmoe_kernels.triton.affine import quantize_affine
from qmoe_kernels.triton.inputs import quantize_activations
from qmoe_kernels.triton.layout import pack, unpack
from qmoe_kernels.triton.linear import linear_problem, matmul
from qmoe_kernels.triton.matmuls import coded_matmul, gather_matmul, grouped_matmul
from qmoe_kernels.triton.moe import fused_moe, moe_problem
from qmoe_kernels.triton.rows import dequantize, embedding
from qmoe_kernels.triton.support import describe, grouped_token_counts, quantizes_input

__all__ = [
    "coded_matmul",
    "dequantize",
    "describe",
    "embedding",
    "fused_moe",
    "gather_matmul",
    "grouped_matmul",
    "grouped_token_counts",
    "linear_problem",
    "matmul",
    "moe_problem",
    "pack",
    "quantize_activations",
    "quantize_affine",
    "quantizes_input",
    "unpack",
]
