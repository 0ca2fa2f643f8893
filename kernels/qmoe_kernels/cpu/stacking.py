"""Packing a stack of matrices one at a time, so that the unpacked ones never need memory together."""

import math
from dataclasses import replace

from torch import Tensor

from qmoe_kernels.cpu import layout, pages
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.shards import layout_of
from qmoe_kernels.tensor import QuantizedTensor


class PackedStack:
    """Room for `count` matrices like `first`, which must be quantized, not empty, and without `columns`.

    Once each has been `put`, `packed` is what `pack` gives for their stack.
    """

    def __init__(self, first: QuantizedTensor, count: int, quantize_activations: bool | None) -> None:
        self._layout = layout_of(first)
        self._spec = WeightSpec.of(first, "cpu", False if quantize_activations is False else None)
        spec = replace(self._spec, shape=(count, *first.shape))
        shape = layout.packed_shape(spec)
        others = [x.new_empty(count, *x.shape) for x in _others(first)]
        self.packed = PackedWeight(
            spec, spec.encode(), [pages.allocate_now(math.prod(shape)).view(shape), *others], spec.shape
        )

    def takes(self, matrix: QuantizedTensor) -> bool:
        return layout_of(matrix) == self._layout

    def put(self, position: int, matrix: QuantizedTensor) -> None:
        bands, *others = self.packed.operands
        layout.write_bands(matrix, self._spec, bands[position])
        for target, values in zip(others, _others(matrix), strict=True):
            target[position] = values


def _others(matrix: QuantizedTensor) -> list[Tensor]:
    return [x for x in (matrix.row_scale, matrix.input_scale) if x is not None]
