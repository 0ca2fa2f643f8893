"""Loops that run at the CPU's limits, for benchmarks to compare with."""

import torch
from torch import Tensor

from qmoe_kernels.cpu import library
from qmoe_kernels.cpu.layout import has_integer_products
from qmoe_kernels.schemes import Scheme

_fill = library.function("qmoe_fill_memory", "pi")
_read = library.function("qmoe_read_memory", "pi")
_multiply = library.function("qmoe_multiply_registers", "ii")


def allocate(nbytes: int) -> Tensor:
    """Resident memory, on the same kind of pages as packed weights."""
    memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    _fill(memory.data_ptr(), nbytes)
    return memory


def read(memory: Tensor) -> None:
    """Read a contiguous tensor once, on every thread."""
    memory = memory.cpu().contiguous()
    _read(memory.data_ptr(), memory.nbytes)


def multiply(scheme: Scheme, products: int) -> None:
    """That many multiply-adds on registers, with the instructions that the scheme's kernel uses."""
    _multiply(has_integer_products(scheme), products)
