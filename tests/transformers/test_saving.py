"""Saving loses nothing: not the checkpoint that it replaces, nor tensors that the model does not use."""

import errno
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.convert.job import convert
from qmoe_plugin.convert.plan import Options
from tests.checkpoint.published import all_matrices
from tests.convert.folders import config_in, tensors_in
from tests.faults import FAULTS, after_each_fault
from tests.tiny.families import small_llama
from tests.transformers.outputs import assert_matches


def shown(folder):
    """What any reader finds."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("old_size", "new_size"), [("1GB", "20KB"), ("40KB", "1GB"), ("40KB", "20KB")])
def test_a_fault_at_any_step_leaves_one_whole_checkpoint(fault, old_size, new_size, tmp_path):
    small_llama(0).save_pretrained(tmp_path / "old", max_shard_size=old_size)
    (tmp_path / "old" / "notes.txt").write_text("mine")
    model = qmoe.quantize_model(small_llama(1), "int4-g64-sym")

    def save(folder):
        model.save_pretrained(folder, max_shard_size=new_size)

    save(tmp_path / "new")
    (tmp_path / "new" / "notes.txt").write_text("mine")
    wholes = [(shown(tmp_path / x), open_checkpoint(tmp_path / x).digest) for x in ("old", "new")]
    found = []
    for folder in after_each_fault(fault, tmp_path / "old", save, tmp_path):
        found.append(wholes.index((shown(folder), open_checkpoint(folder).digest)))
        if fault != "interrupt":
            save(folder)
            assert shown(folder) == wholes[1][0]
        assert all(path.is_file() and not path.is_symlink() for path in folder.iterdir())
    assert found == sorted(found) and found.count(0) > 20 and found.count(1) > 5


def test_stock_transformers_opens_whatever_a_kill_leaves(tmp_path):
    old, new = small_llama(0), small_llama(1)
    old.save_pretrained(tmp_path / "old")
    new.save_pretrained(tmp_path / "new")
    model, ages = qmoe.from_pretrained(tmp_path / "new"), set()
    for folder in after_each_fault(
        "kill", tmp_path / "old", lambda x: model.save_pretrained(x, max_shard_size="40KB"), tmp_path
    ):
        opened = transformers.LlamaForCausalLM.from_pretrained(folder)
        ages.add(age := opened.config.eos_token_id - 10)
        torch.testing.assert_close(opened.state_dict(), (old, new)[age].state_dict(), rtol=0, atol=0)
    assert ages == {0, 1}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_first_save_is_whole_or_has_no_config(fault, tmp_path):
    model = qmoe.quantize_model(small_llama(1), "int4-g64")
    model.save_pretrained(tmp_path / "whole")
    (tmp_path / "empty").mkdir()
    for folder in after_each_fault(fault, tmp_path / "empty", model.save_pretrained, tmp_path):
        assert "config.json" not in shown(folder) or shown(folder) == shown(tmp_path / "whole")


def test_the_old_weights_go_whatever_their_names_and_other_files_stay(tmp_path, monkeypatch):
    folder, shard = tmp_path / "model", "model.safetensors-00001-of-00001.safetensors"
    small_llama(0).save_pretrained(folder)
    index = {"weight_map": dict.fromkeys(tensors_in(folder), shard)}
    (folder / "model.safetensors").rename(folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").rename(tmp_path / "blob")
    (folder / "config.json").symlink_to("../blob")
    for name in ("hf_quant_config.json", "adapter_model.safetensors"):
        (folder / name).write_text("{}")
    before = (tmp_path / "blob").read_bytes()
    monkeypatch.chdir(folder)
    qmoe.quantize_model(small_llama(1), "int4-g64").save_pretrained(".")
    expected = ["adapter_model.safetensors", "config.json", "generation_config.json", "model.safetensors"]
    expected = ["README.md", *expected, "model.safetensors.index.json", "qmoe-recipe.yaml"]
    assert sorted(os.listdir()) == expected and (tmp_path / "blob").read_bytes() == before


def test_without_links_a_checkpoint_is_saved_but_not_replaced(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "symlink", refuse)
    qmoe.quantize_model(small_llama(0), "int4-g64").save_pretrained(tmp_path)
    before = shown(tmp_path)
    with pytest.raises(QmoeError, match="save to a new folder"):
        qmoe.quantize_model(small_llama(1), "int4-g64").save_pretrained(tmp_path)
    assert shown(tmp_path) == before and len(os.listdir(tmp_path)) == 5


def test_saves_to_one_folder_take_turns(tmp_path):
    models = [qmoe.quantize_model(small_llama(seed), "int4-g64") for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: model.save_pretrained(tmp_path / "shared"), models))
    models[config_in(tmp_path / "shared")["eos_token_id"] - 10].save_pretrained(tmp_path / "alone")
    assert shown(tmp_path / "shared") == shown(tmp_path / "alone")


@pytest.fixture
def with_unused(tiny, tmp_path):
    """GLM-4 MoE with a prediction layer, a prediction head and KV-cache scales."""

    def make(dialect):
        folder = shutil.copytree(tiny("glm4_moe", dialect), tmp_path / "model")
        tensors = load_file(tiny("glm4_moe", dialect) / "model.safetensors")
        extra = {
            k.replace("layers.1.", "layers.2."): x.clone() for k, x in tensors.items() if "layers.1." in k
        }
        extra |= {f"model.layers.0.self_attn.{x}_scale": torch.rand(()) for x in ("k", "v", "prob")}
        extra["mtp.fc.weight"] = torch.randn(8, 8).bfloat16()
        save_file(tensors | extra, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config_in(folder) | {"num_nextn_predict_layers": 1}))
        return folder

    return make


def unused_in(folder):
    checkpoint = open_checkpoint(folder)
    values = {name: weight.read().dequantize() for name, weight in all_matrices(checkpoint).items()}
    values |= {name: tensor.read() for name, tensor in checkpoint.tensors.items()}
    return {k: x for k, x in values.items() if "layers.2." in k or "mtp" in k or k.endswith("_scale")}


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("dialect", "load"),
    [
        ("fp8-block", qmoe.from_pretrained),
        ("fp8-block", lambda folder: pickle.loads(pickle.dumps(qmoe.from_pretrained(folder)))),
        ("float", qmoe.from_pretrained),
        ("float", lambda folder: qmoe.from_pretrained(folder, "int4-g64")),
        ("float", lambda folder: qmoe.quantize_model(qmoe.from_pretrained(folder), "nvfp4")),
        ("float", lambda folder: qmoe.quantize_model(stock(folder), "nvfp4")),
    ],
)
def test_unused_tensors_are_saved_too(dialect, load, with_unused, tmp_path):
    folder = with_unused(dialect)
    before, model = unused_in(folder), load(folder)
    assert len(before) > 25
    model.save_pretrained(folder)
    torch.testing.assert_close(unused_in(folder), before, rtol=0, atol=0)
    shutil.rmtree(folder)
    model.save_pretrained(folder)
    torch.testing.assert_close(unused_in(folder), before, rtol=0, atol=0)
    assert qmoe.from_pretrained(folder).config.num_nextn_predict_layers == 1


@pytest.mark.parametrize("main_is_cached", [True, False])
def test_they_come_from_the_revision_that_was_loaded(main_is_cached, with_unused, tmp_path, monkeypatch):
    folder, cache = with_unused("float"), tmp_path / "hub" / "models--someone--tiny"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache.parent))
    loaded = shutil.copytree(folder, cache / "snapshots" / ("b" * 40))
    if main_is_cached:
        main = shutil.copytree(folder, cache / "snapshots" / ("a" * 40))
        save_file({name: 2 * x for name, x in tensors_in(folder).items()}, main / "model.safetensors")
        (cache / "refs").mkdir()
        (cache / "refs" / "main").write_text(main.name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "someone/tiny", revision=loaded.name, local_files_only=True
    )
    qmoe.quantize_model(model, "nvfp4").save_pretrained(tmp_path / "out")
    torch.testing.assert_close(unused_in(tmp_path / "out"), unused_in(folder), rtol=0, atol=0)


def test_mlx_does_not_round_a_prediction_heads_norms(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_next"), tmp_path / "model")
    extra = {"mtp.layers.0.input_layernorm.weight": (torch.arange(192) / 1024).bfloat16()}
    save_file(tensors_in(tiny("qwen3_next")) | extra, folder / "model.safetensors")
    qmoe.from_pretrained(folder, "int8-g64").save_pretrained(folder, format="mlx")
    torch.testing.assert_close(unused_in(folder), extra, rtol=0, atol=0, check_dtype=False)


def test_the_kv_caches_scheme_is_saved_too(tiny, tmp_path):
    qmoe.from_pretrained(tiny("mixtral"), "nvfp4").save_pretrained(tmp_path)
    config, scheme = config_in(tmp_path), {"num_bits": 8, "type": "float", "strategy": "tensor"}
    config["quantization_config"]["kv_cache_scheme"] = scheme
    (tmp_path / "config.json").write_text(json.dumps(config))
    qmoe.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert config_in(tmp_path)["quantization_config"]["kv_cache_scheme"] == scheme


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe", "nemotron_h"])
def test_a_float_model_is_saved_as_transformers_saves_it(family, tiny, tmp_path):
    qmoe.from_pretrained(tiny(family), dtype="float32").save_pretrained(tmp_path)
    assert_matches(stock(tmp_path), tiny(family))


@pytest.mark.parametrize("size", [0, -1, "much", "5 parsecs", None, 10**30])
def test_a_bad_shard_size(size, tmp_path):
    with pytest.raises(QmoeError, match=r"shard.size"):
        qmoe.quantize_model(small_llama(0), "int4-g64").save_pretrained(tmp_path, max_shard_size=size)


@pytest.mark.parametrize(
    ("family", "in_place", "recipe"),
    [
        ("qwen3_moe", False, "default: int4-g64"),
        ("qwen3_moe", False, "default: int4-g64-sym"),
        ("granitemoe", True, "default: mxfp4"),
        ("mixtral", True, "default: mxfp8"),
        ("qwen3_moe", False, "default: mxfp4\nembeddings: int8-g64-sym"),
        ("qwen3_moe", False, "default: nvfp4"),
        ("qwen3_moe", True, "default: fp8-tensor"),
        ("mixtral", False, "default: fp8-channel"),
        ("gpt_oss", False, "default: fp8-block"),
        ("deepseek_v3", False, "default: int4-g64"),
        ("deepseek_v3", True, "default: int3-g128-zp"),
    ],
)
def test_saving_writes_what_convert_writes(family, in_place, recipe, tiny, out, tmp_path):
    source, file, saved = tiny(family), tmp_path / "recipe.yaml", tmp_path / "saved"
    file.write_text(recipe)
    convert(source, out, file, Options(search=False))
    model = (
        qmoe.quantize_model(qmoe.from_pretrained(source), file)
        if in_place
        else qmoe.from_pretrained(source, file)
    )
    model.save_pretrained(saved)
    for key in ("quantization_config", "transformers_weights"):
        assert config_in(saved).get(key) == config_in(out).get(key)
    for name in ("README.md", "qmoe-recipe.yaml"):
        assert (saved / name).read_text() == (out / name).read_text()
    ours, theirs = tensors_in(saved), tensors_in(out)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (ours[name], tensor))), name


@pytest.mark.parametrize("change", ["trained", "deleted"])
def test_a_float_embedding_is_the_models_own_unless_the_source_still_has_it(change, tiny, tmp_path):
    source = shutil.copytree(tiny("qwen3_moe"), tmp_path / "source")
    model = qmoe.from_pretrained(source)
    table = model.model.embed_tokens.weight.data
    table *= 2 if change == "trained" else 1
    qmoe.quantize_model(model, "mxfp4")
    if change == "deleted":
        shutil.rmtree(source)
    model.save_pretrained(tmp_path / "saved")
    saved = tensors_in(tmp_path / "saved")["model.embed_tokens.weight"]
    # Half a step of 8 bits, and a rounding to bfloat16.
    torch.testing.assert_close(saved, table, rtol=2**-8, atol=float(table.abs().max()) / 250)


def test_the_folders_own_card_stays_under_ours(tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\nMy notes\n")
    model = qmoe.quantize_model(small_llama(0), "int4-g64")
    for _ in range(2):
        model.save_pretrained(tmp_path)
    card = huggingface_hub.ModelCard.load(tmp_path / "README.md")
    assert card.data.license == "mit" and card.text.endswith("My notes\n")
    assert card.text.count("--quantization qmoe") == 1
