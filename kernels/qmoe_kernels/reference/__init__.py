"""The definition of each op, in plain torch. It runs on any device, a few dequantized rows at a time."""

from qmoe_kernels.reference.layout import describe, pack, quantizes_input, unpack
from qmoe_kernels.reference.ops import embedding, fused_moe, grouped_matmul, matmul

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
