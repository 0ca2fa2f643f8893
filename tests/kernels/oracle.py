"""Expected values in float64, written without the code under test."""

import torch
import torch.nn.functional as F

from qmoe_kernels import QuantizedTensor

# The largest error of any element, as a share of its row's largest value.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1.2e-2, torch.bfloat16: 2e-2}
# Rounding normal values to int8 in groups of 64 moves them by 0.6% of their spread. Over gate, up and the
# longer tails of their product that comes to 1.4%, and the worst element is near 2% of the row's largest.
INT8_TOLERANCE = 3.5e-2


def assert_near(found, expected, tolerance=None):
    assert found.shape == expected.shape
    expected = expected.detach().double().cpu()
    bound = (tolerance or TOLERANCE[found.dtype]) * expected.abs().amax(-1, keepdim=True)
    error = (found.detach().double().cpu() - expected).abs()
    assert (error <= bound).all(), f"the error is {(error / bound).nan_to_num(0).max():.3g} times the bound"


def real(weight):
    return (
        weight.dequantize(torch.float64) if isinstance(weight, QuantizedTensor) else weight.double()
    ).cpu()


def swiglu(projected):
    gate, up = projected.chunk(2)
    return F.silu(gate) * up


def routing(tokens, experts, top_k):
    weights, index = torch.rand(tokens, experts).topk(top_k)
    return index, weights


def moe(
    x, gate_up, down, index, weights, act=swiglu, gate_up_bias=None, down_bias=None, weight_on_input=False
):
    """One token and one expert at a time."""
    gate_up, down, rows = real(gate_up), real(down), []
    for token, experts, shares in zip(real(x), index.tolist(), real(weights), strict=True):
        total = torch.zeros_like(token)
        for expert, share in zip(experts, shares, strict=True):
            if expert in (-1, len(down)):
                continue
            projected = gate_up[expert] @ (token * share if weight_on_input else token)
            inner = act(projected if gate_up_bias is None else projected + real(gate_up_bias[expert]))
            result = down[expert] @ inner + (0 if down_bias is None else real(down_bias[expert]))
            total = total + (result if weight_on_input else result * share)
        rows.append(total)
    return torch.stack(rows)
