"""Loops that run at the CPU's limits, for benchmarks to compare with."""

import torch
from torch import Tensor

from qmoe_kernels.cpu import library
from qmoe_kernels.cpu.layout import has_integer_products
from qmoe_kernels.schemes import Scheme

_read = library.function("qmoe_read_memory", "pip")
_multiply = library.function("qmoe_multiply_registers", "ii")


def read(memory: Tensor) -> Tensor:
    """Read a multiple of 256 bytes on every thread. The result is the exclusive or of its int32 words."""
    memory, checksum = memory.cpu().contiguous(), torch.zeros((), dtype=torch.int32, device="cpu")
    _read(memory.data_ptr(), memory.nbytes, checksum.data_ptr())
    return checksum


def multiply(scheme: Scheme, products: int) -> None:
    """That many multiply-adds on registers, with the instructions that the scheme's kernel uses."""
    _multiply(has_integer_products(scheme), products)
