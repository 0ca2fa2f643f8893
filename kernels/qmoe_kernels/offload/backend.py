"""What the back ends of offloaded weights share: the rare ops, which work on a copy."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels.backends import OFFLOADED
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.offload.shelf import place_of, resident_copy
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.protocol.backend import Backend, get_backend
from qmoe_kernels.tensor import QuantizedTensor


class Offloaded(Backend):
    """Brings the experts that an op needs into fast memory, and runs the `kernels` of a resident weight."""

    def __init__(self) -> None:
        self.kernels = get_backend(OFFLOADED[self.name])
        self.compiles, self.slow_in_float32 = self.kernels.compiles, self.kernels.slow_in_float32

    @staticmethod
    def shelf_holding(*weights: PackedWeight) -> Any:
        shelf, _ = place_of(weights[-1])
        parts = [(shelf, part) for part in range(len(shelf.specs))]
        if [*map(place_of, weights)] != parts or weights[-1].shape[0] != shelf.experts:
            raise QmoeError("offloaded gate_up and down must be the whole of one bank")
        return shelf

    def describe(self, spec: WeightSpec, device: torch.device) -> str:
        return self.kernels.describe(replace(spec, backend=self.kernels.name), device)

    def pack(self, weight: QuantizedTensor, spec: WeightSpec) -> list[Tensor]:
        return self.kernels.pack(weight, spec)

    def unpack(self, weight: PackedWeight) -> QuantizedTensor:
        return self.kernels.unpack(resident_copy(weight))

    def embedding(self, ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        return self.kernels.embedding(ids, resident_copy(weight), dtype)

    def project_back(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return self.kernels.project_back(x, resident_copy(weight))

    def project(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        return self.kernels.project(x, resident_copy(weight), bias)
