"""Plain rounding against each format's definition, worked in NumPy."""

import numpy as np
import pytest
import torch

from qmoe_kernels import SCHEMES, QmoeError, quantize
from qmoe_kernels.schemes import Element, Shift, affine

pytestmark = pytest.mark.usefixtures("backend")

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array([(c % 8 / 8 + (c >= 8)) * 2.0 ** (max(c // 8, 1) - 7) for c in range(127)])


def weight(*shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    rows = torch.logspace(-1, 1, shape[-2])[:, None]
    return (torch.randn(shape, generator=generator) * rows * 0.02).to(dtype)


def nearest(values, grid):
    """Ties go to the even code."""
    size = np.abs(values).astype(np.float64)
    above = np.searchsorted(grid, size).clip(1, len(grid) - 1)
    lead = (size - grid[above - 1]) - (grid[above] - size)
    return np.sign(values) * grid[above - ((lead < 0) | ((lead == 0) & (above % 2 == 1)))]


def codes_of(quantized):
    bits, (rows, width) = quantized.scheme.bits, quantized.shape
    stream = np.unpackbits(quantized.codes.numpy(), axis=-1, bitorder="little")
    assert not stream[:, width * bits :].any()
    return stream[:, : width * bits].reshape(rows, width, bits) @ (1 << np.arange(bits))


def blocks(shape, height, width):
    for row in range(0, shape[0], height):
        for column in range(0, shape[1], width):
            yield np.s_[row : row + height, column : column + width]


def named(*shifts):
    return [name for name, scheme in SCHEMES.items() if scheme.shift in shifts]


@pytest.mark.parametrize("name", named(Shift.OFFSET))
def test_offset_schemes_follow_the_mlx_rule(name):
    scheme, source = SCHEMES[name], weight(6, 259)
    source[1], source[2], source[3] = 0, 0.5, source[3].abs()
    found, values, top = quantize(source, name), source.float().numpy(), 2**scheme.bits - 1
    codes = codes_of(found)
    for at in blocks(values.shape, 1, scheme.block_k):
        low, high = values[at].min(), values[at].max()
        step = max((high - low) / np.float32(top), np.float32(1e-7))
        anchor, scale = (low, step) if abs(low) > abs(high) else (high, -step)
        steps = np.round(anchor / scale)
        scale, offset = (anchor / steps, anchor) if steps else (scale, np.float32(0))
        block = at[0].start, at[1].start // scheme.block_k
        assert np.array_equal(codes[at], np.round((values[at] - offset) / scale).clip(0, top))
        assert found.scale[block] == torch.tensor(scale).bfloat16()
        assert found.offset[block] == torch.tensor(offset).bfloat16()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_offset_schemes_equal_real_mlx(bits, dtype):
    mx = pytest.importorskip("mlx.core")
    source = weight(16, 256, dtype=dtype)
    given = mx.array(source.float().numpy()).astype(getattr(mx, str(dtype).removeprefix("torch.")))
    codes, scale, offset = mx.quantize(given, 64, bits)
    found = quantize(source, f"int{bits}-g64")
    assert np.array_equal(found.codes.numpy().view(np.uint32), np.array(codes))
    assert np.array_equal(found.scale.float().numpy(), np.array(scale.astype(mx.float32)))
    assert np.array_equal(found.offset.float().numpy(), np.array(offset.astype(mx.float32)))


@pytest.mark.parametrize("name", named(Shift.SYMMETRIC, Shift.ZERO_POINT))
def test_integer_zero_schemes_span_each_block_and_round_to_nearest(name):
    scheme, source = SCHEMES[name], weight(5, 259)
    source[3] = source[3].abs()
    found, values, top = quantize(source, name), source.double().numpy(), 2**scheme.bits - 1
    restored = found.dequantize(torch.float64).numpy()
    for at in blocks(values.shape, 1, scheme.block_k):
        low, high = min(values[at].min(), 0), max(values[at].max(), 0)
        span = high - low if scheme.shift is Shift.ZERO_POINT else 2 * max(-low, high)
        scale = float(found.scale[at[0].start, at[1].start // scheme.block_k])
        assert span / top * (1 - 1e-6) <= scale <= span / top * (1 + 2**-7)
        assert np.abs(restored[at] - values[at]).max() <= scale * 0.5001


@pytest.mark.parametrize(
    ("name", "height", "width"),
    [
        ("fp8-tensor", 999, 999),
        ("fp8-channel", 1, 999),
        ("fp8-block", 128, 128),
        ("mxfp8", 1, 32),
        ("mxfp4", 1, 32),
        ("nvfp4", 1, 16),
    ],
)
def test_small_float_schemes(name, height, width):
    source = weight(131, 165, dtype=torch.float32)
    values, grid = source.numpy(), E2M1 if SCHEMES[name].element is Element.E2M1 else E4M3
    expected, outer = np.empty(values.shape), np.abs(values).max() / 2688
    for at in blocks(values.shape, height, width):
        scale = np.abs(values[at]).max() / grid[-1]
        if name.startswith("mx"):
            scale = 2.0 ** np.ceil(np.log2(scale))
        if name == "nvfp4":
            scale = nearest(scale / outer, E4M3) * outer
        expected[at] = nearest(values[at] / scale, grid) * scale
    np.testing.assert_allclose(quantize(source, name).dequantize().numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize(("name", "grid"), [("mxfp4", E2M1), ("mxfp8", E4M3)])
def test_every_code_and_every_tie(name, grid):
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2])
    values = np.stack([points, -points, np.full_like(points, grid[-1])], 1)
    found = quantize(torch.tensor(values, dtype=torch.float32), name).dequantize()
    assert np.array_equal(found.numpy(), nearest(values, grid))


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [name for name in SCHEMES if not name.startswith("int") or "4-g32" in name])
def test_zeros_come_back(name, dtype, search):
    source = weight(2, 4, 64, dtype=dtype)
    source[0], source[1, 1], source[1, 2, :32] = 0, 0, 0
    restored = quantize(source, name, search=search).dequantize()
    assert restored.isfinite().all()
    assert not restored[source == 0].any()


@pytest.mark.parametrize("scheme", ["int3-g64", "nvfp4", "fp8-block", "fp8-tensor", affine(5, 0)], ids=str)
def test_chunks_strides_and_stacking_change_nothing(scheme, monkeypatch):
    source = weight(2, 300, 77)
    whole = quantize(source, scheme).dequantize()
    monkeypatch.setattr("qmoe_kernels.quantizers.driver._CPU_CHUNK", 1000)
    assert torch.equal(quantize(source[1].T.contiguous().T, scheme).dequantize(), whole[1])


def test_weights_can_share_a_tensor_scale():
    assert quantize(weight(4, 32), "nvfp4", peak=2688).row_scale.tolist() == [1.0] * 4
    assert quantize(weight(4, 32), "fp8-tensor", peak=896).row_scale.tolist() == [2.0] * 4


@pytest.mark.parametrize(("value", "word"), [(float("nan"), "NaN"), (-float("inf"), "infinity")])
def test_a_weight_that_is_not_finite_is_refused(value, word):
    source = weight(4, 64)
    source[2, 5] = value
    with pytest.raises(QmoeError, match=rf"{word} at index \[2, 5\]"):
        quantize(source, "int4-g64")


def test_a_sum_that_overflows_is_not_taken_for_infinity():
    source = torch.full((4, 64), 6e4, dtype=torch.float16)
    assert torch.equal(quantize(source, "int4-g64").dequantize(torch.float16), source)
