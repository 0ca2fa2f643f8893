"""The benchmark's GPU peers, as far as they run without one."""

import pytest
import torch

from qmoe_kernels import CLAMPED_SWIGLU, get_scheme
from qmoe_plugin.bench import gpu_peers
from qmoe_plugin.bench.layer import Layer, Routing
from qmoe_plugin.bench.shapes import LayerShape
from tests.kernels.oracle import assert_near, moe

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPES = [
    LayerShape("biased", 4, 2, 64, 32, CLAMPED_SWIGLU, True),
    LayerShape("scout", 4, 1, 64, 32, weight_on_input=True),
]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_torchs_grouped_matmul_computes_the_layer(shape):
    layer = Layer.random(shape, DEVICE)
    (contender,), batch = gpu_peers.torch_bfloat16(layer, get_scheme("mxfp4")), layer.batch(9, Routing.SKEWED)
    weights, biases = (
        (part[layer.source] for part in (layer.gate_up, layer.down)),
        (layer.gate_up_bias, layer.down_bias),
    )
    expected = moe(
        batch.x, *weights, batch.index, batch.weights, shape.activation, *biases, shape.weight_on_input
    )
    assert_near(contender.load()(batch)(), expected)


def test_a_peer_that_cannot_run_is_named_and_left_out(monkeypatch, capsys):
    monkeypatch.delattr(torch, "_grouped_mm")
    assert not list(gpu_peers.torch_bfloat16(Layer.random(SHAPES[0], DEVICE), get_scheme("mxfp4")))
    assert "leaving out torch_bfloat16: AttributeError" in capsys.readouterr().err


def test_hummings_routing_table():
    table = gpu_peers.padded_groups(torch.tensor([[3, 0], [3, 5], [0, 3]]), 2)
    assert {name: part.tolist() for name, part in table.items()} == {
        "sorted_ids": [1, 4, 0, 2, 5, 6, 3, 6],
        "expert_ids": [0, 3, 3, 5],
        "num_tokens_padded": [8],
    }
