"""Calls that skip torch's dispatcher give what the ops do, and whatever watches ops still sees them."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from qmoe_kernels import QmoeError
from qmoe_layers import QuantExperts, QuantLinear


def linear():
    return QuantLinear(96, 40, dtype=torch.bfloat16), [torch.randn(96, 3, 2).bfloat16().permute(2, 1, 0)]


def experts():
    layer = QuantExperts.from_float(torch.randn(4, 64, 64), torch.randn(4, 64, 32), "int4-g32")
    shares, index = torch.rand(3, 4).topk(2)
    return layer, [torch.randn(3, 64).bfloat16(), index, shares]


layers = pytest.mark.parametrize(("make", "op"), [(linear, "matmul"), (experts, "fused_moe")])


@layers
def test_a_profile_names_the_op_and_has_the_same_result(make, op):
    layer, inputs = make()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        watched = layer(*inputs)
    assert f"qmoe::{op}" in {event.key for event in profile.key_averages()}
    assert torch.equal(layer(*inputs), watched)


@layers
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [lambda layer, x: make_fx(layer)(*x), torch.jit.trace], ids=["fx", "jit"])
def test_a_trace_computes_on_new_inputs(make, op, trace):
    layer, (x, *routing) = make()
    traced = (
        trace(layer, (x, *routing))
        if trace is not torch.jit.trace
        else trace(lambda *x: layer(*x), (x, *routing))
    )
    assert torch.equal(traced(-x, *routing), layer(-x, *routing))


def test_vmap_reaches_the_op():
    layer, [x] = linear()
    with pytest.raises(RuntimeError, match="qmoe::matmul"):
        torch.vmap(layer)(x)


def test_a_bias_that_was_replaced_by_a_misshapen_one_is_refused():
    layer, inputs = experts()
    layer.banks[0].down_bias = torch.nn.Parameter(torch.zeros(2, 64), requires_grad=False)
    with pytest.raises(QmoeError, match=r"expected down_bias of shape \[4, 64\]"):
        layer(*inputs)
