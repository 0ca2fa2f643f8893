"""Tiny families that real mlx-lm converts, against its own forward pass. Needs `mlx[cpu]` and `mlx-lm`."""

import json

import pytest
import torch
from safetensors.torch import save_file

import qmoe_plugin as qmoe
from qmoe_plugin.checkpoint.writers.mlx import with_older_keys
from tests.checkpoint.folders import under
from tests.tiny import FAMILIES, write_tiny
from tests.tiny.families import float_model, save_tokenizer
from tests.tiny.shrunk import shrunk_config, shrunk_model
from tests.tiny.write import INPUT_IDS, write_expected
from tests.transformers.outputs import assert_matches

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")


def as_published(folder, family):
    """A tiny model with a tokenizer, in the form that mlx-lm expects of its family."""
    if family == "llama4":
        model = float_model(family, num_hidden_layers=4).bfloat16()
        model.config.save_pretrained(folder)
        save_file(under("language_model", model.state_dict()), folder / "model.safetensors")
    else:
        write_tiny(folder, family, "mxfp4" if family == "gpt_oss" else "float")
    save_tokenizer(folder)
    config = with_older_keys(json.loads((folder / "config.json").read_text()))
    if family == "llama4":
        config = {
            "model_type": family,
            "architectures": ["Llama4ForConditionalGeneration"],
            "text_config": config | {"dtype": "bfloat16"},
        }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversion_gives_mlx_lms_logits(family, tmp_path):
    mx.disable_compile()
    source, folder = as_published(tmp_path / "float", family), tmp_path / family
    mlx_lm.convert(str(source), str(folder), quantize=True, q_bits=4, q_group_size=64)
    theirs, _ = mlx_lm.load(str(folder))
    theirs.set_dtype(mx.float32)
    write_expected(folder, theirs(mx.array(INPUT_IDS.numpy())))
    assert_matches(qmoe.from_pretrained(folder, dtype=torch.float32), folder)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["afmoe", "ernie4_5_moe", "gemma4_text", "jamba", "laguna", "lfm2_moe"])
def test_what_mlx_lm_renames_gets_its_name_back(family, tmp_path):
    source, folder, stock = tmp_path / "float", tmp_path / "mlx", shrunk_model(shrunk_config(family))
    stock.save_pretrained(source)
    config = with_older_keys(json.loads((source / "config.json").read_text()))
    (source / "config.json").write_text(json.dumps(config))
    mlx_lm.utils.save_model(folder, mlx_lm.utils.load_model(source)[0])
    (folder / "config.json").write_text(json.dumps(config))
    found = qmoe.from_pretrained(folder, dtype=torch.float32).state_dict()
    for name, values in stock.state_dict().items():
        assert torch.equal(found[name], values * ("moe_statics" not in name)), name
