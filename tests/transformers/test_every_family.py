"""Every MoE family of transformers, against stock transformers on weights that MXFP8 holds exactly."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import DynamicCache

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError
from qmoe_layers import QuantExperts, QuantLinear
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.evaluate.streamed import StreamedModel
from qmoe_plugin.evaluate.summary import summarize
from tests.checkpoint.folders import write_folder
from tests.tiny.shrunk import MOE_FAMILIES, in_mxfp8, shrunk_config, shrunk_model
from tests.tiny.write import INPUT_IDS

QUICK = ("ergo", "jamba", "sarvam_moe")
"""Transposes and a norm after each expert; a weight that is used directly; a split."""


@torch.no_grad()
def logits_of(model):
    return model(INPUT_IDS, use_cache=False).logits[0]


def assert_same_logits(found, expected):
    """By the median token, as a tie in the routing may fall either way."""
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 1e-4


def has_quantized_experts(model):
    return any(isinstance(module, QuantExperts) for module in model.modules())


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    file = tmp_path_factory.mktemp("recipe") / "mxfp8.yaml"
    file.write_text("default: mxfp8\nembeddings: mxfp8\n")
    return file


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in MOE_FAMILIES if x != "jetmoe"
    ],
)
def saved(request, tmp_path_factory):
    """A float checkpoint's folder, its model, and the model's logits."""
    model, folder = shrunk_model(shrunk_config(request.param)), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    return folder, model, logits_of(model)


def test_quantized_on_loading_then_saved_and_loaded_again(saved, recipe, tmp_path):
    folder, _, expected = saved
    model = qmoe.from_pretrained(folder, recipe, torch.float32, quantize_activations=False)
    assert has_quantized_experts(model)
    assert_same_logits(logits_of(model), expected)
    model.save_pretrained(tmp_path)
    assert open_checkpoint(tmp_path).weights.keys() == open_checkpoint(folder).weights.keys()
    again = qmoe.from_pretrained(tmp_path, dtype=torch.float32, quantize_activations=False)
    assert has_quantized_experts(again)
    assert_same_logits(logits_of(again), expected)


def test_stored_with_every_matrix_quantized(saved, tmp_path):
    folder, _, expected = saved
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    write_folder(tmp_path, in_mxfp8(tensors), {"quant_method": "mxfp8"}, **config)
    assert summarize(str(tmp_path)).problems == []
    model = qmoe.from_pretrained(tmp_path, dtype=torch.float32, quantize_activations=False)
    assert any(isinstance(module, QuantLinear) for module in model.modules())
    assert_same_logits(logits_of(model), expected)


def test_replaying_the_steps_of_generate_changes_nothing(saved, recipe):
    model = qmoe.from_pretrained(saved[0], recipe, torch.float32, quantize_activations=False)
    if all(DynamicCache(config=model.config).is_linear):
        pytest.skip("shrunk to linear attention alone, with which transformers cannot generate")
    options = dict(min_new_tokens=9, max_new_tokens=9, output_logits=True, return_dict_in_generate=True)
    ids = INPUT_IDS[:, :7]
    found = model.generate(ids, do_sample=False, **options).logits
    with model.register_forward_hook(lambda *_: None):  # A hook rules out replay.
        assert_same_logits(
            torch.cat(found), torch.cat(model.generate(ids, do_sample=False, **options).logits)
        )


def test_run_a_matrix_at_a_time(saved):
    folder, _, expected = saved
    streamed = StreamedModel(open_checkpoint(folder), torch.device("cpu"), lambda count: None)
    assert_same_logits(streamed.logits(INPUT_IDS)[0], expected)


def test_quantized_in_memory(saved, recipe):
    _, model, expected = saved
    assert has_quantized_experts(qmoe.quantize_model(model, recipe, quantize_activations=False))
    assert_same_logits(logits_of(model), expected)


def test_jetmoe_is_refused_by_name(tmp_path):
    with pytest.raises(QmoeError, match="jetmoe is not supported: its attention has experts"):
        qmoe.from_pretrained(write_folder(tmp_path, {"weight": torch.ones(1)}, model_type="jetmoe"))
