"""A bank of experts in a file, and which of its matrices are in RAM."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from qmoe_kernels.cpu import pages
from qmoe_kernels.cpu.layout import Format, format_of, packed_shape
from qmoe_kernels.offload.disk.files import BLOCK, LayerFile
from qmoe_kernels.offload.disk.foresight import Foresight
from qmoe_kernels.offload.disk.reads import read_into
from qmoe_kernels.offload.policy import Policy
from qmoe_kernels.offload.shelf import Shelf, Small, Traffic
from qmoe_kernels.packed import PackedWeight, WeightSpec


class _Scattered(ctypes.Structure):
    """As in csrc/projection.h."""

    _fields_ = tuple((name, ctypes.c_void_p) for name in ("matrices", "powers_format", "powers"))


def _dtype(spec: WeightSpec) -> torch.dtype:
    return spec.scale_dtype if spec.scheme.is_float else torch.uint8


def _exact_bytes(spec: WeightSpec) -> int:
    return math.prod(packed_shape(spec)[1:]) * _dtype(spec).itemsize


def matrix_bytes(spec: WeightSpec) -> int:
    """What one expert's matrix takes, in a record and in RAM."""
    return -(-_exact_bytes(spec) // BLOCK) * BLOCK


def kept_of(weights: Sequence[PackedWeight]) -> Small:
    """What stays in RAM for every expert. The kernels round a token by the powers of all of its experts."""
    kept = {}
    for part, weight in enumerate(weights):
        if size := format_of(weight.spec).power_bytes:
            kept[f"{part}.powers"] = weight.tensors[0][..., -size:].clone()
        if weight.spec.has_row_scale:
            kept[f"{part}.row_scale"] = weight.tensors[1]
    return kept


def aligned_bytes(size: int) -> Tensor:
    """Memory for direct reads."""
    memory = pages.allocate(size + BLOCK)
    return memory[-memory.data_ptr() % BLOCK :][:size]


class DiskShelf(Shelf):
    """Its records begin at byte `start` of the file. It takes what `kept_of` gave out of `small`.

    Attributes:
        addresses: [parts, experts]: where each matrix is in RAM, or zero.
        hits, misses, bytes_moved: the `traffic`.
        following: the shelf that runs next, if any.
    """

    backend = "offload.disk"
    cache: Any
    following: Any = None
    foresight: Foresight | None = None

    def __init__(
        self, specs: Sequence[WeightSpec], layer_experts: int, file: LayerFile, start: int, small: Small
    ) -> None:
        super().__init__(specs, layer_experts)
        self.file, self._start = file, start
        self.sizes = [matrix_bytes(spec) for spec in specs]
        *self._starts, self.expert_bytes = itertools.accumulate(self.sizes, initial=0)
        kept = [name for name in small if name.endswith((".powers", ".row_scale"))]
        self.kept = {name: small.pop(name).clone() for name in kept}
        self.addresses = np.zeros((len(specs), self.experts), np.int64)
        self.hits = self.misses = self.bytes_moved = 0
        self._structures: list[ctypes.Structure] = []
        self.located = [self._locate(part) for part in range(len(specs))]
        """For each part, the addresses that the kernel takes for a weight."""

    def _locate(self, part: int) -> tuple[int, int, int | None]:
        whole = format_of(self.specs[part])
        powers_alone = Format.from_buffer_copy(whole)
        powers_alone.band_bytes = 0
        powers, row_scale = (
            self.kept[name].data_ptr() if name in self.kept else None
            for name in (f"{part}.powers", f"{part}.row_scale")
        )
        scattered = _Scattered(self.addresses[part].ctypes.data, ctypes.addressof(powers_alone), powers)
        self._structures += powers_alone, scattered
        return ctypes.addressof(whole), ctypes.addressof(scattered), row_scale

    @property
    def traffic(self) -> Traffic:
        return Traffic(self.hits, self.misses, self.bytes_moved)

    def empty(self) -> None:
        self.policy = Policy(self.experts, self.slots)
        self.addresses[:] = 0

    def offset(self, part: int, expert: int) -> int:
        return self._start + expert * self.expert_bytes + self._starts[part]

    def tensors(self, part: int, experts: range, rows: Tensor) -> list[Tensor]:
        """What `pack` gave for those experts, from a row of bytes for each."""
        spec = self.specs[part]
        packed = (
            rows[:, : _exact_bytes(spec)].reshape(-1).view(_dtype(spec)).view(-1, *packed_shape(spec)[1:])
        )
        scale = self.kept.get(f"{part}.row_scale")
        return [packed] if scale is None else [packed, scale[experts.start : experts.stop]]

    def read(self, part: int, experts: range) -> list[Tensor]:
        size = self.sizes[part]
        rows = aligned_bytes(len(experts) * size).view(-1, size)
        for expert, row in zip(experts, rows, strict=True):
            count = read_into(self.file.descriptor, self.offset(part, expert), size, row.data_ptr())
            self.file.check_read(size, count)
        return self.tensors(part, experts, rows)

    def take_over(self, new: Self) -> None:
        self.cache.pool.stop()
        self.file, self._start = new.file, new._start
        for name, tensor in self.kept.items():
            tensor.copy_(new.kept[name])
        self.empty()
