"""Operands that are more than one tensor: codes with their scales, and the weights of a layer of experts."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from qmoe_kernels.activation import SWIGLU, Activation
from qmoe_kernels.packed import PackedWeight
from qmoe_kernels.scale_layout import swizzle_scales, unswizzle_scales
from qmoe_kernels.schemes import FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, NVFP4, ScaleCode, Scheme, fp8_block
from qmoe_kernels.tensor import QuantizedTensor

FP8_GROUP = fp8_block(1, 128)
"""FP8 activations with a scale for each 128 inputs of a token."""

BLOCK_SCALED = (MXFP8, MXFP4, NVFP4)
INPUT_SCHEMES = {scheme.name: scheme for scheme in (FP8_TENSOR, FP8_CHANNEL, FP8_GROUP, *BLOCK_SCALED)}


def has_tiled_scales(scheme: Scheme) -> bool:
    return scheme.scale_code in (ScaleCode.E4M3, ScaleCode.E8M0)


class Coded(NamedTuple):
    """uint8 `codes` [..., rows, bytes]; float32 `scales` as a grid, or uint8 ones in the 5D layout; and
    float32 `row_scale` [..., rows]. What the scheme lacks is `None`.
    """

    codes: Tensor
    scales: Tensor | None
    row_scale: Tensor | None = None

    @classmethod
    def of(cls, tensor: QuantizedTensor) -> "Coded":
        scales = tensor.scale
        if scales is not None:
            scales = swizzle_scales(scales) if has_tiled_scales(tensor.scheme) else scales.float()
        return cls(tensor.codes, scales, tensor.row_scale)

    def as_tensor(self, scheme: Scheme, width: int) -> QuantizedTensor:
        """The inverse of `of`, for rows of `width` values."""
        shape, scales = (*self.codes.shape[:-1], width), self.scales
        if scales is not None and has_tiled_scales(scheme):
            scales = unswizzle_scales(scales, *scheme.grid(*shape[-2:]))
        return QuantizedTensor(scheme, shape, self.codes, scales, row_scale=self.row_scale)


class Experts(NamedTuple):
    """gate_up [E, 2I or I, H] and down [E, H, I], in any two schemes. The rest is as for `fused_moe`."""

    gate_up: PackedWeight
    down: PackedWeight
    layer_experts: int
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: Activation = SWIGLU
    weight_on_input: bool = False


class Bank(NamedTuple):
    """Some of a layer's experts. `slots[expert + 1]` is its place here, or -1; by default, its number."""

    gate_up: Sequence[PackedWeight]
    down: PackedWeight
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    slots: Tensor | None = None


class Masked(NamedTuple):
    """x [E, M, K], of which expert e has the first `counts[e]` rows: about `expected` on average."""

    x: Tensor
    counts: Tensor
    expected: int
