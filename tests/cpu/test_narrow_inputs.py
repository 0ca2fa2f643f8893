"""MoE layers in bfloat16, whose projections may take int8 or bfloat16 inputs, against float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from qmoe_kernels import Activation, Nonlinearity, QuantizedTensor, fused_moe, pack, quantize
from qmoe_kernels.codes import pack_bits
from qmoe_kernels.schemes import MXFP4, WHOLE, Element, Shift, affine
from tests.cpu.weights import BF16, F16, FORMATS, NAMES, assert_rounded, mixed_layer, random_weight
from tests.kernels import oracle

pytestmark = pytest.mark.usefixtures("isa")
formats = pytest.mark.parametrize("form", FORMATS, ids=NAMES)
RELU = Activation(Nonlinearity.RELU, gated=False)


def one_expert(x, gate_up, down, **options):
    index = torch.zeros(len(x), 1, dtype=torch.int32)
    return fused_moe(x, gate_up, down, index, index + 1.0, **options)


def as_gate_up(x, weight):
    """x @ weight.T by an MoE layer's first projection, for a weight [1, N, K] with N <= K."""
    _, rows, columns = weight.shape
    both = one_expert(torch.cat([x, -x]), weight, torch.eye(columns, rows)[None], activation=RELU)
    return (both[: len(x)] - both[len(x) :])[:, :rows]


def as_down(x, weight):
    """The same by its second projection, for N >= K. The gate is 1, and up hands x on."""
    _, rows, columns = weight.shape
    gate_up = torch.cat([torch.zeros(columns, rows), torch.eye(columns, rows)])[None]
    bias = torch.tensor([[1.0] * columns + [0.0] * columns])
    options = {"gate_up_bias": bias, "activation": Activation(Nonlinearity.RELU, gated=True)}
    return one_expert(F.pad(x, (0, rows - columns)), gate_up, weight, **options)


projections = pytest.mark.parametrize("project", [as_gate_up, as_down])


def product(x, weight):
    return x.double() @ oracle.real(weight)[0].T


def whole_levels(tokens, columns):
    """Values that int8 holds exactly in groups of any length: every 16 have one of the largest size."""
    levels = torch.randint(-127, 128, (tokens, columns))
    levels[:, ::16] = 127 - 254 * torch.randint(2, levels[:, ::16].shape)
    return (levels * 2.0 ** torch.randint(-9, -3, (tokens, 1))).bfloat16()


def with_outliers(x):
    """Gives every other token outliers of a thousand medians, in columns that are multiples of 37."""
    places = torch.rand(x[::2, ::37].shape) < 0.5
    x[::2, ::37] = torch.where(places, 1000 * x.abs().median(), x[::2, ::37])
    return x


@formats
@projections
def test_values_that_int8_holds_are_multiplied_exactly(form, project):
    sizes = random.Random(str(form))
    for tokens in (1, 3, 170):
        short, long = sizes.randint(20, 150), sizes.randint(150, 400)
        rows, columns = (short, long) if project is as_gate_up else (long + 20, long)
        weight, x = random_weight(*form, (1, rows, columns)), whole_levels(tokens, columns)
        assert_rounded(project(x, weight), product(x, weight))


@pytest.mark.parametrize("scheme", ["int2-g128", "int4-g64", "int6-g32-zp", "mxfp4", "nvfp4", "fp8-block"])
@projections
def test_a_value_moves_by_at_most_half_a_step(scheme, project):
    """With one weight in each row, an output shows what became of one input."""
    weight, x = quantize(6 * torch.eye(128)[None], scheme), torch.randn(40, 128).bfloat16()
    expected, peaks = product(x, weight), x.double().abs().view(40, 2, 64).amax(-1).repeat_interleave(64, 1)
    bound = (peaks / 254 * oracle.real(weight)[0].diag() + expected.abs() * 2**-8) * 1.01
    assert ((project(x, weight) - expected).abs() <= bound).all()


@formats
def test_every_tile_gives_the_same_bits(form):
    gate_up, down = pack(random_weight(*form, (1, 192, 2200))), pack(random_weight(*form, (1, 2200, 96)))
    x = with_outliers(torch.randn(18, 2200)).bfloat16()
    whole = one_expert(x, gate_up, down)
    for tokens in range(1, 18):
        assert torch.equal(one_expert(x[-tokens:], gate_up, down), whole[-tokens:]), tokens


@formats
@projections
def test_outliers_of_a_thousand_medians_leave_their_neighbours_accurate(form, project):
    """Every 16 inputs have an outlier."""
    weight = random_weight(*form, (1, 330, 330))
    x = torch.randn(9, 330)
    x[:, 5::16] = 1000 * x.abs().median()
    x = x.bfloat16()
    # Int8 alone would round every neighbour to zero, which is an error of about 0.5% of the largest output.
    assert_rounded(project(x, weight), product(x, weight), noise=4e-4)


@pytest.mark.parametrize("scheme", ["int4-g64", "int4-g128-sym", "int3-g32-zp", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("count", [1, 6])
@projections
def test_outliers_with_zero_weights_add_little_error(scheme, count, project):
    """The hard case: they coarsen their neighbours, and add nothing."""
    x, weight = torch.randn(8, 512), torch.randn(1, 512, 512)
    for first in range(66, 66 + count):
        x[:, first::200], weight[..., first::200] = 1000 * x.abs().median(), 0
    x, weight = x.bfloat16(), quantize(weight, scheme)
    expected = product(x, weight)
    assert ((project(x, weight) - expected).norm(dim=1) < 0.012 * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    "scheme", [MXFP4, *(affine(bits, WHOLE, Shift.SYMMETRIC) for bits in (2, 3, 4, 5, 6))], ids=str
)
@projections
def test_integer_sums_do_not_overflow(scheme, project):
    codes = (torch.arange(256) % 2**scheme.bits).to(torch.uint8)[None, :, None].expand(1, 256, 256)
    grid = (1, *scheme.grid(256, 256))
    scale = torch.full(grid, 127, dtype=torch.uint8) if scheme is MXFP4 else torch.ones(grid)
    weight = QuantizedTensor(scheme, (1, 256, 256), pack_bits(codes, scheme.bits), scale)
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 256).bfloat16()
    assert_rounded(project(x, weight), product(x, weight), noise=1e-6)


@pytest.mark.parametrize("scheme", ["int4-g64", "nvfp4", "mxfp8"])
@pytest.mark.parametrize("size", [0, 2.0**-90, 2.0**90])
@projections
def test_tiny_and_huge_activations(scheme, size, project):
    weight, x = quantize(torch.randn(1, 128, 128), scheme), whole_levels(3, 128) * size
    assert_rounded(project(x, weight), product(x, weight))


@formats
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_token_alone(form, poison):
    gate_up, down = pack(random_weight(*form, (1, 40, 150))), pack(random_weight(*form, (1, 150, 20)))
    x = torch.randn(11, 150).bfloat16()
    clean = one_expert(x, gate_up, down)
    x[3, 149] = poison
    found = one_expert(x, gate_up, down)
    assert not found[3].isfinite().any()
    assert torch.equal(found[torch.arange(11) != 3], clean[torch.arange(11) != 3])


@pytest.mark.parametrize(
    ("scheme", "dtype", "allowed"),
    [("int4-g64", BF16, False), ("nvfp4", BF16, False), ("int4-g64", F16, None), ("int8-g64", BF16, None)],
)
@projections
def test_what_never_takes_int8(scheme, dtype, allowed, project):
    weight, x = quantize(torch.randn(1, 128, 128), scheme), torch.randn(5, 128).to(dtype)
    assert_rounded(project(x, pack(weight, quantize_activations=allowed)), product(x, weight))


@pytest.mark.parametrize("index", range(len(FORMATS)), ids=NAMES)
def test_a_whole_layer_with_two_formats(index):
    sizes = random.Random(index)
    hidden, intermediate = sizes.randint(100, 200), sizes.randint(100, 600)
    gate_up, down, options = mixed_layer(index, hidden, intermediate)
    # An FP8 down projection may take its inputs in bfloat16.
    noise = 4e-3 if down.scheme.element is Element.E4M3 else None
    for tokens in (1, 40):
        x = torch.randn(tokens, hidden).bfloat16()
        routing = torch.randint(-1, 4, (tokens, 4)), torch.rand(tokens, 4).bfloat16()
        expected = oracle.moe(x, gate_up, down, *routing, **options)
        oracle.assert_near(fused_moe(x, gate_up, down, *routing, **options), expected, oracle.INT8_TOLERANCE)
        weight_only = (pack(weight, quantize_activations=False) for weight in (gate_up, down))
        assert_rounded(fused_moe(x, *weight_only, *routing, **options), expected, noise)
