"""Inputs of very different sizes, which the weights make up for, against float64 on the same weights."""

import pytest
import torch
import torch.nn.functional as F

from qmoe_kernels import fused_moe, grouped_matmul, matmul, pack, quantize
from qmoe_kernels.shards import stack
from tests.cpu.weights import BF16, F16, F32, FORMATS, NAMES, assert_rounded, random_weight
from tests.kernels.oracle import real

pytestmark = pytest.mark.usefixtures("isa")
HIDDEN, INTERMEDIATE, TOKENS = 1100, 200, 12
schemes = pytest.mark.parametrize(
    "scheme", ["int2-g32", "int4-g64", "int4-g128-sym", "int8-g128-zp", "mxfp4", "nvfp4"]
)


def spaced(size, every):
    return lambda width: torch.where(torch.arange(width) % every == 5 % every, float(size), 1.0)


GAINS = {
    "lognormal": lambda width: torch.randn(width).exp(),
    "wide lognormal": lambda width: (4 * torch.randn(width)).exp(),
    "every second 8 times": spaced(8, 2),
    "every second 50 times": spaced(50, 2),
    "a few 12 times": spaced(12, 40),
    "a few tiny": spaced(1e-2, 60),
    "a few massive": spaced(1e5, 90),
    "a few beyond float32's digits": spaced(1e12, 7),
    "most massive": lambda width: 1e9 * spaced(1e-9, 20)(width),
    "a ramp": lambda width: 2.0 ** (torch.arange(width) % 24),
}
gains = pytest.mark.parametrize("gain", GAINS.values(), ids=GAINS)


def making_up_for(gain, rows):
    return torch.randn(rows, len(gain)) / len(gain) ** 0.5 / gain


def assert_within(found, expected, bound):
    """Row by row."""
    assert ((found - expected).norm(dim=1) <= bound * expected.norm(dim=1)).all()


def beside_a_plain_expert(weight, scheme):
    return stack([quantize(part.bfloat16(), scheme) for part in (torch.randn_like(weight) / 32, weight)])


@schemes
@gains
@pytest.mark.parametrize("where", ["input", "gate alone", "intermediate", "both"])
def test_an_expert(scheme, gain, where):
    outer = torch.ones(HIDDEN) if where == "intermediate" else gain(HIDDEN)
    inner = gain(INTERMEDIATE) if where in ("intermediate", "both") else torch.ones(INTERMEDIATE)
    gate = making_up_for(outer, INTERMEDIATE)
    up = making_up_for(outer**0 if where == "gate alone" else outer, INTERMEDIATE) * inner[:, None]
    weights = torch.cat([gate, up]), making_up_for(inner, HIDDEN)
    x = (torch.randn(TOKENS, HIDDEN) * outer).bfloat16()
    gate_up, down = (beside_a_plain_expert(weight, scheme) for weight in weights)
    # Tokens also go to the plain expert, with a share of zero, so their rounding has to suit both.
    index, shares = torch.tensor([[0, -1, 1]] * TOKENS), torch.tensor([[0.0, 0.0, 1.0]] * TOKENS)
    gate, up = (x.double() @ real(gate_up)[1].T).chunk(2, 1)
    found, expected = fused_moe(x, gate_up, down, index, shares), (F.silu(gate) * up) @ real(down)[1].T
    # Where down's levels are too coarse to make up for a gain, a token's output hangs on one intermediate
    # value, which chance may put near zero. So those tokens are taken together.
    rows = 1 if where in ("intermediate", "both") else TOKENS
    assert_within(found.view(rows, -1), expected.view(rows, -1), 0.03)


@schemes
@gains
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_dense_and_grouped_matmuls(scheme, gain, dtype):
    sizes = gain(HIDDEN)
    weights = beside_a_plain_expert(making_up_for(sizes, 70), scheme)
    x = (torch.randn(TOKENS, HIDDEN) * sizes).to(dtype)
    expected, bound = x.double() @ real(weights)[1].T, 4e-3 if dtype is BF16 else 1e-4
    assert_within(matmul(x, pack(weights)[1]), expected, bound)
    assert_within(grouped_matmul(x, weights, torch.tensor([0, 0, TOKENS])), expected, bound)


@pytest.mark.parametrize("scheme", ["int4-g32-sym", "int8-g128-zp", "mxfp4", "nvfp4", "fp8-block"])
@pytest.mark.parametrize(("dtype", "size"), [(F16, 6e4), (BF16, 1e5), (BF16, 1e30), (F32, 1e30)])
def test_a_massive_input_leaves_the_outputs_that_it_does_not_feed(scheme, dtype, size):
    x, weight = torch.randn(3, 300), torch.randn(64, 300) / 64
    x[:, [7, 9, 290]], weight[1::2, [7, 9, 290]] = size, 0
    x, weight = x.to(dtype), quantize(weight, scheme)
    assert_rounded(matmul(x, weight)[:, 1::2], x.double() @ real(weight)[1::2].T)


@pytest.mark.parametrize("form", FORMATS, ids=NAMES)
def test_unrounded_groups_in_every_format(form):
    weight, x = random_weight(*form, (45, 333)), torch.randn(5, 333)
    x[:4, torch.arange(333) % 11 > 0] *= 1e-5
    assert_rounded(matmul(x, weight), x.double() @ real(weight).T)


@schemes
@pytest.mark.parametrize("allowed", [None, False])
def test_a_token_s_bits_depend_on_neither_batch_nor_threads(scheme, allowed, set_threads):
    outer, inner = (2 * torch.randn(HIDDEN)).exp(), (3 * torch.randn(600)).exp()
    gate_up = torch.stack([making_up_for(outer**power, 1200) for power in (0, 0.5, 1)])
    gate_up[:, 600:] *= inner[:, None]
    down = torch.stack([making_up_for(inner**power, HIDDEN) for power in (1, 0, 1)])
    weights = [pack(quantize(weight, scheme), quantize_activations=allowed) for weight in (gate_up, down)]
    x = torch.randn(20, HIDDEN) * outer
    x[::3, ::200] = 1e8
    x, index, shares = x.bfloat16(), torch.randint(-1, 3, (20, 2)), torch.rand(20, 2)
    set_threads(1)
    whole = fused_moe(x, *weights, index, shares)
    set_threads(3)
    for tokens in (slice(0, 1), slice(1, 3), slice(5, 20)):
        assert torch.equal(fused_moe(x[tokens], *weights, index[tokens], shares[tokens]), whole[tokens])
