"""Products of two quantized operands, against float64 on their dequantized values."""

import pytest
import torch
import torch.nn.functional as F

from qmoe_kernels import (
    QmoeError,
    batched_matmul,
    block_scaled_matmul,
    quantize,
    quantize_activations,
    swizzle_scales,
)
from qmoe_kernels.protocol.operands import FP8_GROUP, INPUT_SCHEMES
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


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.tensor(
    [code / 512 if code < 8 else (8 + code % 8) * 2.0 ** (code // 8 - 10) for code in range(127)]
).double()


def assert_nearest(found, wanted, levels):
    """Each is one of `levels` or its negative, and no other is nearer by more than float32's error."""
    assert torch.isin(found.abs(), levels).all()
    least = (wanted.abs()[..., None] - levels).abs().amin(-1)
    assert ((found - wanted).abs() <= least + 1e-6 * wanted.abs()).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", INPUT_SCHEMES)
def test_activations_get_their_format_s_scales_and_nearest_codes(device, name, dtype):
    scheme, x = INPUT_SCHEMES[name], uneven(7, 531).to(dtype)
    x[0], x[1, :200], x[2, 7] = 0, 0, 3e4
    found = quantize_activations(x.to(device), name).as_tensor(scheme, 531).to("cpu")
    assert not real(found)[x == 0].any()

    levels, size = E2M1 if scheme.bits == 4 else E4M3, scheme.block_k or 531
    peaks = F.pad(x.double().abs(), (0, -531 % size)).unflatten(1, (-1, size)).amax(-1)
    wanted, live = peaks / levels[-1], peaks > 0
    if name == "nvfp4":
        outer, blocks = found.row_scale.double()[:, None], found.scale.view(torch.float8_e4m3fn).double()
        torch.testing.assert_close(outer[1:, 0], wanted[1:].amax(1) / 448, rtol=1e-6, atol=0)
        assert_nearest(blocks[live], (wanted / outer).clamp(min=E4M3[1])[live], E4M3)
        scales = outer * blocks
    elif name.startswith("mx"):
        scales = 2 ** (found.scale.double() - 127)
        assert torch.equal(scales[live], 2 ** wanted.log2().ceil()[live])
    else:
        scales = (found.row_scale[:, None] if found.scale is None else found.scale).double()
        torch.testing.assert_close(scales[live], wanted[live], rtol=1e-6, atol=0)

    codes = found.codes.long()
    if scheme.bits == 4:
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(1)[:, :531]
    sign = 2 ** (scheme.bits - 1)
    values = levels[codes % sign] * (1 - 2 * (codes // sign))
    assert_nearest(values, x.double() / scales.repeat_interleave(size, 1)[:, :531], levels)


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
