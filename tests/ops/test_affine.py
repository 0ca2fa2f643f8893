"""Affine weights against real MLX, and against float64 where its fixtures are too small."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from qmoe_kernels import (
    QmoeError,
    QuantizedTensor,
    dequantize,
    gather_matmul,
    get_scheme,
    matmul,
    quantize,
    quantize_affine,
)
from qmoe_kernels.shards import from_grouped_columns, stack
from tests.kernels.oracle import assert_near, real

MLX = load_file(Path(__file__).parent / "fixtures/mlx.safetensors")
NAMES = sorted({name.partition(".")[0] for name in MLX if "." in name})


def stored(name):
    codes, scale, offset = (MLX[f"{name}.{field}"] for field in ("codes", "scale", "offset"))
    return QuantizedTensor(get_scheme(name), (2, 12, 128), codes.view(torch.uint8), scale, offset=offset)


@pytest.mark.parametrize("name", NAMES)
def test_quantizing_gives_mlxs_bits(device, name):
    expected = stored(name)
    found = quantize_affine(MLX["weight"].to(device, expected.scale_dtype), name).to("cpu")
    torch.testing.assert_close(found.tensors(), expected.tensors(), rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_products_are_mlxs(device, name):
    w = stored(name).to(device)
    x, y, left, right = (MLX[field].to(device) for field in ("x", "y", "left", "right"))
    found = {
        "dequantized": dequantize(w)[0, :4],
        "batched": matmul(x, w),
        "batched_untransposed": matmul(y, w, transpose=False)[2],
        "gathered": gather_matmul(x, w, left, right),
        "gathered_untransposed": gather_matmul(y, w, left, right, transpose=False)[:, 1:, :1],
    }
    for field, values in found.items():
        assert_near(values, MLX[f"{name}.{field}"])


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_quantizing_to_given_scales(device, bits):
    codes = torch.randint(-3, 2**bits + 3, (5, 75))
    scale, offset = torch.tensor([0.5, -0.25, 0.0]).repeat(5, 1), torch.randint(-4, 4, (5, 3)).float()
    steps, starts = (part.repeat_interleave(32, 1)[:, :75] for part in (scale, offset))
    weight = (codes + torch.rand(5, 75) * 0.8 - 0.4) * steps + starts
    found = quantize_affine(weight.to(device), f"int{bits}-g32", scale.to(device), offset.to(device))
    assert torch.equal(real(found), (codes.clamp(0, 2**bits - 1) * steps + starts).double())


def test_a_partial_group_keeps_its_own_extremes(device):
    weight = torch.rand(3, 75) + 2
    found = quantize_affine(weight.to(device), "int5-g32").to("cpu")
    torch.testing.assert_close(found.tensors(), quantize(weight, "int5-g32").tensors(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", ["int4-g64", "int3-g32-zp", "nvfp4", "mxfp4", "fp8-block", "float"])
def test_untransposed(device, scheme, dtype):
    w = quantize((torch.randn(72, 144) * torch.rand(72, 1)).to(dtype), scheme).to(device)
    x, bias = torch.randn(3, 72, dtype=dtype, device=device), torch.randn(144, dtype=dtype, device=device)
    assert_near(matmul(x, w, bias, transpose=False), real(x) @ real(w) + real(bias))


@pytest.mark.parametrize("transpose", [True, False])
def test_one_vector_against_a_long_axis(device, transpose):
    """On a GPU, K is split."""
    w = quantize(torch.randn((24, 1600) if transpose else (1100, 32)).bfloat16(), "int4-g32").to(device)
    matrix = real(w).T if transpose else real(w)
    x, bias = torch.randn(len(matrix), device=device).bfloat16(), torch.randn(matrix.shape[1], device=device)
    assert_near(matmul(x, w, bias, transpose=transpose), real(x) @ matrix + real(bias))


def test_batches_broadcast(device):
    w = quantize(torch.randn(2, 1, 20, 64), "int4-g32").to(device)
    for shape in ((3, 18, 64), (64,), (0, 64)):
        x = torch.randn(shape, device=device)
        assert_near(matmul(x, w), real(x) @ real(w).mT)


def test_gather_with_act_order_and_absent_entries(device):
    source = quantize(torch.randn(8, 64), "int8-g32")
    grids = {"scale": source.scale, "offset": source.offset}
    w = stack(
        [from_grouped_columns(source.scheme, source.codes, torch.randperm(64) // 32, **grids) for _ in "ab"]
    )
    x, left, right = torch.randn(2, 3, 64), torch.tensor([1, -1, 0, 1]), torch.tensor([0, 0, -1, 1])
    found = gather_matmul(x.to(device), w.to(device), left.to(device), right.to(device))
    assert_near(found, real(x)[left] @ real(w)[right].mT * torch.tensor([1, 0, 0, 1])[:, None, None])
    assert_near(dequantize(w.to(device)), real(w))
    with pytest.raises(QmoeError, match="reorders its inputs"):
        matmul(torch.randn(3, 8, device=device), w[0].to(device), transpose=False)


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("lead", [(), (2,)])
def test_gradients(device, lead, transpose):
    w = quantize(torch.randn(*lead, 32, 64), "int4-g32").to(device)
    matrix = real(w).mT if transpose else real(w)
    x = torch.randn(3, matrix.shape[-2], device=device, requires_grad=True)
    grad = torch.randn(*lead, 3, matrix.shape[-1], device=device)
    matmul(x, w, transpose=transpose).backward(grad)
    assert_near(x.grad, (real(grad) @ matrix.mT).reshape(-1, *x.shape).sum(0))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda w: matmul(torch.ones(3, 1, 64), w), "do not broadcast"),
        (lambda w: matmul(torch.ones(1, 64), w, transpose=False), r"x of shape \[1, 8\]"),
        (lambda w: matmul(torch.ones(1, 64), w, torch.ones(8)), "a bias needs"),
        (lambda w: gather_matmul(torch.ones(1, 64), w, torch.tensor([0.0])), "lhs_indices of dtype"),
        (lambda w: gather_matmul(torch.ones(1, 64), w, torch.tensor([1])), "left index 1"),
        (lambda w: gather_matmul(torch.ones(1, 64), w, None, torch.tensor([3])), "out of range"),
        (lambda w: quantize_affine(torch.ones(8, 64), "nvfp4"), "not nvfp4"),
        (lambda w: quantize_affine(torch.ones(8, 64), "int4-g32", w.scale[0]), "both"),
        (lambda w: quantize_affine(torch.ones(8, 64), "int4-g64", w.scale[0], w.offset[0]), "scale of shape"),
        (lambda w: quantize_affine(torch.full((8, 64), torch.nan), "int4-g32"), "NaN"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(QmoeError, match=cause):
        call(quantize(torch.randn(2, 8, 64), "int4-g32"))
