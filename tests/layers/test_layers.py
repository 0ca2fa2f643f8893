"""The layers as drop-ins: signatures, state, moves, compilation and gradients."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qmoe_kernels import QmoeError, quantize
from qmoe_layers import ExpertBank, QuantEmbedding, QuantExperts, QuantLinear
from tests.kernels.oracle import INT8_TOLERANCE, assert_near, moe, routing

SCHEMES = ["int4-g64", "int3-g32-zp", "nvfp4", "fp8-block"]


class Model(nn.Module):
    def __init__(self, scheme):
        super().__init__()
        self.embed = QuantEmbedding(50, 96, scheme=scheme)
        self.router = QuantLinear(96, 4, scheme=scheme)
        self.experts = QuantExperts.from_float(torch.randn(4, 80, 96) / 8, torch.randn(4, 96, 40) / 8, scheme)
        self.head = QuantLinear.tied_to(self.embed)

    def forward(self, ids):
        hidden = self.embed(ids)
        weights, index = self.router(hidden).softmax(-1).topk(2)
        return self.head(self.experts(hidden, index, weights))


IDS = torch.arange(0, 50, 7)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_linear_and_embedding_match_their_float_forms(scheme):
    linear, table, x = nn.Linear(96, 17), nn.Embedding(50, 96), torch.randn(2, 3, 96)
    weight = quantize(linear.weight, scheme).dequantize(torch.float64)
    assert_near(QuantLinear.from_float(linear, scheme)(x), F.linear(x.double(), weight, linear.bias.double()))
    rows = quantize(table.weight, scheme).dequantize(torch.float64)
    embedding = QuantEmbedding.from_float(table, scheme)
    assert_near(embedding(IDS.view(2, 4)), rows[IDS.view(2, 4)])
    assert_near(embedding.project(x), x.double() @ rows.T)


def test_fused_projections_keep_their_own_schemes():
    schemes = ["nvfp4", "nvfp4", "int3-g32", "float", "fp8-block", "fp8-block"]
    parts = [quantize(torch.randn(24, 96) * 8**i, scheme) for i, scheme in enumerate(schemes)]
    bias, x = torch.randn(144), torch.randn(3, 96)
    layer = QuantLinear.from_quantized(parts, bias)
    assert len(layer.segments) == 4
    for part, shift, found in zip(parts, bias.split(24), layer(x).split(24, 1), strict=True):
        assert_near(found, x.double() @ part.dequantize(torch.float64).T + shift)


def test_experts_of_one_layer_may_differ_in_format():
    gate_up, down = torch.randn(4, 64, 96) / 8, torch.randn(4, 96, 32) / 8
    banks = []
    for members, scheme in (([3, 0], "mxfp4"), ([1, 2], "int8-g32")):
        pair = quantize(gate_up[members], scheme), quantize(down[members], scheme)
        gate_up[members], down[members] = (weight.dequantize() for weight in pair)
        banks.append(ExpertBank(*pair, members=members))
    x, (index, weights) = torch.randn(9, 96), routing(9, 4, 2)
    index[0] = torch.tensor([-1, 4])
    assert_near(QuantExperts(banks, 4)(x, index, weights), moe(x, gate_up, down, index, weights))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_state_dict_round_trips_in_place_and_ignores_packing(scheme, monkeypatch):
    source, target = Model(scheme), Model(scheme)
    addresses = [buffer.data_ptr() for buffer in target.buffers()]
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(target(IDS), source(IDS))
    assert addresses == [buffer.data_ptr() for buffer in target.buffers()]
    for backend in ("reference", "triton"):
        monkeypatch.setenv("QMOE_BACKEND", backend)
        other = Model(scheme)
        other.load_state_dict(source.state_dict())
        torch.testing.assert_close(other.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_state_of_another_scheme_or_shape_is_refused():
    layer = QuantLinear(64, 8, scheme="int8-g32-sym")
    with pytest.raises(RuntimeError, match="holds mxfp8, but this layer is int8-g32-sym"):
        layer.load_state_dict(QuantLinear(64, 8, scheme="mxfp8").state_dict())
    with pytest.raises(RuntimeError, match=r"segments\.0.*\[8, 64\].*\[8, 128\]"):
        layer.load_state_dict(QuantLinear(128, 8, scheme="int8-g32-sym").state_dict())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_casts_and_copies_leave_the_weights_exact(scheme):
    model = Model(scheme)
    clone = copy.deepcopy(model)
    assert torch.equal(clone(IDS), model(IDS))
    assert clone.head.segments[0] is clone.embed.table is not model.embed.table
    clone.to(torch.bfloat16)
    assert clone(IDS).dtype == torch.bfloat16
    assert torch.equal(clone.router.dequantize(), model.router.dequantize())


def test_moving_to_another_device_repacks():
    model = Model("int4-g64")
    moved = copy.deepcopy(model).to("meta")
    assert moved(IDS.to("meta")).shape == (8, 50)
    moved.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert torch.equal(moved(IDS), model(IDS))


def test_compiles_as_one_graph():
    model = Model("int4-g64")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for ids in (IDS, IDS[:3], IDS[:1]):
        assert torch.equal(compiled(ids), model(ids))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_gradients_reach_inputs_and_router_weights(weight_on_input, compiled):
    gate_up, down = (
        quantize(torch.randn(4, 80, 96) / 8, "nvfp4"),
        quantize(torch.randn(4, 96, 40) / 8, "mxfp8"),
    )
    linear = QuantLinear(96, 96, bias=False)
    experts = QuantExperts.from_quantized(gate_up, down, weight_on_input=weight_on_input)
    x, (index, weights), probe = torch.randn(6, 96), routing(6, 4, 2), torch.randn(6, 96)
    index[1, 0] = 4
    leaves = [x.requires_grad_(), weights.requires_grad_()]

    def run():
        return experts(linear(x), index, weights)

    found = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)()
    hidden = x.double() @ linear.dequantize(torch.float64).T
    expected = moe(hidden, gate_up, down, index, weights, weight_on_input=weight_on_input)
    for ours, theirs in zip(
        torch.autograd.grad(found, leaves, probe), torch.autograd.grad(expected, leaves, probe), strict=True
    ):
        assert_near(ours, theirs.double())


def test_misshapen_experts_are_named():
    with pytest.raises(QmoeError, match=r"needs gate_up of shape \[4, 80, 96\], found \[4, 96, 80\]"):
        QuantExperts.from_float(torch.randn(4, 96, 80), torch.randn(4, 96, 40), "mxfp4")


ONE_ROUNDING = 2**-8 + 3e-4
"""To bfloat16, after int16 products. Int8 activations are several times further off."""


def test_experts_from_float_can_keep_their_activations():
    gate_up, down = torch.randn(2, 128, 256) / 16, torch.randn(2, 256, 64)
    layer = QuantExperts.from_float(gate_up, down, "int4-g64", quantize_activations=False)
    x, routes = torch.randn(5, 256).bfloat16(), routing(5, 2, 2)
    expected = moe(x, quantize(gate_up, "int4-g64"), quantize(down, "int4-g64"), *routes)
    assert_near(copy.deepcopy(layer)(x, *routes), expected, ONE_ROUNDING)


@pytest.mark.parametrize(("allowed", "tolerance"), [(None, INT8_TOLERANCE), (False, ONE_ROUNDING)])
def test_a_pickle_of_the_first_release(allowed, tolerance):
    """It holds a layer for each setting of `quantize_activations`, and their weights as floats."""
    saved = torch.load(Path(__file__).parents[1] / "fixtures/pickles/experts-0.1.0.pt", weights_only=False)
    x, routes = torch.randn(20, 64).bfloat16(), routing(20, 1, 1)
    assert_near(saved["layers"][allowed](x, *routes), moe(x, *saved["weights"], *routes), tolerance)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_is_packed_again_for_the_kernels_that_load_it(zipped, monkeypatch):
    """Without zip, torch fills tensors only after unpickling everything."""
    file, x, weight = io.BytesIO(), torch.randn(3, 64), quantize(torch.randn(24, 64), "int4-g32")
    torch.save(QuantLinear.from_quantized(weight), file, _use_new_zipfile_serialization=zipped)
    for backend in ("cpu", "reference"):
        monkeypatch.setenv("QMOE_BACKEND", backend)
        layer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert layer.segments[0].spec.backend == backend
        assert_near(layer(x), x.double() @ weight.dequantize(torch.float64).T)


def test_a_pickle_whose_weights_lack_powers():
    """It holds linear layers in several schemes, each beside its weight. Every second column is zero."""
    saved = torch.load(Path(__file__).parents[1] / "fixtures/pickles/linears-5355216.pt", weights_only=False)
    x = (torch.randn(5, 150) * torch.tensor([1e5, 1]).repeat(75)).bfloat16()
    for layer, weight in saved:
        assert_near(layer(x), x.double() @ weight.dequantize(torch.float64).T, ONE_ROUNDING)
        assert torch.equal(layer.segments[0].packed0, QuantLinear.from_quantized(weight).segments[0].packed0)
