"""Damaged files, paths that leave the folder, and what reading costs."""

import json
import os
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.checkpoint.folder import INDEX
from tests.checkpoint.folders import open_matrix, write_folder

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4096\n"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def write_index(folder, **shards):
    (folder / INDEX).write_text(json.dumps({"weight_map": {f"{k}.weight": v for k, v in shards.items()}}))


def write_shards(folder):
    write_folder(folder, {"a.weight": torch.ones(8, 8)}, file=FIRST)
    write_folder(folder, {"b.weight": torch.full((8, 8), 2.0)}, file=SECOND)
    write_index(folder, a=FIRST, b=SECOND)
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_shards(tmp_path / "a [model] é")


def with_header(header, data=bytes(16)):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype="F32", shape=(2, 2), offsets=(0, 16)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><html>", "not a safetensors file"),
        (lambda data: bytes(len(data)), "header"),
        (lambda data: data + b"x", "1 bytes follow"),
        (lambda data: with_header([]), "header"),
        (lambda data: with_header({"b.weight": {"dtype": "F32"}}), "header"),
        (
            lambda data: with_header({"b.weight": entry(dtype="F6_E2M3")}),
            "b.weight has the unsupported dtype",
        ),
        (lambda data: with_header({"b.weight": entry(shape=(2, 3))}), "b.weight is F32"),
        (lambda data: with_header({"b.weight": entry(shape=(-2, -2))}), "b.weight has shape"),
        (lambda data: with_header({"b.weight": entry(shape=(0, 2**70), offsets=(0, 0))}), "b.weight is F32"),
        (lambda data: with_header({"b.weight": entry(), "c": entry()}), "c begins at byte 0"),
    ],
)
def test_a_damaged_shard_is_named_with_the_cause(folder, damage, cause):
    (folder / SECOND).write_bytes(damage((folder / SECOND).read_bytes()))
    with pytest.raises(QmoeError, match=f"{SECOND}.*{cause}"):
        open_checkpoint(folder)


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard_is_named(folder, with_index):
    (folder / SECOND).unlink()
    if not with_index:
        (folder / INDEX).unlink()
    with pytest.raises(QmoeError, match=f"{SECOND} is missing"):
        open_checkpoint(folder)


def test_a_tensor_that_is_not_where_the_index_says_is_named(folder):
    write_index(folder, a=FIRST, b=SECOND, c=FIRST)
    with pytest.raises(QmoeError, match=f"c.weight is missing.*{FIRST}"):
        open_checkpoint(folder)


def test_only_an_index_can_settle_two_copies_of_a_tensor(folder):
    write_folder(folder, {"a.weight": torch.ones(8, 8), "b.weight": torch.zeros(8, 8)}, file=FIRST)
    write_folder(folder, {"other": torch.ones(1)}, file="consolidated.safetensors")
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.weights["b"].read().codes == 2).all() and not checkpoint.tensors
    (folder / INDEX).unlink()
    with pytest.raises(QmoeError, match=r"b\.weight is in both"):
        open_checkpoint(folder)


@pytest.mark.parametrize("with_index", [True, False])
def test_a_single_file_beside_all_shards_is_refused(folder, with_index):
    write_folder(folder, {"a.weight": torch.zeros(8, 8), "b.weight": torch.zeros(8, 8)})
    if not with_index:
        (folder / INDEX).unlink()
    with pytest.raises(QmoeError, match=f"two sets of weights, model.safetensors and .*{FIRST}"):
        open_checkpoint(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "model-00001-of-00001.safetensors"])
def test_an_index_is_ignored_once_all_of_its_shards_are_gone(folder, file):
    (folder / FIRST).unlink()
    write_folder(folder, {"c.weight": torch.zeros(8, 8)}, file=file)
    with pytest.raises(QmoeError, match=f"{FIRST} is missing"):
        open_checkpoint(folder)
    (folder / SECOND).unlink()
    assert list(open_checkpoint(folder).raw) == ["c.weight"]


def test_a_single_file_may_be_one_of_the_shards(folder):
    (folder / FIRST).rename(folder / "model.safetensors")
    (folder / SECOND).rename(folder / "extra.safetensors")
    write_index(folder, a="model.safetensors", b="extra.safetensors")
    assert sorted(open_checkpoint(folder).weights) == ["a", "b"]


@pytest.mark.parametrize("copy", ["consolidated.safetensors", "consolidated-00001-of-00001.safetensors"])
def test_mistrals_second_layout_is_left_alone(folder, copy):
    write_folder(folder, {"other.weight": torch.ones(2, 2)}, file=copy)
    assert sorted(open_checkpoint(folder).weights) == ["a", "b"]
    (folder / INDEX).unlink()
    assert sorted(open_checkpoint(folder).weights) == ["a", "b"]
    (folder / FIRST).rename(folder / "model.safetensors")
    (folder / SECOND).unlink()
    assert sorted(open_checkpoint(folder).weights) == ["a"]


def test_a_shard_that_shrinks_after_opening_is_named(folder):
    checkpoint = open_checkpoint(folder)
    os.truncate(folder / SECOND, 100)
    with pytest.raises(QmoeError, match=f"{SECOND}.*truncated"):
        checkpoint.weights["b"].read()


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("content", [b'{"weight_map": ', b"[]", b"\xff\xff", LFS_POINTER])
def test_damaged_json_is_named(folder, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(QmoeError, match=name):
        open_checkpoint(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_reads_the_same(folder, encoding):
    (folder / "config.json").write_bytes('{\r\n"model_type": "é"\r\n}'.encode(encoding))
    assert open_checkpoint(folder).config == {"model_type": "é"}


def test_wrong_paths_get_the_cause(folder):
    with pytest.raises(QmoeError, match="does not exist"):
        open_checkpoint(str(folder / "absent"))
    with pytest.raises(QmoeError, match="give the folder"):
        open_checkpoint(folder / FIRST)
    with pytest.raises(QmoeError, match=r"config\.json is missing"):
        open_checkpoint(folder.parent)


def test_a_pickle_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(QmoeError, match=r"pytorch_model\.bin is a pickle"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder"])
def test_no_path_in_an_index_leaves_the_folder(folder, way):
    outside = (folder / SECOND).rename(folder.parent / SECOND)
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(folder.parent)
    names = {
        "parent": f"../{SECOND}",
        "absolute": str(outside),
        "link": "link",
        "linked folder": f"up/{SECOND}",
    }
    write_index(folder, a=FIRST, b=names[way])
    with pytest.raises(QmoeError, match="outside the checkpoint's folder"):
        open_checkpoint(folder)


def test_a_model_in_the_hubs_cache_opens_offline_by_id_or_path(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    snapshot = write_shards(repository / "snapshots" / commit)
    for name in ("blobs", "refs"):
        (repository / name).mkdir()
    (repository / "refs" / "main").write_text(commit)
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(repository / "blobs" / str(number))
        path.symlink_to(f"../../blobs/{number}")
    for checkpoint in (open_checkpoint(snapshot), open_checkpoint("someone/tiny", cache_dir=tmp_path)):
        assert checkpoint.folder == snapshot and (checkpoint.weights["b"].read().codes == 2).all()
    with pytest.raises(QmoeError, match="someone/absent is not a folder, and could not be fetched"):
        open_checkpoint("someone/absent", cache_dir=tmp_path)


def test_the_digest_follows_the_config_and_headers(tmp_path):
    def digest(tensor, **config):
        return open_checkpoint(write_folder(tmp_path, {"a.weight": tensor}, **config)).digest

    ones = torch.ones(2, 4)
    assert digest(ones) == digest(ones * 2)
    assert len({digest(ones), digest(ones.T), digest(ones.half()), digest(ones, top_k=2)}) == 4


def counter(file, key):
    return int(re.search(rf"{key}:\s+(\d+)", Path(f"/proc/self/{file}").read_text())[1])


@linux_only
@pytest.mark.parametrize(
    ("rows", "columns"), [(range(64, 128), range(8192)), (range(256), range(2048, 4096))]
)
def test_a_share_reads_only_its_bytes(rows, columns, tmp_path):
    weight = torch.randn(256, 8192)
    stored = open_matrix(tmp_path, {"weight": weight})
    before = counter("io", "rchar")
    share = stored.read(rows, columns).codes
    assert counter("io", "rchar") - before < 1.05 * weight.nbytes / 4
    assert torch.equal(share, weight[rows.start : rows.stop, columns.start : columns.stop])
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def count_calls(function):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


def test_opening_grows_linearly_with_the_number_of_tensors(tmp_path):
    parts = {"weight": torch.zeros(1, 1, dtype=torch.float8_e4m3fn), "weight_scale": torch.ones(())}

    def work(layers, experts):
        tensors = {
            f"layers.{layer}.mlp.experts.{expert}.{role}_proj.{suffix}": part
            for layer in range(layers)
            for expert in range(experts)
            for role in ("gate", "up", "down")
            for suffix, part in parts.items()
        }
        write_folder(tmp_path, tensors, {"quant_method": "fp8"})
        return count_calls(lambda: open_checkpoint(tmp_path))

    small = work(4, 8)
    assert work(40, 8) < 11 * small and work(4, 80) < 11 * small
