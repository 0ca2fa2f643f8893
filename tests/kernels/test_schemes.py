"""Every back end against float64, on every scheme."""

import pytest
import torch
import torch.nn.functional as F

from qmoe_kernels import (
    SCHEMES,
    Activation,
    QmoeError,
    embedding,
    fused_moe,
    grouped_matmul,
    matmul,
    quantize,
)
from tests.kernels.oracle import assert_near, moe, real, routing

EVERY = [*SCHEMES, "float"]


def uneven(*shape):
    """Rows and groups of different sizes, so that a scale taken from the wrong block shows."""
    rows = 2 ** torch.randint(-2, 2, (*shape[:-1], 1)).float()
    groups = 2 ** torch.randint(-2, 2, (shape[-1] // 16 + 1,)).float().repeat_interleave(16)[: shape[-1]]
    return torch.randn(shape) * rows * groups / shape[-1] ** 0.5


@pytest.mark.parametrize("scheme", EVERY)
def test_every_op(target, scheme):
    dtype = torch.float16 if "g32" in scheme else torch.bfloat16
    gate_up, down = (
        quantize(uneven(2, 48, 160).to(dtype), scheme),
        quantize(uneven(2, 160, 24).to(dtype), scheme),
    )
    x, bias = torch.randn(5, 160).to(dtype), torch.randn(2, 48).to(dtype)
    products = real(x) @ real(gate_up).mT + real(bias)[:, None]

    assert_near(target(matmul, x, gate_up[1], bias[1]), products[1])
    found = target(grouped_matmul, x, gate_up, torch.tensor([0, 2, 5]), torch.tensor([1, 0]), bias)
    assert_near(found, torch.cat([products[1, :2], products[0, 2:]]))
    index, weights = routing(5, 2, 2)
    assert_near(target(fused_moe, x, gate_up, down, index, weights), moe(x, gate_up, down, index, weights))
    ids = torch.tensor([47, 0, 17])
    assert_near(target(embedding, ids, gate_up[0], torch.float32), real(gate_up[0])[ids])


@pytest.mark.parametrize("scheme", EVERY)
def test_packing_loses_nothing(target, scheme):
    weight = quantize(uneven(2, 33, 200).bfloat16(), scheme)
    restored = target.pack(weight).unpack().to("cpu")
    assert (restored.scheme, restored.shape) == (weight.scheme, weight.shape)
    torch.testing.assert_close(restored.tensors(), weight.tensors(), rtol=0, atol=0)


@pytest.mark.parametrize("scheme", ["int4-g64", "int8-g32-zp", "fp8-block", "nvfp4", "mxfp4", "float"])
def test_float32_activations_get_float32_results(target, scheme):
    weight, x = quantize(uneven(40, 272), scheme), torch.randn(3, 272)
    assert_near(target(matmul, x, weight), real(x) @ real(weight).T)


ACTIVATIONS = {
    "gelu": (Activation("gelu"), lambda p: F.gelu(p[:32]) * p[32:]),
    "gelu_tanh": (Activation("gelu_tanh"), lambda p: F.gelu(p[:32], approximate="tanh") * p[32:]),
    "relu": (Activation("relu"), lambda p: p[:32].relu() * p[32:]),
    "ungated_relu2": (Activation("relu2", gated=False), lambda p: p.relu() ** 2),
    "limit_after": (
        Activation(limit=0.7, limit_after=True),
        lambda p: F.silu(p[:32]).clamp(max=0.7) * p[32:].clamp(-0.7, 0.7),
    ),
    "caps": (
        Activation(gate_cap=1.5, up_cap=2.5),
        lambda p: 1.5 * (p[:32] / 1.5).tanh() * p[:32].sigmoid() * 2.5 * (p[32:] / 2.5).tanh(),
    ),
}


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_expert_families(target, name, weight_on_input):
    activation, formula = ACTIVATIONS[name]
    rows = 64 if activation.gated else 32
    gate_up, down = quantize(uneven(3, rows, 64), "mxfp4"), quantize(uneven(3, 64, 32), "int6-g32")
    extras = {
        "gate_up_bias": torch.randn(3, rows),
        "down_bias": torch.randn(3, 64),
        "weight_on_input": weight_on_input,
    }
    x, (index, weights) = torch.randn(6, 64), routing(6, 3, 2)
    found = target(fused_moe, x, gate_up, down, index, weights, activation=activation, **extras)
    assert_near(found, moe(x, gate_up, down, index, weights, formula, **extras))


def test_gate_and_up_in_different_schemes(target):
    gate, up, down = (
        quantize(uneven(3, 32, 64), "nvfp4"),
        quantize(uneven(3, 32, 64), "int3-g32"),
        uneven(3, 64, 32),
    )
    x, (index, weights), bias = torch.randn(6, 64), routing(6, 3, 2), torch.randn(3, 64)
    index[0, 0], index[1, 1] = -1, 3
    found = target(fused_moe, x, [gate, up], quantize(down, "float"), index, weights, gate_up_bias=bias)
    assert_near(found, moe(x, torch.cat([real(gate), real(up)], 1), down, index, weights, gate_up_bias=bias))


def test_caps_keep_small_values_exact_and_nan(target):
    sizes = torch.cat([torch.logspace(-6, 4, 14), torch.tensor([1.19, 1.21, 7.4, 7.6])])
    x = torch.cat([sizes, -sizes[sizes < 20], torch.tensor([torch.nan])])[:, None]
    index, activation = torch.zeros(len(x), 1, dtype=torch.int32), Activation(gate_cap=4, up_cap=25)
    gate_up, down = quantize(torch.ones(1, 2, 1), "float"), quantize(torch.ones(1, 1, 1), "float")
    found = target(fused_moe, x, gate_up, down, index, index + 1.0, activation=activation)
    expected = 4 * (real(x) / 4).tanh() * real(x).sigmoid() * 25 * (real(x) / 25).tanh()
    torch.testing.assert_close(found.double(), expected, rtol=2e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("settings", [{"gate_cap": 0}, {"up_cap": -1}, {"function": "gelu", "gate_cap": 4}])
def test_a_cap_that_means_nothing_is_refused(settings):
    with pytest.raises(QmoeError, match="cap"):
        Activation(**settings)
