import copy

import pytest
import torch
import transformers
from torch import nn

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError
from qmoe_layers import QuantEmbedding, QuantExperts, QuantLinear, WeightModule
from tests.tiny import FAMILIES
from tests.tiny.families import as_matrices, float_model, is_router
from tests.transformers.outputs import assert_close, logits_of


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture
def recipe(tmp_path):
    def write(text):
        (tmp_path / "recipe.yaml").write_text(text)
        return tmp_path / "recipe.yaml"

    return write


@torch.no_grad()
def round_in_place(model, family, scheme):
    """What `scheme` makes of each matrix, left in a stock model."""
    for name, parameter in model.named_parameters():
        if (
            parameter.ndim >= 2
            and not is_router(name)
            and not any(x in name for x in ("bias", "conv", "_gate.", "_ba."))
        ):
            matrices = as_matrices(family, name, parameter)
            matrices.copy_(qmoe.quantize(matrices.contiguous(), scheme).dequantize())
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_both_ways_in_give_the_stock_model_on_rounded_weights(family, tiny, recipe):
    path = recipe("default: mxfp4\nembeddings: mxfp4")
    expected = logits_of(round_in_place(stock(tiny(family)), FAMILIES[family], "mxfp4"))
    model = stock(tiny(family))
    assert qmoe.quantize_model(model, path) is model
    assert not any(parameter.ndim == 3 and "experts" in name for name, parameter in model.named_parameters())
    assert_close(logits_of(model), expected)
    assert_close(logits_of(qmoe.from_pretrained(tiny(family), path, torch.float32)), expected)


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "relu", "relu2"])
def test_the_activation_is_the_models_own(activation):
    model, family = float_model("mixtral", hidden_act=activation), FAMILIES["mixtral"]
    expected = logits_of(round_in_place(copy.deepcopy(model), family, "int8-g64"))
    assert_close(logits_of(qmoe.quantize_model(model, "int8-g64")), expected)
    assert model.model.layers[0].mlp.experts.activation.function == activation.replace("_pytorch", "")


def test_gpt_oss_clamps_at_the_limit_in_its_config():
    model, family = float_model("gpt_oss", swiglu_limit=0.5), FAMILIES["gpt_oss"]
    expected = logits_of(round_in_place(copy.deepcopy(model), family, "int8-g64"))
    assert_close(logits_of(qmoe.quantize_model(model, "int8-g64")), expected)


def test_patterns_match_the_names_on_disk(tiny, recipe):
    text = """
    default: nvfp4
    modules:
      "*.0.block_sparse_moe.experts": float
      "*.block_sparse_moe.experts.down_proj": int6-g32
      "*.block_sparse_moe.gate": int8-g32
    """
    first, second = qmoe.quantize_model(stock(tiny("mixtral")), recipe(text)).model.layers
    assert not isinstance(first.mlp.experts, QuantExperts)
    (bank,) = second.mlp.experts.banks
    schemes = bank.gate_up[0].scheme, bank.down.scheme, second.mlp.gate.lookup.table.scheme
    assert [scheme.name for scheme in schemes] == ["nvfp4", "int6-g32", "int8-g32"]


def test_a_float_checkpoint_loads_as_a_stock_model_that_can_then_be_quantized(tiny):
    model = qmoe.from_pretrained(tiny("gpt_oss"), dtype=torch.float32)
    torch.testing.assert_close(
        dict(model.state_dict()), dict(stock(tiny("gpt_oss")).state_dict()), rtol=0, atol=0
    )
    assert isinstance(qmoe.quantize_model(model, "nvfp4").model.layers[0].mlp.experts, QuantExperts)


def test_a_tied_head_stays_tied(tiny):
    model = qmoe.quantize_model(stock(tiny("granitemoe")), "int4-g64")
    assert model.lm_head.segments[0] is model.model.embed_tokens.table


def test_an_error_leaves_the_model_as_it_was(tiny):
    model = stock(tiny("mixtral"))
    model.model.layers[1].mlp.experts.down_proj.data[3, 5, 7] = torch.nan
    before = {name: x.clone() for name, x in model.state_dict().items()}
    with pytest.raises(QmoeError, match=r"layers\.1\.block_sparse_moe\.experts\.down_proj holds.* NaN"):
        qmoe.quantize_model(model, "int4-g64")
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0, equal_nan=True)


def test_any_torch_module():
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    model = nn.Sequential(nn.Embedding(16, 64), layer, nn.Linear(64, 8)).eval()
    ids, rounded = torch.randint(16, (2, 5)), copy.deepcopy(model)
    for name, parameter in rounded.named_parameters():
        if name.endswith(".weight") and parameter.ndim == 2:
            parameter.data = qmoe.quantize(parameter.data, "int4-g32").dequantize()
    qmoe.quantize_model(model, "int4-g32")
    assert isinstance(model[0], QuantEmbedding) and isinstance(layer.linear1, QuantLinear)
    with torch.no_grad():
        assert_close(model(ids), rounded(ids))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Linear(64, 64), "from_float"),
        (lambda: nn.Sequential(nn.Linear(64, 64, device="meta")), "meta device"),
        (lambda: nn.Sequential(QuantLinear(64, 64)), "already quantized"),
    ],
)
def test_models_that_cannot_be_quantized(make, cause):
    with pytest.raises(QmoeError, match=cause):
        qmoe.quantize_model(make(), "int4-g64")


@pytest.mark.parametrize("allowed", [None, False])
def test_the_choice_of_activations_reaches_the_experts(tiny, allowed):
    model = qmoe.quantize_model(stock(tiny("mixtral")), "int4-g64", quantize_activations=allowed)
    stacks = [m for m in model.modules() if isinstance(m, WeightModule) and len(m.shape) == 3]
    assert {stack.spec.quantize_activations is False for stack in stacks} == {allowed is False}
