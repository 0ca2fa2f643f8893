"""A bad or absurd value gets an error of one line, through every entry point."""

import json
import shutil
import sys

import pytest

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError
from qmoe_plugin.cli.app import main
from qmoe_plugin.convert.job import convert
from qmoe_plugin.evaluate.quality import compare
from qmoe_plugin.evaluate.summary import summarize
from tests.convert.folders import config_in
from tests.transformers.outputs import assert_matches


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("num_hidden_layers", 10**6, "`num_hidden_layers` must be a whole number from 0 to 1,024"),
        ("num_hidden_layers", "2", "num_hidden_layers"),
        ("num_nextn_predict_layers", 10**9, "num_nextn_predict_layers"),
        ("vision_config", {"depth": 10**9}, "`depth`"),
        ("num_local_experts", 10**9, "num_local_experts"),
        ("num_experts_per_tok", 0, "num_experts_per_tok"),
        ("num_experts_per_tok", 5, "num_experts_per_tok"),
        ("n_group", 10**9, "n_group"),
        ("num_attention_heads", 0, "num_attention_heads"),
        ("vocab_size", 10**30, "vocab_size"),
        ("head_dim", -32, "config.json"),
        ("rms_norm_eps", -1.0, "rms_norm_eps"),
        ("rms_norm_eps", float("nan"), "rms_norm_eps"),
        ("rope_parameters", {"rope_type": "default", "rope_theta": 0}, "rope_theta"),
        ("rope_parameters", {"rope_type": "novel", "rope_theta": 1e4}, "novel"),
        ("hidden_act", "SiLU", "SiLU"),
    ],
)
def test_a_bad_config(key, value, cause, source, out, tmp_path):
    folder = shutil.copytree(source, tmp_path / "bad")
    (folder / "config.json").write_text(json.dumps(config_in(source) | {key: value}))
    (problem,) = summarize(str(folder)).problems
    assert cause in problem and "\n" not in problem
    for enter in (qmoe.from_pretrained, lambda x: convert(x, out, "mxfp4"), lambda x: compare(source, [x])):
        with pytest.raises(QmoeError) as caught:
            enter(folder)
        assert str(caught.value) == problem


@pytest.mark.parametrize("value", [0, None])
@pytest.mark.parametrize(
    ("family", "key"),
    [("deepseek_v3", "n_group"), ("deepseek_v3", "topk_group"), ("llama4", "attention_chunk_size")],
)
def test_a_setting_that_the_model_needs_only_as_it_runs(family, key, value, tiny, tmp_path):
    folder = shutil.copytree(tiny(family), tmp_path / "bad")
    (folder / "config.json").write_text(json.dumps(config_in(folder) | {key: value}))
    with pytest.raises(QmoeError, match=f"`{key}` must be a whole number from 1 to .*, found {value}$"):
        qmoe.from_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"n_group": 0, "topk_group": None}),
        ("llama4", {"attention_chunk_size": None, "layer_types": None}),
    ],
)
def test_such_a_setting_is_free_where_nothing_uses_it(family, settings, tiny, tmp_path):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config_in(folder) | settings))
    assert_matches(qmoe.from_pretrained(folder, dtype="float32"), folder)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("convert {0} {1} --recipe mxfp4 --calibrate builtin --tokens 9999999999", "from 2 to 1,048,576"),
        ("convert {0} {1} --bits 4 --tokens -1", "from 2 to 1,048,576"),
        ("compare {0} {0} --tokens 1048577", "from 2 to 1,048,576"),
        ("convert {0} {1} --recipe mxfp4 --shard-size 0MB", "shard size"),
        ("convert {0} {1} --size 99999999TB", "--size in bytes"),
        ("convert {0} {1} --size " + "9" * 400 + "TB", "is not a size"),
        ("convert {0} {1} --recipe {0}/model.safetensors", "limit of 256,000 bytes"),
    ],
    ids=lambda value: value[:60],
)
def test_a_bad_option(line, cause, source, out, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["qmoe", *line.format(source, out).split()])
    with pytest.raises(SystemExit, match=f"^qmoe: .*{cause}.*$"):
        main()
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize("options", [{"device": "gpu"}, {"device": "cuda:99"}, {"recipe": 4}])
def test_a_bad_argument(options, source):
    with pytest.raises(QmoeError, match=next(iter(options))):
        qmoe.from_pretrained(source, **options)
