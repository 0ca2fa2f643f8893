import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError, pack, quantize
from qmoe_plugin.checkpoint.raw import RawTensor
from qmoe_plugin.cli.app import app
from tests.checkpoint.folders import write_folder
from tests.checkpoint.published import FIXTURES
from tests.transformers.outputs import assert_matches

OWN_CODE = {"architectures": ["Novel"], "auto_map": {"AutoModel": "novel.Novel"}}


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)


def test_json_describes_each_group_without_reading_a_tensor(monkeypatch):
    folder = FIXTURES / "granitemoe-mlx-mxfp4"
    monkeypatch.delattr(RawTensor, "read")
    result = inspect(folder, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["dialect"], report["problems"]) == (0, "mlx", [])
    assert report["bytes"] == sum(x.nbytes for x in load_file(folder / "model.safetensors").values())
    assert report["parameters"] == 256 * 128 + 2 * (8 * 3 * 192 * 128 + 384 * 128 + 8 * 128) + 5 * 128
    groups = {group.pop("modules"): group for group in report["groups"]}
    assert groups["model.layers.*.block_sparse_moe.experts.*.gate_proj"] == {
        "count": 16,
        "shape": [192, 128],
        "scheme": "mxfp4",
        "activations": None,
        "bits_per_weight": 4.25,
        "bytes": 16 * 192 * (64 + 4),
        "kernel": pack(quantize(torch.ones(4, 192, 128), "mxfp4").to(report["device"])).kernel,
    }
    assert groups["model.layers.*.block_sparse_moe.router.layer"]["scheme"] == "int8-g64"


def test_the_table_shows_schemes_and_a_verdict():
    lines = [line.split() for line in inspect(FIXTURES / "qwen3moe-ct-nvfp4").stdout.splitlines()]
    assert ["model.layers.*.mlp.experts.*.up_proj", "8", "nvfp4", "nvfp4", "4.50"] in [x[:5] for x in lines]
    assert lines[-1][0] == "Nothing"


@pytest.mark.parametrize(
    "removed", ["model.norm.weight", "model.layers.1.mlp.experts.3.up_proj.weight_global_scale"]
)
def test_what_would_stop_the_load_is_reported(removed, tmp_path):
    folder = shutil.copytree(FIXTURES / "qwen3moe-ct-nvfp4", tmp_path / "model")
    tensors = {
        name: x.clone() for name, x in load_file(folder / "model.safetensors").items() if name != removed
    }
    save_file(tensors, folder / "model.safetensors")
    result = inspect(folder, "--json")
    (problem,) = json.loads(result.stdout)["problems"]
    assert result.exit_code == 1 and problem.startswith(f"{removed} is missing")
    assert f"problem: {removed} is missing" in inspect(folder).stdout


def test_names_stay_text_and_an_unknown_family_is_only_a_note(tmp_path):
    tensors = {"[bold]a[/red]:smile:.weight": torch.ones(2, 2), "\x1b[2Jb.weight": torch.ones(2, 2)}
    result = inspect(write_folder(tmp_path, tensors, model_type="[/x]", **OWN_CODE))
    assert result.exit_code == 0 and "\x1b" not in result.stdout
    assert "[bold]a[/red]:smile:" in result.stdout and "note: " in result.stdout


@pytest.mark.parametrize(
    ("config", "generation", "cause"),
    [
        ({"model_type": "novel"}, "{}", None),
        ({"model_type": "novel", "architectures": None}, "{}", "does not know the `model_type` 'novel'"),
        pytest.param(
            {"model_type": "novel", "architectures": ["Novel"]}, "{}", "'novel'", marks=pytest.mark.slow
        ),
        ({}, "{", "generation_config.json is not valid JSON"),
        ({"quantization_config": {"quant_method": "exl3"}}, "{}", "is EXL3"),
    ],
)
def test_it_passes_just_what_loads(config, generation, cause, tmp_path):
    folder = shutil.copytree(FIXTURES / "qwen3moe-quark-int", tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    (folder / "generation_config.json").write_text(generation)
    problems = json.loads(inspect(folder, "--json").stdout)["problems"]
    if cause is None:
        assert problems == []
        assert_matches(qmoe.from_pretrained(folder, dtype=torch.float32), folder)
        return
    assert cause in problems[0]
    with pytest.raises(QmoeError, match=cause):
        qmoe.from_pretrained(folder)


def test_the_speed_under_a_budget(tiny):
    result = inspect(tiny("qwen3_moe"), "--recipe", "int4-g64", "--expert-memory", "400kB")
    assert result.exit_code == 0 and "With expert_memory at 0.400 MB of 0.829 MB, and " in result.stdout
    assert "offloads nothing" in inspect(tiny("qwen3_moe"), "--expert-memory", "1GB").stdout
