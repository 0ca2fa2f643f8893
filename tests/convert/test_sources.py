"""A source is converted whole, from one version of its files, or not at all."""

import json
import os
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.convert.job import convert
from qmoe_plugin.convert.kept import KeptWeight
from qmoe_plugin.convert.planned import PlannedWeight
from tests.convert.folders import Q_PROJ, config_in, files_in, tensors_in

CARRIED = """tokenizer.model.v3 LICENCE USE_POLICY 1_Pooling/config.json 2_Dense/model.safetensors a/b/c.png
adapter_model.safetensors training_args.bin original/params.json model.py"""
LEFT = """pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json consolidated.safetensors tiny-q4.gguf
original/consolidated.00.pth model.fp16.safetensors qmoe-recipe.yaml .gitattributes .git/HEAD a/.token"""


@pytest.fixture
def copy(source, tmp_path):
    return shutil.copytree(source, tmp_path / "source")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_in(folder) | changes))


def add_files(folder):
    for name in (CARRIED + " " + LEFT).split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def assert_carried_or_named(folder, out, notes):
    before, after = files_in(folder), files_in(out)
    assert all(after[name] == before[name] for name in CARRIED.split())
    assert before.keys() - after.keys() == set(LEFT.split()) - {"qmoe-recipe.yaml"}
    assert after["qmoe-recipe.yaml"] == b"default: mxfp4\n"
    named = {name for note in notes for name in note.partition(": ")[2].split(", ")}
    assert named == set(LEFT.replace(".git/HEAD", ".git").split())
    index = json.loads(after["model.safetensors.index.json"])
    assert set(index["weight_map"].values()) == {"model.safetensors"}


def test_every_other_file_is_carried_or_named(copy, out):
    add_files(copy)
    assert_carried_or_named(copy, out, convert(copy, out, "mxfp4").notes)


def test_so_is_every_file_on_the_hub(copy, out, tmp_path, monkeypatch):
    def download(repo_id, revision, cache_dir, token, local_files_only, tqdm_class, **patterns):
        for name in filter_repo_objects(files_in(copy), **patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            if not (cache / name).exists():
                shutil.copy(copy / name, cache / name)
        return str(cache)

    cache = tmp_path / "cache"
    add_files(copy)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: list(files_in(copy)))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_carried_or_named(copy, out, convert("someone/tiny", out, "mxfp4").notes)
    assert not (cache / "consolidated.safetensors").exists()


def test_outputs_inside_the_source_are_not_carried(copy, source):
    convert(copy, copy / "first", "mxfp4")
    (note,) = convert(copy, copy / "second", "nvfp4").notes
    assert files_in(copy / "second").keys() == {*files_in(source), "README.md", "qmoe-recipe.yaml"}
    assert note.endswith(": first")


@pytest.mark.parametrize(
    ("dropped", "added", "config", "cause"),
    [
        ("1.self_attn.o_proj", {}, {}, r"1\.self_attn\.o_proj\.weight is missing"),
        ("model.norm", {}, {}, r"model\.norm\.weight is missing"),
        ("1.mlp.experts", {}, {}, r"1\.mlp\.experts\S* is missing"),
        ("lm_head", {}, {}, r"lm_head\.weight is missing"),
        ("-", {"model.stray": torch.ones(1)}, {}, "stray has no place"),
        ("-", {f"{Q_PROJ}.weight": torch.ones(64, 128)}, {}, r"config\.json implies \[128, 128\]"),
        ("-", {}, {"num_hidden_layers": 3}, r"layers\.2\.\S+ is missing"),
    ],
)
def test_tensors_that_do_not_fit_the_config(dropped, added, config, cause, source, copy, out):
    kept = {name: x for name, x in tensors_in(source).items() if dropped not in name}
    save_file(kept | added, copy / "model.safetensors")
    edit_config(copy, **config)
    with pytest.raises(QmoeError, match=cause):
        convert(copy, out, "mxfp4")
    assert os.listdir(out.parent) == ["source"]


@pytest.mark.parametrize("config", [{"model_type": "novel"}, {"hidden_act": "tanh"}])
def test_a_model_that_only_other_engines_run_is_converted_with_a_note(config, copy, out):
    edit_config(copy, **config)
    assert "not matched with a model" in convert(copy, out, "mxfp4").notes[0]


@pytest.mark.parametrize("dropped", ["1.self_attn.o_proj", "0.self_attn.q_proj", "1.mlp.experts.2.up_proj"])
def test_such_a_model_is_refused_if_one_layer_lacks_a_projection(dropped, source, copy, out):
    save_file({k: x for k, x in tensors_in(source).items() if dropped not in k}, copy / "model.safetensors")
    edit_config(copy, model_type="novel")
    with pytest.raises(QmoeError, match=f"{dropped}.* is missing"):
        convert(copy, out, "mxfp4")


def test_its_layers_may_share_keys_and_values(source, copy, out):
    shared = ("1.self_attn.k_proj", "1.self_attn.v_proj")
    kept = {name: x for name, x in tensors_in(source).items() if not any(part in name for part in shared)}
    save_file(kept, copy / "model.safetensors")
    edit_config(copy, model_type="novel")
    assert "not matched with a model" in convert(copy, out, "mxfp4").notes[0]


def test_a_table_that_older_transformers_saved_is_carried(source, copy, out):
    save_file(tensors_in(source) | {"model.position_ids": torch.arange(8)[None]}, copy / "model.safetensors")
    convert(copy, out, "mxfp4")
    assert tensors_in(out)["model.position_ids"].tolist() == [list(range(8))]


def replace_weights(folder):
    save_file({name: 2 * x for name, x in tensors_in(folder).items()}, folder / "next", {"format": "pt"})
    (folder / "next").replace(folder / "model.safetensors")


def overwrite_and_keep_the_time(folder):
    before = (path := folder / "model.safetensors").stat()
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("last", [Q_PROJ, "model.layers.1.self_attn.v_proj"])
@pytest.mark.parametrize(
    "change",
    [
        replace_weights,
        overwrite_and_keep_the_time,
        lambda folder: edit_config(folder, rms_norm_eps=0.5),
        lambda folder: (folder / "tokenizer.json").write_text("{}"),
    ],
)
def test_a_source_that_changes(change, last, copy, out, monkeypatch):
    def make(self, original=PlannedWeight.make):
        made = original(self)
        if self.name == last:
            change(copy)
        return made

    monkeypatch.setattr(PlannedWeight, "make", make)
    with pytest.raises(QmoeError, match="changed while"):
        convert(copy, out, "mxfp4", shard_bytes=100_000, calibration="none")
    assert not out.exists()


def test_a_source_that_changes_during_the_default_calibration(copy, out, monkeypatch):
    def keep(self, made, original=KeptWeight.keep):
        if self.name == Q_PROJ:
            replace_weights(copy)
        return original(self, made)

    monkeypatch.setattr(KeptWeight, "keep", keep)
    with pytest.raises(QmoeError, match="changed while"):
        convert(copy, out, "mxfp4", tokens=64)
    assert not out.exists()


def test_no_reader_mixes_two_versions(copy):
    checkpoint = open_checkpoint(copy)
    replace_weights(copy)
    with pytest.raises(QmoeError, match=r"model\.safetensors changed"):
        checkpoint.weights[Q_PROJ].read()
