"""Shapes and routings on which quantized kernels are known to go wrong."""

import pytest
import torch

from qmoe_kernels import QmoeError, QuantizedTensor, fused_moe, grouped_matmul, matmul, quantize
from qmoe_kernels.schemes import FP8_BLOCK, FP8_CHANNEL
from tests.kernels.oracle import assert_near, moe, real, routing


@pytest.mark.parametrize("shape", [(576, 128), (384, 640), (256, 256)])
def test_fp8_blocks_find_their_scales(target, shape):
    values = torch.randn(shape).to(torch.float8_e4m3fn)
    grid = torch.rand(FP8_BLOCK.grid(*shape)) + 0.1
    expected = values.double() * torch.kron(grid, torch.ones(128, 128))[: shape[0], : shape[1]]
    weight, x = QuantizedTensor(FP8_BLOCK, shape, values.view(torch.uint8), grid), torch.randn(2, shape[1])
    assert torch.equal(real(weight), expected)
    assert_near(target(matmul, x, weight), real(x) @ expected.T)


@pytest.mark.parametrize("scheme", ["int3-g64", "int5-g128-zp", "nvfp4", "mxfp8", "fp8-block"])
@pytest.mark.parametrize("shape", [(1, 96), (17, 528), (17, 544), (5, 7), (3, 131)])
def test_unaligned_sizes(target, scheme, shape):
    weight, x = quantize(torch.randn(shape), scheme), torch.randn(2, shape[1])
    assert_near(target(matmul, x, weight).T, real(weight) @ real(x).T)


def test_an_odd_vocabulary(target):
    weight, x = quantize(torch.randn(49_155, 32), "int4-g32"), torch.randn(1, 32).to(torch.bfloat16)
    assert_near(target(matmul, x, weight), real(x) @ real(weight).T)


def test_offsets_pass_two_to_the_31(target):
    experts, rows, width = 129, 4096, 4096
    if target.interpreted:
        # The same offset, with less to interpret.
        experts, rows = 2**31 // (128 * width) + 1, 128
    last = quantize(torch.randn(rows, width), FP8_CHANNEL)
    codes, row_scale = torch.zeros(experts, rows, width, dtype=torch.uint8), torch.ones(experts, rows)
    codes[-1], row_scale[-1] = last.codes, last.row_scale
    weight = QuantizedTensor(FP8_CHANNEL, (experts, rows, width), codes, row_scale=row_scale)
    x = torch.randn(1, width).to(torch.bfloat16)
    found = target(grouped_matmul, x, weight, torch.tensor([0, 1]), torch.tensor([experts - 1]))
    assert_near(found, real(x) @ real(last).T)


@pytest.fixture(params=["int4-g64", "fp8-block"])
def layer(request):
    return quantize(torch.randn(4, 80, 96) / 8, request.param), quantize(
        torch.randn(4, 96, 40) / 8, request.param
    )


def test_no_tokens(target, layer):
    x, (index, weights) = torch.empty(0, 96), routing(0, 4, 2)
    assert target(fused_moe, x, *layer, index, weights).shape == (0, 96)
    assert target(matmul, x, layer[0][0]).shape == (0, 80)
    assert target(grouped_matmul, x, layer[0], torch.zeros(5, dtype=torch.int32)).shape == (0, 80)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    "index",
    [[[2, 2]] * 3, [[3]] * 70, [[-1, 1], [-1, -1], [4, 0]]],
    ids=["an expert twice", "one expert for all", "no expert"],
)
def test_unusual_routing(target, layer, index, dtype):
    index = torch.tensor(index, dtype=dtype)
    x, weights = torch.randn(len(index), 96).to(torch.bfloat16), torch.rand(index.shape)
    # The allocator will hand this memory out again.
    torch.full((len(index), 96), torch.nan, dtype=torch.bfloat16, device=target.device)
    assert_near(target(fused_moe, x, *layer, index, weights), moe(x, *layer, index, weights))


def test_empty_and_unowned_groups(target, layer):
    x, expected = torch.randn(9, 96), torch.zeros(9, 80, dtype=torch.float64)
    expected[4:7] = real(x[4:7]) @ real(layer[0][1]).T
    found = target(grouped_matmul, x, layer[0], torch.tensor([1, 4, 4, 7]), torch.tensor([-1, 3, 1]))
    assert_near(found, expected)


def test_a_row_of_nan_stays_in_its_row(target, layer):
    x, (index, weights) = torch.randn(4, 96).to(torch.bfloat16), routing(4, 4, 2)
    clean = target(fused_moe, x, *layer, index, weights)
    x[3] = torch.nan
    assert torch.equal(target(fused_moe, x, *layer, index, weights)[:3], clean[:3])


@pytest.mark.parametrize("invariant", [False, True])
def test_a_token_alone_and_in_a_batch(target, layer, invariant, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    x, (index, weights) = torch.randn(300, 96).to(torch.bfloat16), routing(300, 4, 2)
    alone = target(fused_moe, x[7:8], *layer, index[7:8], weights[7:8])
    among = target(fused_moe, x, *layer, index, weights)[7:8]
    assert_near(among, alone)
    # The reference goes through torch's matmul, whose order of summation follows the batch size.
    if invariant and target.backend != "reference":
        assert torch.equal(among, alone)


def test_strided_inputs(target, layer):
    x = torch.randn(192, 10, device=target.device).to(torch.bfloat16).T[::2, ::2]
    index, weights = (tensor.to(target.device).T.contiguous().T for tensor in routing(5, 4, 2))
    assert_near(target(fused_moe, x, *layer, index, weights), moe(x, *layer, index, weights))
    assert_near(target(matmul, x, layer[0][2]), real(x) @ real(layer[0][2]).T)


def test_wrong_shapes_are_named(layer):
    x, (index, weights) = torch.randn(3, 96), routing(3, 4, 2)
    with pytest.raises(QmoeError, match=r"x of shape \[3, 96\], found \[3, 95\]"):
        matmul(x[:, 1:], layer[0][0])
    with pytest.raises(QmoeError, match=r"top_k_weights of shape \[3, 2\], found \[3, 1\]"):
        fused_moe(x, *layer, index, weights[:, :1])
    with pytest.raises(QmoeError, match=r"needs gate_up of shape \[4, 192, 80\], found \[4, 96, 40\]"):
        fused_moe(x, *layer[::-1], index, weights)
