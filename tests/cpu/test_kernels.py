"""The C++ kernels on each instruction set, against float64. test_builds.py runs these on other builds too."""

import math
import random

import pytest
import torch

from qmoe_kernels import (
    CLAMPED_SWIGLU,
    Activation,
    Nonlinearity,
    QmoeError,
    QuantizedTensor,
    embedding,
    fused_moe,
    grouped_matmul,
    matmul,
    pack,
    quantize,
)
from qmoe_kernels.schemes import FP8_CHANNEL, NVFP4, WHOLE, Shift, affine
from tests.cpu.weights import BF16, F16, F32, FORMATS, NAMES, assert_rounded, mixed_layer, random_weight
from tests.kernels import oracle

pytestmark = pytest.mark.usefixtures("isa")
formats = pytest.mark.parametrize("form", FORMATS, ids=NAMES)


@formats
@pytest.mark.parametrize("shape", [(1, 1), (2, 17, 47), (2, 1, 33, 400)], ids=str)
def test_unpack_inverts_pack(form, shape):
    weight = random_weight(*form, shape)
    back = pack(weight).unpack()
    assert back.tensors().keys() == weight.tensors().keys()
    for name, tensor in weight.tensors().items():
        assert torch.equal(back.tensors()[name], tensor), name


@formats
@pytest.mark.parametrize("shape", [(0, 5, 32), (3, 0, 32), (5, 0)], ids=str)
def test_empty_weights(form, shape):
    assert pack(random_weight(*form, shape)).unpack().dequantize().shape == shape


@formats
def test_embedding_is_exact(form):
    weight = random_weight(*form, (37, 203))
    ids = torch.randperm(37)
    for dtype in (F32, BF16, F16):
        assert torch.equal(embedding(ids, pack(weight), dtype), weight.dequantize(dtype)[ids])


@formats
def test_matmul_on_ragged_shapes(form):
    sizes = random.Random(str(form))
    for dtype, tokens in [(F32, 1), (F32, 160), (BF16, 1), (BF16, 165), (F16, 2), (F16, 11)]:
        rows, columns = sizes.randint(8, 70), sizes.randint(20, 700)
        weight = random_weight(*form, (rows, columns))
        x, bias = torch.randn(tokens, columns).to(dtype), torch.randn(rows).to(sizes.choice([F32, BF16, F16]))
        assert_rounded(matmul(x, weight, bias), x.double() @ oracle.real(weight).T + bias.double())


@formats
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_every_tile_gives_the_same_bits(form, dtype):
    weight, x = random_weight(*form, (20, 1200)), torch.randn(18, 1200).to(dtype)
    whole = matmul(x, weight)
    assert_rounded(whole, x.double() @ oracle.real(weight).T)
    for tokens in range(1, 18):
        assert torch.equal(matmul(x[-tokens:], weight), whole[-tokens:]), tokens


@pytest.mark.parametrize("index", range(len(FORMATS)), ids=NAMES)
def test_moe_with_two_formats(index):
    sizes = random.Random(index)
    hidden, intermediate = sizes.randint(20, 150), sizes.randint(20, 300)
    gate_up, down, options = mixed_layer(index, hidden, intermediate)
    for dtype, tokens in [(F32, 5), (F16, 1), (F16, 40)]:
        x = torch.randn(tokens, hidden).to(dtype)
        routing = torch.randint(-1, 4, (tokens, 4)), torch.rand(tokens, 4).to(dtype)
        expected = oracle.moe(x, gate_up, down, *routing, **options)
        assert_rounded(fused_moe(x, gate_up, down, *routing, **options), expected)


def test_a_moe_token_has_the_same_bits_in_any_batch_and_on_any_threads(set_threads):
    gate_up, down = (
        pack(random_weight(NVFP4, F32, (4, 600, 96))),
        pack(random_weight(*FORMATS[4], (4, 96, 300))),
    )
    x, (index, shares) = torch.randn(250, 96).bfloat16(), oracle.routing(250, 4, 3)
    whole = fused_moe(x, gate_up, down, index, shares)
    for threads, count in [(1, 250), (3, 250), (2, 10), (5, 1), (3, 4), (40, 2)]:
        set_threads(threads)
        rows = slice(-count, None)
        assert torch.equal(fused_moe(x[rows], gate_up, down, index[rows], shares[rows]), whole[rows])


@pytest.mark.parametrize(
    "activation",
    [CLAMPED_SWIGLU, *(Activation(kind, gated) for kind in Nonlinearity for gated in (True, False))],
)
def test_activations_over_their_whole_range(activation):
    points = torch.cat(
        [torch.linspace(-12, 12, 193), torch.tensor([-1e4, -200, -88, 88, 200, 1e4, math.nan])]
    )
    gate_up = torch.ones(1, 1 + activation.gated, 1)
    index = torch.zeros(len(points), 1, dtype=torch.int32)
    found = fused_moe(
        points[:, None], gate_up, torch.ones(1, 1, 1), index, index + 1.0, activation=activation
    )
    expected = activation(points.double()[:, None].expand(-1, 1 + activation.gated))
    torch.testing.assert_close(found.double(), expected, rtol=2e-6, atol=2e-6, equal_nan=True)


def test_grouped_matmul_leaves_gaps_zero():
    weight, bias, x = random_weight(*FORMATS[5], (3, 35, 100)), torch.randn(3, 35), torch.randn(90, 100)
    offsets, ids = (
        torch.tensor([2, 5, 5, 9, 80, 83, 88]),
        torch.tensor([2, 0, -1, 1, 3, 2], dtype=torch.int32),
    )
    expected = torch.zeros(90, 35, dtype=torch.float64)
    for rows, expert in [(slice(2, 5), 2), (slice(9, 80), 1), (slice(83, 88), 2)]:
        expected[rows] = x[rows].double() @ oracle.real(weight)[expert].T + bias[expert]
    assert_rounded(grouped_matmul(x, weight, offsets, ids, bias), expected)


@pytest.mark.parametrize("scheme", ["int4-g64", "int4-g128-zp", "int8-g128-sym", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("ignored", [False, True], ids=["weighted", "ignored"])
def test_outliers_of_a_thousand_medians_stay_accurate(scheme, ignored):
    """The hard case is an outlier whose weight is zero: it coarsens its neighbours and adds nothing."""
    x, weight = torch.randn(8, 2048), torch.randn(64, 2048)
    x[:, 5::700] = 1000 * x.abs().median() * (1 + torch.rand(8, 3) / 10)
    if ignored:
        weight[:, 5::700] = 0
    x, weight = x.half(), quantize(weight / 45, scheme)
    expected = x.double() @ oracle.real(weight).T
    error = (matmul(x, weight) - expected).norm() / expected.norm()
    assert error < (2**-7 if ignored else 2**-11)


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("bits", [4, 8])
def test_integer_sums_do_not_overflow(dtype, bits):
    codes = torch.full((1, 128 * bits), 255, dtype=torch.uint8)
    weight = QuantizedTensor(
        affine(bits, WHOLE), (1, 1024), codes, torch.ones(1, 1), offset=torch.zeros(1, 1)
    )
    below_two = 2 - torch.finfo(dtype).eps
    for x in (
        torch.tensor([[below_two], [-below_two], [1.004], [-1.004]], dtype=dtype).expand(4, 1024).split(1)
    ):
        assert_rounded(matmul(x, weight), x[:, :1].double() * 1024 * (2**bits - 1), noise=1e-6)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_tiny_and_huge_activations(size):
    weight, x = random_weight(*FORMATS[4], (20, 128)), (torch.randn(3, 128) * size).bfloat16()
    assert_rounded(matmul(x, weight), x.double() @ oracle.real(weight).T)


@formats
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_row_alone(form, poison):
    weight, x = pack(random_weight(*form, (20, 150))), torch.randn(7, 150).bfloat16()
    clean = matmul(x, weight)
    x[3, 149] = poison
    found = matmul(x, weight)
    assert not found[3].isfinite().any()
    assert torch.equal(found[torch.arange(7) != 3], clean[torch.arange(7) != 3])


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_half_precision_value_converts_both_ways(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(512, 128)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(embedding(torch.arange(512), values), values.float(), **exact)
    ties = (values.float() + values.float().roll(1, 1)) / 2
    for wide in (ties, ties * 1.0001, ties * 2):
        torch.testing.assert_close(embedding(torch.arange(512), wide, dtype), wide.to(dtype), **exact)


@pytest.mark.parametrize("bad", [-2, 4, 2**32, -(2**63)])
def test_ids_out_of_range_are_errors(bad):
    weight, x, ids = random_weight(*FORMATS[4], (3, 64, 64)), torch.randn(2, 64), torch.tensor([0, bad])
    down = random_weight(*FORMATS[4], (3, 64, 32))
    with pytest.raises(QmoeError, match=f"expert id {bad} is out of range for 3"):
        fused_moe(x, weight, down, ids[:, None], torch.ones(2, 1))
    with pytest.raises(QmoeError, match=f"expert id {bad} is out of range for 3"):
        grouped_matmul(x, weight, torch.tensor([0, 1, 2]), ids)
    with pytest.raises(QmoeError, match=f"token id {bad} is out of range for 3"):
        embedding(ids, random_weight(*FORMATS[4], (3, 64)))


@pytest.mark.parametrize("offsets", [[-1, 1, 2], [0, 2, 1], [0, 1, 3], [2**40, 2**40, 2**40]])
def test_offsets_out_of_range_are_errors(offsets):
    with pytest.raises(QmoeError, match="out of order or out of range for 2 rows"):
        grouped_matmul(torch.randn(2, 64), random_weight(*FORMATS[4], (2, 8, 64)), torch.tensor(offsets))


@pytest.mark.parametrize(("scheme", "field"), [(FP8_CHANNEL, "codes"), (NVFP4, "scale")])
@pytest.mark.parametrize(("place", "byte"), [(0, 0x7F), (-1, 0xFF)])
def test_nan_bytes_are_refused(scheme, field, place, byte):
    weight = random_weight(scheme, F32, (33, 49))
    getattr(weight, field).view(-1)[place] = byte
    with pytest.raises(QmoeError, match="hold NaN"):
        pack(weight)


@pytest.mark.parametrize("shift", [Shift.SYMMETRIC, Shift.ZERO_POINT, Shift.OFFSET])
def test_a_row_of_zeros_gives_zeros(shift):
    weight = random_weight(affine(4, 32, shift), BF16, (20, 96))
    assert not matmul(torch.zeros(2, 96, dtype=BF16), weight).any()
