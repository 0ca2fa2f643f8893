"""`params.json` and `consolidated.safetensors`, with no `config.json`."""

import json

import pytest
import torch
from safetensors.torch import save_file

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError
from qmoe_plugin.convert.job import convert
from tests.tiny.mistral import write_mistral
from tests.transformers.outputs import assert_matches


def load(folder):
    return qmoe.from_pretrained(folder, dtype=torch.float32, quantize_activations=False)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "ministral3", "mistral4"])
def test_it_gives_the_logits_of_the_model_that_it_was_written_from(kind, fp8, tmp_path):
    folder = write_mistral(tmp_path, kind, fp8)
    assert_matches(load(folder), folder)


def test_it_is_saved_and_converted_in_transformers_layout(tmp_path):
    folder = write_mistral(tmp_path / "source", "mixtral", fp8=True)
    load(folder).save_pretrained(tmp_path / "saved")
    convert(folder, tmp_path / "converted")
    for name in ("saved", "converted"):
        assert (tmp_path / name / "config.json").exists()
        assert_matches(load(tmp_path / name), folder)


def test_a_vision_encoder_is_left_out(tmp_path):
    folder = write_mistral(tmp_path, "ministral3")
    tower = {"vision_encoder.transformer.layers.0.attention.wq.weight": torch.ones(4, 4)}
    save_file(tower, folder / "consolidated-vision.safetensors")
    assert_matches(load(folder), folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dsa": {"topk": 8}}, "params.json describes sparse attention"),
        ({"dim": None}, "params.json, `dim` is missing"),
        ({"n_heads": 5}, "not 5 heads"),
        ({"sliding_window": [4, 8]}, "`sliding_window`"),
        ({"quantization": {"qformat_weight": "int4"}}, "`qformat_weight` 'int4'"),
    ],
)
def test_what_it_cannot_describe_is_named(change, cause, tmp_path):
    file = write_mistral(tmp_path, "mixtral") / "params.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(QmoeError, match=cause):
        load(tmp_path)
