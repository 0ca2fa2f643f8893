"""Values on which quantized kernels are known to go wrong."""

import pytest
import torch

from qmoe_kernels import CLAMPED_SWIGLU, QuantizedTensor, fused_moe, get_scheme, matmul, pack, quantize
from qmoe_kernels.schemes import FP8_TENSOR, NVFP4
from qmoe_kernels.shards import join_rows
from tests.kernels.oracle import assert_near, moe, real, routing

E4M3_ONE, E2M1_TWO_SIXES = 0x38, 0x77
FAMILIES = ["fp8-tensor", "fp8-channel", "fp8-block", "mxfp8", "mxfp4", "nvfp4"]
FAMILIES += ["int4-g64", "int3-g32-sym", "int8-g128-zp"]


def filled(shape, byte):
    return torch.full(shape, byte, dtype=torch.uint8)


def test_a_block_scale_need_not_be_a_power_of_two(target):
    weight = QuantizedTensor(
        get_scheme("fp8-block"), (128, 128), filled((128, 128), E4M3_ONE), torch.tensor([[0.75]])
    )
    assert (target(matmul, torch.ones(1, 128, dtype=torch.bfloat16), weight) == 96).all()


def test_a_subnormal_nvfp4_scale(target):
    weight = QuantizedTensor(NVFP4, (1, 16), filled((1, 8), E2M1_TWO_SIXES), filled((1, 1), 0x01))
    assert target(matmul, torch.ones(1, 16, dtype=torch.bfloat16), weight).item() == 0.1875


@pytest.mark.parametrize(("scheme", "byte", "value"), [("mxfp8", E4M3_ONE, 1), ("mxfp4", E2M1_TWO_SIXES, 6)])
def test_e8m0_code_zero_is_not_zero(target, scheme, byte, value):
    scheme = get_scheme(scheme)
    weight = QuantizedTensor(scheme, (1, 32), filled((1, scheme.row_bytes(32)), byte), filled((1, 1), 0))
    assert (weight.dequantize(torch.float64) == value * 2.0**-127).all()
    for dtype in (torch.float32, torch.bfloat16):
        found = target(matmul, torch.full((1, 32), 2.0**100, dtype=dtype), weight)
        assert found.item() == pytest.approx(32 * value * 2.0**-27, rel=1e-6)


def test_every_e4m3_code(target):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F])
    exponent, mantissa = (codes >> 3) & 15, (codes & 7).double() / 8
    size = torch.where(exponent == 0, mantissa * 2.0**-6, (1 + mantissa) * 2.0 ** (exponent - 7))
    weight = QuantizedTensor(FP8_TENSOR, (254, 1), codes.to(torch.uint8)[:, None], row_scale=torch.ones(254))
    found = target(matmul, torch.ones(1, 1, dtype=torch.bfloat16), weight)
    assert torch.equal(found[0].double(), torch.where(codes > 127, -size, size))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("scheme", FAMILIES)
def test_zeros_stay_zeros(target, scheme, dtype):
    floats = torch.randn(2, 4, 256).to(dtype)
    floats[0], floats[1, 1], floats[1, :, :128] = 0, 0, 0
    weight = quantize(floats, scheme)
    assert (weight.dequantize()[floats == 0] == 0).all()
    x = torch.randn(2, 256).to(torch.bfloat16)
    assert (target(matmul, x, weight[0]) == 0).all()
    assert_near(target(matmul, x, weight[1]), real(x) @ real(weight[1]).T)


def test_joined_projections_keep_their_tensor_scales(target):
    parts = [quantize(torch.randn(2, 32, 64) * size / 32, "nvfp4") for size in (1, 8)]
    (joined,) = join_rows(parts)
    down, x = quantize(torch.randn(2, 64, 32), "nvfp4"), torch.randn(3, 64).to(torch.bfloat16)
    for part, found in zip(parts, target(matmul, x, joined[0]).chunk(2, 1), strict=True):
        assert_near(found, real(x) @ real(part[0]).T)
    index, weights = routing(3, 2, 2)
    expected = moe(x, torch.cat([real(part) for part in parts], 1), down, index, weights)
    assert_near(target(fused_moe, x, joined, down, index, weights), expected)


@pytest.mark.parametrize("input_scale", [None, torch.zeros(())])
@pytest.mark.parametrize("scheme", [FP8_TENSOR, NVFP4])
def test_an_uncalibrated_input_scale_becomes_dynamic(target, scheme, input_scale):
    floats = quantize(torch.randn(8, 64), scheme)
    weight = QuantizedTensor(
        scheme, (8, 64), **floats.tensors(), input_scheme=scheme, input_scale=input_scale
    )
    # Each token is exact in both codes under its own scale, and far outside the other's range.
    x = torch.tensor([6.0, -3.0, 1.5, 0.0]).repeat(2, 16) * torch.tensor([[2.0**-12], [2.0**7]])
    packed = pack(weight.to(target.device), target.backend, quantize_activations=True)
    found = matmul(x.to(target.device, torch.bfloat16), packed).cpu()
    assert_near(found, real(x) @ real(weight).T)


@pytest.mark.parametrize("scheme", ["fp8-channel", "fp8-block", "nvfp4", "int8-g128"])
def test_float16_sums_do_not_overflow_before_scaling(target, scheme):
    weight, x = (
        quantize(torch.rand(4, 512) / 1024, scheme),
        torch.full((2, 512), 30_000.0, dtype=torch.float16),
    )
    assert_near(target(matmul, x, weight), real(x) @ real(weight).T)


def test_gpt_oss_activation_far_past_its_limit(target):
    def formula(projected):
        gate, up = projected[:32].clamp(max=7), projected[32:].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)

    gate_up, down = quantize(torch.randn(2, 64, 64) * 4, "mxfp4"), quantize(torch.randn(2, 64, 32), "mxfp4")
    x, (index, weights) = torch.randn(4, 64), routing(4, 2, 2)
    found = target(fused_moe, x, gate_up, down, index, weights, activation=CLAMPED_SWIGLU)
    assert_near(found, moe(x, gate_up, down, index, weights, formula))


@pytest.mark.parametrize("scheme", ["int2-g32", "int4-g32", "int8-g32", "int4-g32-zp"])
def test_awkward_affine_groups(target, scheme):
    floats = torch.randn(6, 128)
    floats[:, :32], floats[:, 32:64] = 0.37, floats[:, 32:64].abs() + 2
    weight, x = quantize(floats, scheme), torch.randn(3, 128).to(torch.bfloat16)
    if weight.offset is not None:
        assert (weight.scale < 0).any()
        torch.testing.assert_close(weight.dequantize()[:, :32], floats[:, :32])
    assert_near(target(matmul, x, weight), real(x) @ real(weight).T)
