"""Products that sum over a weight's rows, whole-weight decoding, and two coded operands, against float64."""

import math
import random

import pytest
import torch

from qmoe_kernels import (
    QmoeError,
    batched_matmul,
    block_scaled_matmul,
    dequantize,
    gather_matmul,
    matmul,
    pack,
    quantize,
    quantize_activations,
)
from qmoe_kernels.schemes import FP8_BLOCK, fp8_block, get_scheme
from tests.cpu.weights import BF16, F16, F32, FORMATS, NAMES, assert_rounded, random_weight
from tests.kernels import oracle

pytestmark = pytest.mark.usefixtures("isa")
formats = pytest.mark.parametrize("form", FORMATS, ids=NAMES)


@formats
def test_dequantize_is_exact(form):
    weight = random_weight(*form, (2, 37, 603))
    for dtype in (F32, BF16, F16):
        assert torch.equal(dequantize(pack(weight), dtype), weight.dequantize(dtype))


@formats
def test_ragged_shapes(form):
    sizes = random.Random(str(form))
    for dtype, tokens in [(F32, 1), (F32, 9), (BF16, 1), (BF16, 165), (F16, 2), (F16, 29)]:
        rows, columns = sizes.randint(8, 300), sizes.randint(20, 1300 if tokens < 9 else 400)
        weight, x = random_weight(*form, (rows, columns)), torch.randn(tokens, rows).to(dtype)
        assert_rounded(matmul(x, weight, transpose=False), x.double() @ oracle.real(weight))


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8"])
def test_fp8_without_row_scales(scheme):
    weight = quantize(torch.randn(300, 200) * torch.randn(300, 1).exp(), scheme)
    x = torch.randn(30, 300).bfloat16()
    assert_rounded(matmul(x, weight, transpose=False), x.double() @ oracle.real(weight), noise=1e-5)


@formats
def test_each_group_takes_its_own_expert(form):
    weight, x = random_weight(*form, (3, 45, 70)), torch.randn(4, 3, 45).bfloat16()
    experts = torch.tensor([2, -1, 0, 2])
    expected = x.double() @ oracle.real(weight)[experts] * (experts >= 0)[:, None, None]
    assert_rounded(gather_matmul(x, weight, torch.arange(4), experts, transpose=False), expected)


@pytest.mark.parametrize("scheme", ["int4-g64", "int8-g128-zp", "mxfp4", "nvfp4", "fp8-block"])
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_a_massive_input_whose_row_is_zero_leaves_the_others_accurate(scheme, tokens, size):
    values, x = torch.randn(200, 128), torch.randn(tokens, 200) * size
    values[7], x[:, 7] = 0, 1e6 * size
    weight, x = quantize(values, scheme), x.bfloat16()
    assert_rounded(matmul(x, weight, transpose=False), x.double() @ oracle.real(weight))


@formats
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_row_alone(form, poison):
    weight, x = pack(random_weight(*form, (150, 20))), torch.randn(7, 150).bfloat16()
    clean = matmul(x, weight, transpose=False)
    x[3, 149] = poison
    found = matmul(x, weight, transpose=False)
    assert not found[3].isfinite().any()
    assert torch.equal(found[torch.arange(7) != 3], clean[torch.arange(7) != 3])


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize(
    ("tokens", "rows", "width"), [(1, 5, 34), (1, 300, 1190), (3, 150, 1184), (170, 40, 150)]
)
def test_block_scaled_operands(scheme, tokens, rows, width):
    a, b = (quantize_activations(torch.randn(size, width), scheme) for size in (tokens, rows))
    left, right = (
        oracle.real(x._replace(row_scale=None).as_tensor(get_scheme(scheme), width)) for x in (a, b)
    )
    factors = torch.rand(tokens) + 1
    found = block_scaled_matmul(
        a.codes, b.codes, a.scales, b.scales, scheme, tensor_scale=factors, out_dtype=F32
    )
    assert_rounded(found, left @ right.T * factors[:, None])


@pytest.mark.parametrize("tokens", [1, 7])
def test_batches_of_fp8_operands(tokens):
    a = quantize(torch.randn(3, tokens, 300), fp8_block(1, 128))
    b = quantize(torch.randn(3, 150, 300) * torch.logspace(-2, 2, 150)[:, None], FP8_BLOCK)
    assert_rounded(batched_matmul(a, b, out_dtype=F32), oracle.real(a) @ oracle.real(b).mT)


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_groups_of_activations_get_the_nearest_fp8_codes(dtype):
    x = (torch.randn(5, 300) * torch.logspace(-4, 4, 300).flip(0)).to(dtype)
    x[1, :128], x[2, 299], x[3, 130] = 0, math.nan, math.inf
    codes, scales, _ = quantize_activations(x, "fp8-block")
    groups = torch.nn.functional.pad(x.float(), (0, 84)).view(5, 3, 128)
    expected = (groups.abs().amax(-1) / 448).clamp(min=2.0**-126)
    torch.testing.assert_close(scales, expected, rtol=0, atol=0, equal_nan=True)
    nearest = (groups / expected[..., None]).to(torch.float8_e4m3fn).view(torch.uint8).flatten(1)[:, :300]
    finite = expected.isfinite().repeat_interleave(128, 1)[:, :300]
    assert torch.equal(codes[finite], nearest[finite])


@pytest.mark.parametrize("column", [0, 127, 149])
@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_nan_is_refused_in_the_right_operand_of_one_row(column, code):
    a, b = (quantize_activations(torch.randn(rows, 150), "mxfp8") for rows in (1, 40))
    b.codes[37, column] = code
    with pytest.raises(QmoeError, match="codes hold NaN"):
        block_scaled_matmul(a.codes, b.codes, a.scales, b.scales, "mxfp8")


@pytest.mark.parametrize(("scheme", "field"), [("mxfp8", "codes"), ("nvfp4", "scales")])
def test_nan_spoils_a_row_of_the_left_operand_and_is_refused_in_the_right(scheme, field):
    a, b = (quantize_activations(torch.randn(3, 64), scheme) for _ in range(2))
    getattr(a, field).view(-1)[0] = 0x7F
    found = block_scaled_matmul(a.codes, b.codes, a.scales, b.scales, scheme)
    assert found[0].isnan().all() and found[1:].isfinite().all()
    with pytest.raises(QmoeError, match=f"{field} hold NaN"):
        block_scaled_matmul(b.codes, a.codes, b.scales, a.scales, scheme)
