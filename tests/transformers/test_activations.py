"""Families whose experts bound their activation, against transformers' own modules."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from qmoe_layers import QuantExperts
from qmoe_plugin.models.experts import activation_of
from tests.kernels.oracle import assert_near, routing

SIZES = dict(hidden_size=32, moe_intermediate_size=16, num_local_experts=3, n_routed_experts=3)
LIMITED = dict(hidden_act="silu", swiglu_limits=[2.0], limit_after_act=True), [0]
CAPPED = dict(mlp_gate_softcap=4.0, mlp_up_softcap=25.0), []
MODULES = {
    "step3p7": ("Step3p7Experts", *LIMITED),
    "bailing_hybrid": ("BailingHybridExperts", *LIMITED),
    "inkling2": ("Inkling2Experts", *CAPPED),
    "inkling2_loop": ("Inkling2LoopExperts", *CAPPED),
}


@pytest.mark.parametrize("family", MODULES)
@torch.no_grad()
def test_the_layer_gives_the_modules_values(family):
    name, settings, rest = MODULES[family]
    kind = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)
    stock = kind(SimpleNamespace(**SIZES, **settings, _experts_implementation="eager"), *rest)
    weights = stock.gate_up_proj.normal_(), stock.down_proj.normal_()
    layer = QuantExperts.from_float(*weights, "float", activation=activation_of(stock, "experts"))
    inputs = torch.randn(9, 32), *routing(9, 3, 2)
    assert_near(layer(*inputs), stock(*inputs))
