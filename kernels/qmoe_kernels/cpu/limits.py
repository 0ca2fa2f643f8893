"""Loops that run at the CPU's limits, for benchmarks to compare with."""

import torch
from torch import Tensor

from qmoe_kernels.cpu import library
from qmoe_kernels.cpu.layout import PRODUCTS, product_of
from qmoe_kernels.packed import WeightSpec
from qmoe_kernels.schemes import Scheme

_read = library.function("qmoe_read_memory", "pip")
_multiply = library.function("qmoe_multiply_registers", "ii")


def read(memory: Tensor) -> Tensor:
    """Read a multiple of 256 bytes on every thread. The result is the exclusive or of its int32 words."""
    memory, checksum = memory.cpu().contiguous(), torch.zeros((), dtype=torch.int32, device="cpu")
    _read(memory.data_ptr(), memory.nbytes, checksum.data_ptr())
    return checksum


def multiply(scheme: Scheme, products: int) -> None:
    """That many multiply-adds on registers, with the instructions of an MoE layer in that scheme."""
    spec = WeightSpec("cpu", scheme, (1, 1, 1), torch.float32)
    _multiply(PRODUCTS.index(product_of(spec, torch.bfloat16)), products)
