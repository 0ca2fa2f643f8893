"""The benchmark's GPU peers, as far as they run without one."""

import importlib.util
import sys

import pytest
import torch

from qmoe_kernels import CLAMPED_SWIGLU, get_scheme
from qmoe_plugin.bench.gpu_peers import PEERS
from qmoe_plugin.bench.gpu_peers.stages import expand, padded_groups
from qmoe_plugin.bench.gpu_peers.vllm_files import import_bundled
from qmoe_plugin.bench.layer import Layer, Routing
from qmoe_plugin.bench.shapes import LayerShape
from tests.kernels.oracle import assert_near, moe

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPES = [
    LayerShape("plain", 8, 2, 256, 128),
    LayerShape("biased", 4, 2, 192, 64, CLAMPED_SWIGLU, True),
    LayerShape("scout", 4, 1, 128, 128, weight_on_input=True),
]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
needs_vllms_files = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM's files")


def check(peer, shape, scheme, tokens=9, tolerance=None):
    layer = Layer.random(shape, DEVICE)
    (contender,), batch = PEERS[peer].adapter(layer, get_scheme(scheme)), layer.batch(tokens, Routing.SKEWED)
    weights = contender.gate_up[layer.source], contender.down[layer.source]
    biases = layer.gate_up_bias, layer.down_bias
    expected = moe(
        batch.x, *weights, batch.index, batch.weights, shape.activation, *biases, shape.weight_on_input
    )
    assert_near(contender.load()(batch)(), expected, tolerance)


@each_shape
def test_torchs_grouped_matmul_computes_the_layer(shape):
    check("torch-bf16", shape, "mxfp4")


@needs_vllms_files
@each_shape
@pytest.mark.parametrize("tokens", [1, 5])
def test_vllms_kernel_computes_the_layer_without_vllm(shape, tokens, monkeypatch):
    """Activations are rounded to FP8 twice."""
    monkeypatch.setitem(sys.modules, "vllm.model_executor", None)
    check("vllm-kernel", shape, "fp8-block", tokens, tolerance=0.12)


@needs_vllms_files
@each_shape
def test_triton_kernels_computes_the_layer(shape, monkeypatch):
    """Without a GPU, the library's own torch versions stand in for its kernels."""
    if DEVICE.type == "cpu":
        import_bundled("triton_kernels")
        from triton_kernels import matmul_ogs, swiglu
        from triton_kernels.numerics_details.mxfp import upcast_from_mxfp_torch

        def in_torch(x, w, bias, data, gather, scatter, precision, gammas=None, fused_activation=None):
            values = upcast_from_mxfp_torch(w.data, precision.weight_scale.data, torch.float32, axis=1)
            out = matmul_ogs.matmul_ogs_torch(x.float(), values, bias, data, gather, scatter, gammas=gammas)
            if fused_activation:
                alpha, limit = fused_activation.fn_args
                out = swiglu.swiglu_torch(out, alpha, swiglu.PrecisionConfig(limit))
            return out.to(x.dtype)

        arange = torch.arange
        monkeypatch.setattr(
            torch, "arange", lambda *ends, **given: arange(*ends, **given | {"device": "cpu"})
        )
        monkeypatch.setattr(matmul_ogs, "matmul_ogs", in_torch)
    check("triton-kernels", shape, "mxfp4")


def test_a_peer_that_cannot_run_is_named_and_left_out(monkeypatch, capsys):
    monkeypatch.delattr(torch, "_grouped_mm")
    assert not list(PEERS["torch-bf16"](Layer.random(SHAPES[0], DEVICE), get_scheme("mxfp4")))
    assert "leaving out torch-bf16: AttributeError" in capsys.readouterr().err


def test_a_scale_for_each_whole_expert_keeps_its_one_axis():
    scales = torch.tensor([0.5, 3.0], device=DEVICE)
    assert expand(Layer.random(SHAPES[1], DEVICE), scales).tolist() == [0.5, 3.0, 0.5, 3.0]


def test_the_routing_table_of_humming_and_vllm():
    table = padded_groups(torch.tensor([[3, 0], [3, 5], [0, 3]]), 2)
    assert {name: part.tolist() for name, part in table.items()} == {
        "sorted_ids": [1, 4, 0, 2, 5, 6, 3, 6],
        "expert_ids": [0, 3, 3, 5],
        "num_tokens_padded": [8],
    }
