"""C++ SIMD kernels for the CPU."""

from qmoe_kernels.cpu.layout import describe, pack, quantizes_input, unpack
from qmoe_kernels.cpu.ops import embedding, fused_moe, grouped_matmul, matmul

__all__ = [
    "describe",
    "embedding",
    "fused_moe",
    "grouped_matmul",
    "matmul",
    "pack",
    "quantizes_input",
    "unpack",
]
