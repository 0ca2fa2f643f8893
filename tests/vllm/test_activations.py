"""Each member of vLLM's enum of expert activations, against vLLM's own definition in plain torch."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from vllm.model_executor.layers import activation as theirs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from qmoe_kernels import QmoeError
from qmoe_plugin.vllm.experts import activation_of

UNSET = dict.fromkeys(
    ("swiglu_limit", "swiglu_alpha", "swiglu_beta", "activation_situ_beta", "activation_situ_linear_beta")
)


def native(layer, **attributes):
    """Their constructors need an engine and compiled ops."""
    return lambda x: layer.forward_native(SimpleNamespace(**attributes), x)


def interleaved(function):
    """qmoe's loader puts gate before up."""
    return lambda x: function(torch.stack(x.chunk(2, dim=1), dim=2).flatten(1))


CASES = [
    ("silu", {}, theirs.SiluAndMul.forward_native),
    ("silu", {"swiglu_limit": 3}, native(theirs.SiluAndMulWithClamp, swiglu_limit=3, alpha=1, beta=0)),
    ("gelu", {}, native(theirs.GeluAndMul, approximate="none")),
    ("gelu_tanh", {}, native(theirs.GeluAndMul, approximate="tanh")),
    ("relu2", {}, lambda x: x[:, :1].relu().square() * x[:, 1:]),
    ("swigluoai", {}, interleaved(native(theirs.SwigluOAIAndMul, alpha=1.702, limit=7))),
    (
        "swigluoai_uninterleave",
        {"swiglu_limit": 5, "swiglu_alpha": 1.5, "swiglu_beta": 1},
        native(theirs.SiluAndMulWithClamp, swiglu_limit=5, alpha=1.5, beta=1),
    ),
    ("swiglustep", {}, native(theirs.SwigluStepAndMul, limit=7)),
    ("swiglustep", {"swiglu_limit": 2}, native(theirs.SwigluStepAndMul, limit=2)),
    ("situ", {"activation_situ_beta": 4}, native(theirs.SituAndMul, beta=4, linear_beta=None)),
    (
        "situ",
        {"activation_situ_beta": 4, "activation_situ_linear_beta": -1},
        native(theirs.SituAndMul, beta=4, linear_beta=None),
    ),
    (
        "situ",
        {"activation_situ_beta": 4, "activation_situ_linear_beta": 25},
        native(theirs.SituAndMul, beta=4, linear_beta=25),
    ),
    ("silu_no_mul", {}, F.silu),
    ("gelu_no_mul", {}, F.gelu),
    ("gelu_tanh_no_mul", {}, lambda x: F.gelu(x, approximate="tanh")),
    ("relu2_no_mul", {}, native(theirs.ReLUSquaredActivation)),
]


def ours(name, **settings):
    return activation_of(SimpleNamespace(activation=MoEActivation(name), **UNSET | settings))


def test_none_of_vllms_is_missing():
    assert {name for name, *_ in CASES} == {member.value for member in MoEActivation}


@pytest.mark.parametrize(("name", "settings", "expected"), CASES, ids=[case[0] for case in CASES])
def test_it_gives_vllms_values(name, settings, expected):
    x = torch.cartesian_prod(*[torch.linspace(-3, 3, 41, dtype=torch.float64) ** 3] * 2)
    torch.testing.assert_close(ours(name, **settings)(x), expected(x), rtol=1e-6, atol=1e-9)


def test_situ_without_its_constant_is_refused():
    with pytest.raises(QmoeError, match="activation_situ_beta"):
        ours("situ")
