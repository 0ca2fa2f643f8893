"""Layers that have kept only some of their experts, as llm-compressor leaves them."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError
from tests.checkpoint.folders import write_folder
from tests.checkpoint.published import FIXTURES
from tests.transformers.outputs import assert_matches

PRUNED, NOVICE = FIXTURES / "qwen3moe-ct-w8a8-pruned", FIXTURES / "qwen3moe-ct-novice"


def load(folder):
    return qmoe.from_pretrained(folder, dtype=torch.float32, quantize_activations=False)


def dequantized(folder, out):
    """Both fixtures have one scale for each row."""
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    for name in [name.removesuffix("_scale") for name in tensors if name.endswith("_scale")]:
        tensors[name] = tensors[name].float() * tensors.pop(f"{name}_scale")
    return write_folder(out, tensors, config["quantization_config"] | {"config_groups": {}}, **config)


@pytest.mark.parametrize("folder", [PRUNED, NOVICE], ids=["prune", "novice"])
@pytest.mark.parametrize("in_float", [False, True])
def test_the_pruning_outlives_saving_and_pickling(folder, in_float, tmp_path):
    source = dequantized(folder, tmp_path / "float") if in_float else folder
    model = load(source)
    assert_matches(pickle.loads(pickle.dumps(model)), folder)
    model.save_pretrained(tmp_path / "saved")
    assert_matches(load(tmp_path / "saved"), folder)


def test_only_compressed_tensors_can_hold_it(tmp_path):
    with pytest.raises(QmoeError, match="fp8 cannot say how many experts each layer has kept"):
        load(NOVICE).save_pretrained(tmp_path, format="fp8")


@pytest.mark.parametrize(
    ("pruning", "cause"),
    [
        ({"method": "merge", "num_experts": [3, 4]}, "needs a `method`"),
        ({"method": "prune", "num_experts": [0, 4]}, "each of `num_experts`"),
        ({"method": "prune", "num_experts": [4, 4]}, r"layers\.0\.mlp\.experts\.3\.\w+ is missing"),
        ({"method": "novice", "num_experts": [3, 4]}, r"layers\.0\.mlp\.experts\.novices is missing"),
    ],
)
def test_settings_that_disagree_are_named(pruning, cause, tmp_path):
    file = shutil.copytree(PRUNED, tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    config["quantization_config"]["moe_sparsity_config"] = pruning
    file.write_text(json.dumps(config))
    with pytest.raises(QmoeError, match=cause):
        load(file.parent)
