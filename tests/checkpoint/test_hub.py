"""What is fetched from the hub, which a local folder stands in for."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.checkpoint.folder import INDEX
from tests.checkpoint.folders import write_folder
from tests.checkpoint.published import FIXTURES, all_matrices


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote, local = tmp_path / "remote", tmp_path / "local"
    tokens = []  # One for each request.

    def list_files(repo_id, revision, token):
        tokens.append(token)
        return [str(path.relative_to(remote)) for path in remote.rglob("*") if path.is_file()]

    def download(repo_id, revision, cache_dir, token, local_files_only, tqdm_class, **patterns):
        local.mkdir(exist_ok=True)
        if local_files_only:
            return str(local)
        for name in filter_repo_objects(list_files(repo_id, revision, token), **patterns):
            shutil.copy(remote / name, local / name)
        return str(local)

    def header(repo_id, name, revision, token):
        tokens.append(token)
        return huggingface_hub.parse_local_safetensors_file_metadata(remote / name)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    return SimpleNamespace(
        remote=remote, tokens=tokens, fetched=lambda: {path.name for path in local.iterdir()}
    )


@pytest.mark.parametrize("file", ["model.safetensors", "gptq_model-4bit.safetensors"])
def test_only_what_the_model_needs_is_fetched(hub, file):
    write_folder(hub.remote, {"a.weight": torch.ones(2, 2)}, file=file)
    write_folder(hub.remote / "original", {"a.weight": torch.zeros(2, 2)})
    for name in ("tokenizer.json", "pytorch_model.bin", "model.gguf"):
        (hub.remote / name).write_text("{}")
    assert open_checkpoint("someone/tiny").weights["a"].read().codes.all()
    assert hub.fetched() == {"config.json", "tokenizer.json", file}


@pytest.mark.parametrize("headers_only", [False, True])
def test_a_stale_index_is_ignored_and_two_sets_of_weights_are_refused(hub, headers_only):
    shard = "model-00001-of-00001.safetensors"
    write_folder(hub.remote, {"new.weight": torch.ones(2, 2)})
    (hub.remote / INDEX).write_text(json.dumps({"weight_map": {"old.weight": shard}}))
    assert list(open_checkpoint("someone/tiny", headers_only=headers_only).weights) == ["new"]
    write_folder(hub.remote, {"old.weight": torch.ones(2, 2)}, file=shard)
    with pytest.raises(QmoeError, match=f"model.safetensors and .*{shard}"):
        open_checkpoint("someone/tiny", headers_only=headers_only)


@pytest.mark.parametrize("headers_only", [False, True])
def test_every_request_has_the_token(hub, headers_only):
    write_folder(hub.remote, {"a.weight": torch.ones(2, 2)})
    open_checkpoint("someone/tiny", headers_only=headers_only, token="made-up")
    assert set(hub.tokens) == {"made-up"}


@pytest.mark.parametrize("headers_only", [False, True])
def test_local_files_only_makes_no_request(hub, headers_only):
    write_folder(hub.remote, {"a.weight": torch.ones(2, 2)})
    for missing in ("config.json", "safetensors"):
        hub.tokens.clear()
        with pytest.raises(QmoeError, match=missing):
            open_checkpoint("someone/tiny", headers_only=headers_only, local_files_only=True)
        assert not hub.tokens
        open_checkpoint("someone/tiny", headers_only=True)


def test_an_unsupported_format_is_refused_before_its_weights_are_fetched(hub):
    write_folder(hub.remote, {"a.weight": torch.ones(2, 2)}, {"quant_method": "hqq"})
    with pytest.raises(QmoeError, match="hqq"):
        open_checkpoint("someone/tiny")
    assert hub.fetched() == {"config.json"}


@pytest.mark.parametrize("name", ["qwen3moe-ct-int4-asym", "qwen3moe-gptq-actorder", "granitemoe-mlx-mxfp4"])
def test_headers_alone_describe_the_same_checkpoint(hub, name):
    def description(checkpoint):
        return checkpoint.digest, {x.name: (x.shape, x.scheme) for x in all_matrices(checkpoint).values()}

    shutil.copytree(FIXTURES / name, hub.remote)
    remote = open_checkpoint("someone/tiny", headers_only=True)
    assert description(remote) == description(open_checkpoint(FIXTURES / name))
    assert not remote.has_data and "model.safetensors" not in hub.fetched()
