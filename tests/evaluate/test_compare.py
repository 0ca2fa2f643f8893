"""`qmoe compare`, and the two commands as they are typed."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.cli.app import app
from qmoe_plugin.evaluate.quality import compare
from qmoe_plugin.evaluate.text import read_windows
from tests.convert.folders import tensors_in

TEXT = "Grüße: a quick brown fox,\nand 12 lazy dogs. " * 4 + "End."


def changed(source, folder, change):
    shutil.copytree(source, folder)
    tensors = {name: change(name, x) for name, x in tensors_in(source).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


@torch.no_grad()
def test_figures_equal_those_from_stock_transformers(source, text, tmp_path):
    noisy = changed(source, tmp_path / "noisy", lambda name, x: x * (1 + 0.2 * torch.randn_like(x)))
    ids = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids
    base, other = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
            ids[:, :-1], output_router_logits=True, output_hidden_states=True
        )
        for folder in (source, noisy)
    )
    p, q = (outputs.logits[0].double().log_softmax(-1) for outputs in (base, other))
    routes = [torch.cat(outputs.router_logits).topk(2).indices.tolist() for outputs in (base, other)]
    first, second = (outputs.hidden_states[1][0] for outputs in (base, other))

    comparison = compare(source, [noisy], text)
    itself, found = comparison.models
    assert comparison.tokens == len(p)
    assert (itself.kl_divergence, itself.top1_agreement, itself.router_agreement) == (0, 1, 1)
    assert found.kl_divergence == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-3)
    assert found.top1_agreement == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).double().mean()))
    assert found.perplexity == pytest.approx(math.exp(-q[range(len(q)), ids[0, 1:]].mean()), rel=1e-4)
    shared = [len(set(a) & set(b)) / 2 for a, b in zip(*routes, strict=True)]
    assert found.router_agreement == pytest.approx(sum(shared) / len(shared)) and found.router_agreement < 1
    errors = (second - first).norm(dim=1) / first.norm(dim=1)
    assert found.layer_errors[0] == pytest.approx(float(errors.median()), rel=1e-3)


def test_the_map_shows_which_expert_differs(source, text, tmp_path):
    target = "model.layers.1.mlp.experts.2.down_proj.weight"
    other = changed(source, tmp_path / "other", lambda name, x: x * 2 if name == target else x)
    found = compare(source, [other], text, by_expert=True).models[1]
    assert found.expert_errors == [[0, 0, 0, 0], [0, 0, pytest.approx(1), 0]]


def test_batches_change_nothing(source, tmp_path, monkeypatch):
    other = changed(source, tmp_path / "other", lambda name, x: x * 1.1)
    whole = compare(source, [other], tokens=1100).models[1]
    monkeypatch.setattr("qmoe_plugin.evaluate.quality._BATCH_TOKENS", 512)
    parts = compare(source, [other], tokens=1100).models[1]
    assert (parts.kl_divergence, parts.perplexity) == pytest.approx(
        (whole.kl_divergence, whole.perplexity), 1e-4
    )


def test_the_commands(source, text, tmp_path):
    out, plot = tmp_path / "[red]$_^$", tmp_path / "plot.png"
    assert "mlx" in run("convert", source, out, "--size", "0.7MB", "--calibrate", text)
    report = json.loads(run("compare", source, out, "--text", text, "--json", "--plot", plot))
    assert [model["format"] for model in report["models"]] == ["float", "mlx"]
    assert plot.read_bytes().startswith(b"\x89PNG")
    table = "".join(run("compare", source, out, "--text", text).split())
    assert f"{report['models'][1]['kl_divergence']:.3g}" in table and "$_^$" in table and "red]" in table


def test_a_dense_model_with_no_tokenizer(tiny, text, tmp_path):
    run("convert", tiny("llama"), tmp_path / "out", "--recipe", "nvfp4")
    assert "as bytes" in run(
        "compare", tiny("llama"), tmp_path / "out", "--tokens", 50, "--plot", tmp_path / "p.svg"
    )
    with pytest.raises(QmoeError, match="has no tokenizer"):
        compare(tiny("llama"), [tmp_path / "out"], text)


def test_another_model_is_refused(source, tiny):
    with pytest.raises(QmoeError, match="its model_type is llama, not qwen3_moe"):
        compare(source, [tiny("llama")])


def test_text_as_windows_saves_it_gives_the_same_tokens(source, text):
    clean = read_windows(text, open_checkpoint(source), 999).ids
    text.write_bytes((TEXT + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert torch.equal(read_windows(text, open_checkpoint(source), 999).ids, clean)


@pytest.mark.parametrize(
    ("data", "message"),
    [(TEXT.encode("latin-1"), "not UTF-8"), ("ab".encode("utf-16-le"), "not UTF-8"), (b" \n", "too short")],
    ids=["latin-1", "utf-16", "empty"],
)
def test_unusable_text_is_refused(data, message, source, text):
    text.write_bytes(data)
    with pytest.raises(QmoeError, match=message):
        compare(source, [source], text)
