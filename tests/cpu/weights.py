"""Weights with random codes, in every kind of layout that a `QuantizedTensor` can hold."""

import torch

from qmoe_kernels import QuantizedTensor, Scheme
from qmoe_kernels.codes import pack_bits
from qmoe_kernels.schemes import (
    FLOAT,
    FP8_CHANNEL,
    MXFP4,
    MXFP8,
    NVFP4,
    WHOLE,
    Element,
    ScaleCode,
    Shift,
    affine,
    fp8_block,
)

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
FORMATS = [
    (affine(2, 32), BF16),
    (affine(2, WHOLE, Shift.ZERO_POINT), F32),
    (affine(3, 16, Shift.SYMMETRIC), F16),
    (affine(3, 128), F32),
    (affine(4, 64), BF16),
    (affine(4, 48, Shift.ZERO_POINT), F16),
    (affine(4, 256, Shift.SYMMETRIC), BF16),
    (affine(5, 112), F16),
    (affine(6, 176, Shift.ZERO_POINT), BF16),
    (affine(8, 128), F32),
    (affine(8, WHOLE, Shift.SYMMETRIC), F32),
    (Scheme(Element.UINT, 8, ScaleCode.FLOAT, 24, 32, Shift.ZERO_POINT), F32),
    (MXFP4, F32),
    (NVFP4, F32),
    (Scheme(Element.E2M1, 4, ScaleCode.FLOAT, 1, 96), BF16),
    (affine(4, 32, Shift.NONE), F32),
    (MXFP8, F32),
    (FP8_CHANNEL, F32),
    (fp8_block(128, 128), F32),
    (fp8_block(5, 80), BF16),
    (fp8_block(WHOLE, WHOLE), F16),
    (FLOAT, F32),
    (FLOAT, BF16),
    (FLOAT, F16),
]
NAMES = [f"{scheme}-{str(dtype).removeprefix('torch.')}" for scheme, dtype in FORMATS]


def _bytes(low, high, shape):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def random_weight(scheme, dtype, shape):
    """A row scale brings each row to a norm of about one."""
    if scheme.is_float:
        return QuantizedTensor.from_float((torch.randn(shape) * max(shape[-1], 1) ** -0.5).to(dtype))
    codes, grid = _bytes(0, 2**scheme.bits, shape), (*shape[:-2], *scheme.grid(*shape[-2:]))
    if scheme.element is Element.E4M3:
        codes[codes & 0x7F == 0x7F] = 0
    fields = {}
    if scheme.scale_code is ScaleCode.FLOAT:
        fields["scale"] = torch.randn(grid).to(dtype)
    elif scheme.scale_code is ScaleCode.E4M3:
        fields["scale"] = _bytes(0, 0x7F, grid) | _bytes(0, 2, grid) << 7
    elif scheme.scale_code is ScaleCode.E8M0:
        fields["scale"] = _bytes(124, 130, grid)
    if scheme.shift is Shift.OFFSET:
        fields["offset"] = (fields["scale"] * torch.rand(grid) * -(2**scheme.bits)).to(dtype)
    elif scheme.shift is Shift.ZERO_POINT:
        fields["zero"] = _bytes(0, 2**scheme.bits, grid)
    codes = pack_bits(codes, scheme.bits)
    norms = QuantizedTensor(scheme, shape, codes, **fields).dequantize().norm(dim=-1)
    return QuantizedTensor(scheme, shape, codes, row_scale=1 / (norms + 1), **fields)


def mixed_layer(index, hidden, intermediate):
    """Three experts with biases, whose projections have two of `FORMATS`: gate_up, down and options."""
    gate_up = random_weight(*FORMATS[index], (3, 2 * intermediate, hidden))
    down = random_weight(*FORMATS[index - 5], (3, hidden, intermediate))
    options = {
        "gate_up_bias": torch.randn(3, 2 * intermediate).bfloat16(),
        "down_bias": torch.randn(3, hidden) / 8,
        "weight_on_input": index % 2 == 0,
    }
    return gate_up, down, options


def assert_rounded(found, expected, noise=None):
    """Within one rounding of each element, plus `noise` times the largest of its row."""
    noise = noise or (1e-5 if found.dtype == F32 else 3e-4)
    bound = torch.finfo(found.dtype).eps / 2 * expected.abs() + noise * expected.abs().amax(-1, keepdim=True)
    assert found.shape == expected.shape
    assert ((found.double() - expected).abs() <= bound).all()
