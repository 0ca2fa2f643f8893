"""Products of two quantized operands, against float64 on their dequantized values."""

import pytest
import torch

from qmoe_kernels import (
    QmoeError,
    batched_matmul,
    block_scaled_matmul,
    quantize,
    quantize_activations,
    swizzle_scales,
)
from qmoe_kernels.coded import FP8_GROUP, INPUT_SCHEMES
from qmoe_kernels.reference.inputs import quantize_rows
from tests.kernels.oracle import assert_near, real


def uneven(*shape):
    """Every 16 values have their own size, so that a scale from the wrong place shows."""
    sizes = 2 ** torch.randint(-3, 3, (*shape[:-1], shape[-1] // 16 + 1)).float()
    return torch.randn(shape) * sizes.repeat_interleave(16, -1)[..., : shape[-1]]


@pytest.mark.parametrize("transpose_b", [True, False])
@pytest.mark.parametrize(("rows", "height", "width"), [(3, 256, 256), (70, 136, 200)])
def test_batched(device, rows, height, width, transpose_b):
    a = quantize(uneven(2, rows, width), FP8_GROUP)
    values = uneven(2, height, width) * torch.linspace(1, 9, height)[:, None] * torch.linspace(1, 3, width)
    b = quantize(values if transpose_b else values.mT, "fp8-block")
    found = batched_matmul(a.to(device), b.to(device), transpose_b=transpose_b, out_dtype=torch.float16)
    assert_near(found, real(a) @ (real(b).mT if transpose_b else real(b)))


def test_batched_quantizes_floats(device):
    a, b = uneven(2, 5, 160).bfloat16(), quantize(uneven(2, 24, 160), "fp8-block")
    found = batched_matmul(a.to(device), b.to(device))
    assert found.dtype == torch.bfloat16
    assert_near(found, real(quantize(a, FP8_GROUP)) @ real(b).mT)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8", "mxfp4"])
@pytest.mark.parametrize(
    ("rows", "height", "width", "transpose_a", "transpose_b"),
    [(1, 17, 1056, False, True), (130, 40, 96, True, True), (5, 136, 256, False, False)],
)
def test_block_scaled(device, scheme, rows, height, width, transpose_a, transpose_b):
    a, b = (quantize(uneven(count, width), scheme).to(device) for count in (rows, height))
    outer = 1.0 if a.row_scale is None else a.row_scale[0] * b.row_scale[0]
    found = block_scaled_matmul(
        a.codes.T.contiguous() if transpose_a else a.codes,
        b.codes if transpose_b else b.codes.T.contiguous(),
        swizzle_scales(a.scale),
        swizzle_scales(b.scale),
        scheme,
        tensor_scale=outer * 0.5,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        out_dtype=torch.float32,
    )
    assert_near(found, real(a) @ real(b).T * 0.5)


def test_quantized_activations_feed_block_scaled(device):
    x, w = uneven(6, 64) * 10 ** torch.arange(-3, 3.0)[:, None], quantize(uneven(8, 64), "nvfp4").to(device)
    codes, tiled, row_scale = quantize_activations(x.to(device), "nvfp4")
    found = block_scaled_matmul(
        codes.view(torch.float4_e2m1fn_x2),
        w.codes,
        tiled.view(torch.float8_e4m3fn),
        swizzle_scales(w.scale),
        "nvfp4",
        tensor_scale=row_scale * w.row_scale[0],
    )
    assert_near(found, torch.cat([real(quantize(row[None], "nvfp4")) for row in x]) @ real(w).T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", INPUT_SCHEMES)
def test_activation_codes_are_the_references(device, name, dtype):
    scheme, x = INPUT_SCHEMES[name], uneven(7, 531).to(dtype)
    x[0], x[1, :200], x[2, 7] = 0, 0, 3e4
    found = quantize_activations(x.to(device), name).as_tensor(scheme, 531).to("cpu")
    torch.testing.assert_close(
        found.tensors(), quantize_rows(x.float(), scheme, None).tensors(), rtol=0, atol=0
    )


BYTES, TILED = torch.zeros(4, 32, dtype=torch.uint8), torch.zeros(1, 1, 32, 4, 4, dtype=torch.uint8)
BLOCKS = quantize(torch.ones(2, 8, 32), "fp8-block")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: block_scaled_matmul(BYTES, BYTES, TILED, TILED, "int4-g32"), "not int4-g32"),
        (lambda: block_scaled_matmul(BYTES, BYTES[:, :16], TILED, TILED, "mxfp8"), "b of shape"),
        (lambda: block_scaled_matmul(BYTES, BYTES, BYTES[:, :1], TILED, "mxfp8"), "a_scales of shape"),
        (lambda: block_scaled_matmul(BYTES, BYTES, TILED, TILED.view(torch.float8_e4m3fn), "mxfp8"), "dtype"),
        (
            lambda: block_scaled_matmul(BYTES, BYTES, TILED, TILED, "mxfp8", tensor_scale=torch.ones(3)),
            "tensor",
        ),
        (
            lambda: batched_matmul(torch.ones(2, 1, 32), quantize(torch.ones(2, 8, 32), "mxfp8")),
            "found mxfp8",
        ),
        (lambda: batched_matmul(torch.ones(2, 1, 32), BLOCKS, transpose_b=False), r"\[2, M, 8\]"),
        (lambda: quantize_activations(torch.ones(1, 32), "int4-g32"), "cannot be quantized"),
        (lambda: quantize_activations(torch.ones(1, 32), "mxfp8", torch.tensor(1.0)), "no input_scale"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(QmoeError, match=cause):
        call()
