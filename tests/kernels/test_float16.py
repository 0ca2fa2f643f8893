"""Float16 layers whose result is in range, though what lies between their stages is not."""

import pytest
import torch

from qmoe_kernels import fused_moe, quantize
from tests.kernels.oracle import assert_near, moe, real

SIZES = {
    # Those of x, gate, up, down and the router's weights.
    "gate": (1e4, 10, 1e-6, 1e-2, 1),
    "up": (1e4, 1e-6, 10, 1e-2, 1),
    "intermediate": (250, 1, 1, 1e-2, 1),
    "result": (30, 1, 1, 1e3, 1e-3),
    "weighted input": (1e4, 1e-4, 1e-4, 1, 8),
}


def layer(case):
    size, gate, up, down, share = SIZES[case]
    gate_up = torch.randn(2, 2, 64, 64) * torch.tensor([gate, up])[:, None, None] / 8
    weights = gate_up.flatten(1, 2), torch.randn(2, 64, 64) * down / 8
    gate_up, down = (quantize(weight, "int4-g64-sym") for weight in weights)
    index = torch.tensor([[0, 1], [1, -1], [1, 0]])
    return (torch.randn(3, 64) * size).half(), gate_up, down, index, torch.full((3, 2), float(share))


@pytest.mark.parametrize("case", SIZES)
def test_separate_matmuls(target, case):
    if (target.backend, case) == ("triton", "intermediate"):
        pytest.skip("Triton holds intermediate values in float16, fused or not")
    x, gate_up, down, *routing = layer(case)
    gate, up = real(gate_up).float().chunk(2, 1)
    segments = [quantize(gate, "int4-g64-sym"), quantize(up, "int8-g64-sym")]
    options = {"weight_on_input": case == "weighted input"}
    expected = moe(x, torch.cat([real(part) for part in segments], 1), down, *routing, **options)
    assert_near(target(fused_moe, x, segments, down, *routing, **options), expected)


@pytest.mark.parametrize("case", SIZES)
def test_gradients(target, case):
    x, *rest = layer(case)
    options = {"weight_on_input": case == "weighted input"}
    exact = x.double().requires_grad_()
    found, expected = target(fused_moe, x.requires_grad_(), *rest, **options), moe(exact, *rest, **options)
    assert_near(found, expected)
    for out in (found, expected):
        out.sum().backward()
    assert_near(x.grad, exact.grad)
