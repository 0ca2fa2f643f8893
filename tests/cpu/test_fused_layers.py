"""Layers of mixed formats, the fused backward pass and coarse linear layers, against float64."""

import random

import pytest
import torch

from qmoe_kernels import CLAMPED_SWIGLU, SWIGLU, Activation, Nonlinearity, fused_moe, matmul, pack
from qmoe_kernels.cpu import library
from qmoe_layers import ExpertBank, QuantExperts
from tests.cpu.test_narrow_inputs import whole_levels
from tests.cpu.weights import BF16, F16, F32, FORMATS, NAMES, assert_rounded, mixed_layer, random_weight
from tests.kernels import oracle

pytestmark = pytest.mark.usefixtures("isa")
indices = pytest.mark.parametrize("index", range(len(FORMATS)), ids=NAMES)


def count_kernels(call):
    kernels = []
    token = library.recorder.set(kernels.append)
    try:
        return call(), len(kernels)
    finally:
        library.recorder.reset(token)


@indices
def test_gate_and_up_in_different_formats_are_one_kernel(index):
    sizes = random.Random(index)
    hidden, intermediate = sizes.randint(20, 150), sizes.randint(20, 300)
    _, down, options = mixed_layer(index, hidden, intermediate)
    parts = [random_weight(*FORMATS[index - gap], (3, intermediate, hidden)) for gap in (0, 7)]
    joined, packed = torch.cat([oracle.real(part) for part in parts], 1), ([*map(pack, parts)], pack(down))
    for dtype, tokens in [(F32, 5), (F16, 1), (F16, 40)]:
        x = torch.randn(tokens, hidden).to(dtype)
        routing = torch.randint(-1, 4, (tokens, 4)), torch.rand(tokens, 4).to(dtype)
        found, kernels = count_kernels(lambda: fused_moe(x, *packed, *routing, **options))  # noqa: B023
        assert_rounded(found, oracle.moe(x, joined, down, *routing, **options))
        assert kernels == 1


@pytest.mark.parametrize(("formats", "kernels"), [((4, 13, 18), 1), ((0, 16, 22), 1), ((5, 7, 3), 3)])
@pytest.mark.parametrize(("dtype", "tokens"), [(F32, 1), (F32, 200), (BF16, 9)])
def test_banks(formats, kernels, dtype, tokens):
    """Expert 5 is in no bank. Blocks of 48 and 112 share no slice, so those banks run one by one."""
    x, routing = (
        torch.randn(tokens, 90).to(dtype),
        (torch.randint(-1, 11, (tokens, 5)), torch.rand(tokens, 5)),
    )
    banks, expected = [], 0
    for members, index in zip([(7, 0, 3), (1, 9, 4), (2, 6, 8)], formats, strict=True):
        gate_up, down, options = mixed_layer((index + 5) % len(FORMATS), 90, 300)
        del options["weight_on_input"]
        banks.append(ExpertBank(gate_up, down, members=members, **options))
        places = sum((routing[0] == member) * (place + 1) for place, member in enumerate(members)) - 1
        expected += oracle.moe(x, gate_up, down, places, routing[1], **options)
    found, count = count_kernels(lambda: QuantExperts(banks, 10)(x, *routing))
    assert count == kernels
    if dtype == F32:
        assert_rounded(found, expected)
    else:
        oracle.assert_near(found, expected, oracle.INT8_TOLERANCE)


def gradients(layer, x, shares, grad):
    x, shares = x.clone().requires_grad_(), shares.clone().requires_grad_()
    return torch.autograd.grad(layer(x, shares), (x, shares), grad)


def check_gradients(gate_up, down, dtype, tokens, activation=SWIGLU, **options):
    x, grad = torch.randn(2, tokens, down.shape[1]).to(dtype)
    ids, shares, weights = (
        torch.randint(-1, 4, (tokens, 4)),
        torch.rand(tokens, 4),
        (pack(gate_up), pack(down)),
    )
    ids[0, 0] = 1
    exact = x.double(), shares.double(), grad.double()
    expected = gradients(lambda x, s: oracle.moe(x, gate_up, down, ids, s, activation, **options), *exact)
    found, kernels = count_kernels(
        lambda: gradients(
            lambda x, s: fused_moe(x, *weights, ids, s, activation=activation, **options), x, shares, grad
        )
    )
    assert kernels == 2
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= {F32: 1e-5, F16: 1e-3, BF16: 0.02}[dtype] * theirs.norm()


@indices
def test_the_backward_pass_is_one_kernel(index):
    sizes = random.Random(index)
    gate_up, down, options = mixed_layer(index, sizes.randint(100, 300), sizes.randint(100, 300))
    for dtype, tokens in [(F32, 1), (F32, 7), (F16, 5), (BF16, 230)]:
        check_gradients(gate_up, down, dtype, tokens, **options | {"weight_on_input": False})


@pytest.mark.parametrize(
    "activation",
    [
        *(CLAMPED_SWIGLU, Activation(alpha=2, limit=0.5, up_offset=1)),
        *(Activation(kind, gated) for kind in Nonlinearity for gated in (True, False)),
    ],
)
def test_the_slopes_of_each_activation(activation):
    gate_up = random_weight(*FORMATS[4], (3, 50 * (1 + activation.gated), 40))
    check_gradients(gate_up, random_weight(*FORMATS[4], (3, 40, 50)), F32, 20, activation=activation)


def test_gradients_of_gradients_where_the_router_reads_x():
    (gate_up, down, _), x, ids = mixed_layer(4, 40, 50), torch.randn(6, 40), torch.randint(3, (6, 2))

    def second(moe, x):
        x.requires_grad_()
        (first,) = torch.autograd.grad(
            moe(x, gate_up, down, ids, x[:, :2].sigmoid()).sum(), x, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), x)[0]

    expected = second(oracle.moe, x.double())
    assert_rounded(second(fused_moe, x), expected, noise=1e-4)


@pytest.mark.parametrize("form", FORMATS, ids=NAMES)
def test_a_coarse_matmul(form):
    weight = random_weight(*form, (70, 330))
    exact, x = whole_levels(9, 330), torch.randn(9, 330).bfloat16()
    assert_rounded(matmul(exact, weight, coarse=True), exact.double() @ oracle.real(weight).T)
    oracle.assert_near(
        matmul(x, weight, coarse=True), x.double() @ oracle.real(weight).T, oracle.INT8_TOLERANCE
    )
    assert torch.equal(matmul(x, pack(weight, quantize_activations=False), coarse=True), matmul(x, weight))
