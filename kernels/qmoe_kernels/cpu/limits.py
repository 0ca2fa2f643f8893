"""Loops that run at the CPU's limits, for benchmarks to compare with. Each is readied before it is timed."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from qmoe_kernels.cpu import library
from qmoe_kernels.cpu.layout import PRODUCTS, product_of
from qmoe_kernels.packed import WeightSpec
from qmoe_kernels.schemes import Scheme

_read = library.function("qmoe_read_memory", "pip")
_multiply = library.function("qmoe_multiply_registers", "ii")


def reader(memory: Tensor) -> Callable[[], Tensor]:
    """Reads a multiple of 256 bytes on every thread, once, and gives the exclusive or of its int32 words."""
    memory, checksum = memory.cpu().contiguous(), torch.zeros((), dtype=torch.int32, device="cpu")

    def read() -> Tensor:
        _read(memory.data_ptr(), memory.nbytes, checksum.data_ptr())
        return checksum

    return read


def multiplier(scheme: Scheme, products: int) -> Callable[[], None]:
    """Does that many multiply-adds on registers, with the instructions of an MoE layer in that scheme."""
    spec = WeightSpec("cpu", scheme, (1, 1, 1), torch.float32)
    return partial(_multiply, PRODUCTS.index(product_of(spec, torch.bfloat16)), products)
