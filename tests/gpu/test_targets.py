"""Each target's own choices of tile and decoder, run in the interpreter, and every way of routing."""

import pytest
import torch
import triton

from qmoe_kernels import (
    QuantizedTensor,
    fused_moe,
    grouped_matmul,
    matmul,
    pack,
    quantize,
)
from qmoe_kernels.schemes import FP8_CHANNEL, Shift, affine, fp8_block
from qmoe_kernels.triton.launching.launch import INTERPRETED, assuming
from qmoe_kernels.triton.launching.target import TARGETS
from qmoe_kernels.triton.passes import sorting
from tests.kernels.oracle import assert_near, moe, real, routing

DEVICE = "cpu" if INTERPRETED else "cuda"
interpreted = pytest.mark.skipif(not INTERPRETED, reason="pretends to be another device")


def packed(weight):
    return pack(weight.to(DEVICE), "triton", True)


@interpreted
@pytest.mark.parametrize("target", ["sm80", "gfx942"])
@pytest.mark.parametrize("scheme", ["int3-g32-zp", "int8-g64", "mxfp4", "nvfp4", "fp8-block"])
def test_other_targets(target, scheme):
    w, x = quantize(torch.randn(24, 272).bfloat16(), scheme), torch.randn(40, 272).bfloat16()
    with assuming(TARGETS[target]):
        assert_near(matmul(x, packed(w)), real(x) @ real(w).T)


@pytest.mark.parametrize("target", ["sm80", "sm89", "gfx942"] if INTERPRETED else [None])
def test_every_fp8_code_meets_fp8_activations(target):
    """SM80 has no FP8 type. On gfx942 a byte means half as much, and 0x80 is NaN."""
    if target == "gfx942" and triton.__version__.startswith("3.6"):
        pytest.skip("this interpreter lacks E4M3FNUZ")
    codes = torch.tensor([[code] for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8).expand(
        -1, 2
    )
    w = QuantizedTensor(FP8_CHANNEL, (254, 2), codes, row_scale=torch.ones(254), input_scheme=FP8_CHANNEL)
    with assuming(TARGETS.get(target)):
        found = matmul(torch.tensor([[448.0, -0.0]], device=DEVICE), packed(w))
    assert torch.equal(found[0].cpu(), real(w)[:, 0].float() * 448)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "scheme",
    [
        affine(4, 48),
        affine(4, 0, Shift.SYMMETRIC),
        affine(8, 256, Shift.ZERO_POINT),
        fp8_block(5, 16),
        fp8_block(0, 384),
    ],
    ids=str,
)
def test_any_block_with_any_scale_dtype(scheme, scale_dtype, dtype):
    values = torch.randn(19, 400) * torch.linspace(0.1, 4, 400) * torch.linspace(0.2, 2, 19)[:, None]
    w, x = quantize(values.to(scale_dtype), scheme), torch.randn(2, 400).to(dtype)
    w = w.with_tensors({"scale": w.scale.to(scale_dtype)}, w.shape)
    assert_near(matmul(x.to(DEVICE), packed(w)), real(x) @ real(w).T)
    torch.testing.assert_close(packed(w).unpack().to("cpu").tensors(), w.tensors(), rtol=0, atol=0)


@pytest.mark.parametrize("scheme", ["int4-g32-sym", "fp8-block", "mxfp4", "mxfp8"])
@pytest.mark.parametrize(("weights", "inputs"), [(1e-8, 1e4), (1e6, 1e-4)])
def test_float16_activations_meet_weights_that_float16_cannot_hold(scheme, weights, inputs):
    w, x = quantize(torch.randn(8, 128) * weights, scheme), (torch.randn(2, 128) * inputs).half()
    assert_near(matmul(x.to(DEVICE), packed(w)), real(x) @ real(w).T)


@pytest.mark.parametrize(
    ("experts", "tokens", "skewed"), [(70, 3, False), (6, 30, True), (14, 130, True), (3, 90, False)]
)
def test_routing(experts, tokens, skewed, monkeypatch):
    """Scanned with either bound, several tiles to an expert, and sorted in more than one block."""
    monkeypatch.setattr(sorting, "_BLOCK", 64)
    weights = torch.randn(experts, 32, 16) / 4, torch.randn(experts, 16, 16) / 4
    x, (index, shares) = torch.randn(tokens, 16), routing(tokens, experts, 2)
    if skewed:
        index[:, 1] = experts - 1
    index[0, 0], index[1, 0] = -1, experts
    arguments = (x.bfloat16(), *(part.bfloat16() for part in weights), index, shares)
    found = fused_moe(*(packed(part) if part.ndim == 3 else part.to(DEVICE) for part in arguments))
    assert_near(found, moe(*arguments))


def test_more_groups_than_the_scheduler_reads_at_once():
    sizes = torch.zeros(600, dtype=torch.int64)
    sizes[[0, 254, 255, 256, 599]] = torch.tensor([1, 2, 17, 3, 4])
    ids, w, x = torch.arange(600) % 7, torch.randn(7, 8, 16), torch.randn(30, 16)
    offsets = torch.cat([torch.zeros(1).long(), sizes.cumsum(0)]) + 1
    found = grouped_matmul(x.to(DEVICE), packed(w), offsets.to(DEVICE), ids.to(DEVICE))
    expected = torch.einsum("mk,mnk->mn", real(x)[1:28], real(w)[ids.repeat_interleave(sizes)])
    assert_near(found, torch.nn.functional.pad(expected, (0, 0, 1, 2)))


def test_one_token_with_one_expert_cut_from_a_wider_routing():
    weights, x = (torch.randn(2, 16, 16), torch.randn(2, 16, 8)), torch.randn(1, 16)
    index, shares = (part[:, 1][:, None] for part in routing(1, 2, 2))
    found = fused_moe(x.to(DEVICE), *map(packed, weights), index.to(DEVICE), shares.to(DEVICE))
    assert_near(found, moe(x, *weights, index, shares))
