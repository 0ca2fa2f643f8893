"""What `qmoe inspect --recipe` and `qmoe convert --dry-run` predict from headers."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import checkpoint_from_tensors, open_checkpoint
from qmoe_plugin.checkpoint.raw import RawTensor
from qmoe_plugin.cli.app import app
from qmoe_plugin.convert.forecast import dry_run
from qmoe_plugin.convert.job import convert
from qmoe_plugin.convert.plan import Options
from qmoe_plugin.convert.request import Request
from qmoe_plugin.evaluate import footprint
from qmoe_plugin.loading.recipe import SHIPPED
from tests.convert.folders import IDS, files_in, tensors_in


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("dialect", "recipe"),
    [("float", x) for x in (*SHIPPED, "int4-g64-zp", "fp8-block", "nvfp4")] + [("ct-nvfp4", "nvfp4")],
)
def test_sizes_are_within_one_percent(dialect, recipe, tiny, out, monkeypatch):
    source = tiny("qwen3_moe", dialect)
    with monkeypatch.context() as patch:
        patch.delattr(RawTensor, "read")
        (forecast,) = json.loads(run("inspect", source, "--recipe", recipe, "--json").stdout)["recipes"]
        planned = dry_run(Request(source, out, recipe)).output
    assert not list(out.parent.iterdir())
    done = convert(source, out, recipe, Options(search=False))
    assert forecast["bytes"] == pytest.approx(sum(x.nbytes for x in tensors_in(out).values()), rel=0.01)
    assert planned.nbytes == pytest.approx(sum(map(len, files_in(out).values())), rel=0.01)
    assert (forecast["format"], planned.format, planned.weights) == (done.format, done.format, done.weights)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "qwen3_next", "nemotron_h", "llama"])
@torch.no_grad()
def test_active_parameters_and_kv_bytes_are_those_of_transformers(family, tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny(family))
    found = footprint.footprint_of(open_checkpoint(tiny(family)))
    layers = model(IDS[:, :3], use_cache=True).past_key_values.layers
    cached = [x for layer in layers for x in (getattr(layer, key, None) for key in ("keys", "values"))]
    assert 3 * found.kv_bytes_per_token == sum(x.nbytes for x in cached if x is not None)
    # A token takes two of four experts.
    counts = [x.numel() // (2 if ".experts." in name else 1) for name, x in model.named_parameters()]
    counts += [x.numel() for name, x in model.named_buffers() if name.endswith("correction_bias")]
    assert found.active_parameters == sum(counts)


def test_latent_fused_and_unknown_attention():
    def kv_bytes(name, rows):
        config = {"num_attention_heads": 8, "num_key_value_heads": 2, "dtype": "bfloat16"}
        tensors = {f"model.layers.0.self_attn.{name}.weight": torch.ones(rows, 32)}
        return footprint.footprint_of(checkpoint_from_tensors(config, tensors)).kv_bytes_per_token

    assert kv_bytes("kv_a_proj_with_mqa", 512 + 64) == 576 * 2
    assert kv_bytes("qkv_proj", 12 * 16) == 2 * 2 * 16 * 2
    assert kv_bytes("novel", 64) is None


def test_a_float_model_gets_a_table_that_says_what_fits(source, out, monkeypatch):
    # Two layers cache keys and values of 128 bfloat16 each.
    monkeypatch.setattr(footprint, "memory_of", lambda device: 2_000_000_000 + 4096 * 1024 + 900_000)
    shown = run("inspect", source).stdout
    rows = {words[0]: words for words in map(str.split, shown.splitlines()) if words}
    assert "1,024 bytes of KV cache" in shown and "It does not fit in this machine's 2,005.1 MB" in shown
    assert set(SHIPPED) < set(rows) and (rows["int8-g64"][-3], rows["int4-g64"][-3]) == ("no", "yes")
    assert "It fits in" in run("convert", source, out, "--recipe=int4-g64", "--dry-run").stdout
    assert "It does not fit" in run("convert", source, out, "--bits=8", "--dry-run").stdout
    assert not out.exists()


def test_only_recipes_that_apply_are_listed(tiny):
    def listed(folder):
        return [x["recipe"] for x in json.loads(run("inspect", folder, "--json").stdout)["recipes"]]

    assert listed(tiny("llama")) == ["int8-g64", "int4-g64"] and not listed(tiny("qwen3_moe", "ct-nvfp4"))
    result = run("inspect", tiny("llama"), "--recipe=int3-small")
    assert result.exit_code == 1 and "'*.experts' matches no weight" in result.stdout


def test_a_dry_run_refuses_what_a_real_one_would(source, out):
    with pytest.raises(QmoeError, match="already exists"):
        dry_run(Request(source, source, "int4-g64"))
    with pytest.raises(QmoeError, match="budget cannot be met"):
        dry_run(Request(source, out, size=1000))
    assert 640_000 < dry_run(Request(source, out, size=700_000)).output.nbytes <= 700_000
