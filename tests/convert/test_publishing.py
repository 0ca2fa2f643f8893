"""The card, the recipe file and the commands that `qmoe convert` prints."""

import html
import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.cli.app import app
from qmoe_plugin.cli.showing import argument
from qmoe_plugin.convert.card import card_text
from qmoe_plugin.convert.job import convert
from qmoe_plugin.convert.plan import Options, plan
from qmoe_plugin.loading.recipe import load_recipe
from tests.convert.folders import IDS, logits_of

TEXT = "# Tiny\n\nGrüße.\r\n\n---\n\n| Quality | its own |\n"
FRONT = "---\nlicense: mit\ntags: [chat]\nbase_model: a/pretrained\nlibrary_name: x\nmodel-index: []\n---\n"
NAMES = ["a b", "--help", "$(echo x);'\"`y`", "<b>[a](b)|*c*_d_ &amp;", "no: #x", "a\n---\n\x1b[2J"]


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def printed(output, program):
    (line,) = (line for line in output.splitlines() if f": {program} " in line)
    return shlex.split(line.partition(": ")[2])[1:]


@pytest.fixture
def card(source, tmp_path):
    writer = plan(open_checkpoint(source), load_recipe("int4-g64"), Options())

    def card(text=b"", name="tiny", hub_id=None):
        (tmp_path / name).mkdir()
        (tmp_path / name / "README.md").write_bytes(text)
        return ModelCard(card_text(writer, 1000, tmp_path / name, hub_id, None))

    return card


def test_the_card_is_above_the_sources_and_a_second_conversion_replaces_it(source, out, tmp_path):
    copy = shutil.copytree(source, tmp_path / "tiny")
    (copy / "README.md").write_bytes((FRONT + TEXT).encode())
    convert(copy, out, "nvfp4-experts-fp8")
    assert load_recipe(out / "qmoe-recipe.yaml") == load_recipe("nvfp4-experts-fp8")
    first = ModelCard.load(out / "README.md")
    assert first.data.to_dict() == {"license": "mit", "tags": ["chat", "qmoe", "compressed-tensors"]}
    assert (
        first.text.endswith(TEXT)
        and "not stock transformers" in first.text
        and str(tmp_path) not in first.text
    )
    convert(out, tmp_path / "again", "int4-g64", Options(search=False))
    second = ModelCard.load(tmp_path / "again/README.md")
    assert second.data.tags == ["chat", "qmoe", "mlx"] and second.text.endswith(TEXT)
    assert second.text.count("vllm serve") == 1 and "nvfp4" not in second.text


@pytest.mark.parametrize("hub_id", ["someone/tiny", "1.5", "null"])
def test_a_hub_id_is_the_base_model(hub_id, card):
    data = card(FRONT.encode(), hub_id=hub_id).data
    assert (data.base_model, data.base_model_relation) == (hub_id, "quantized")


@pytest.mark.parametrize("front", [b"a: [", b"- a", b"1: 2", b"a: &x [1]\nb: *x", b"tags: 3", b"\xff: ["])
def test_front_matter_that_cannot_be_kept_stays_as_text(front, card):
    made = card(b"---\n" + front + b"\n---\nText")
    assert made.data.to_dict() == {"tags": ["qmoe", "mlx"]} and front.decode(errors="replace") in made.text


@pytest.mark.parametrize("name", NAMES)
def test_a_name_stays_text(name, card):
    page = MarkdownIt().enable("table").render(card(name=name).text)
    shown = html.escape(name if name.isprintable() else ascii(name), quote=False).replace('"', "&quot;")
    assert f"<h1><code>{shown}</code>" in page and f"<th><code>{shown}</code></th>" in page
    word = subprocess.check_output(["bash", "-c", f"printf '%s/' {argument(name)}"], text=True)
    assert Path(word) == Path(name) and not word.startswith("-") and argument(name).isprintable()


@pytest.mark.parametrize(
    ("family", "recipe", "warned"),
    [("granitemoe", "mxfp4", True), ("granitemoe", "int4-g64", False), ("qwen3_moe", "mxfp4", False)],
)
def test_what_transformers_would_misread_is_said(family, recipe, warned, tiny, out):
    shown = run("convert", tiny(family), out, "--recipe", recipe, "--no-search")
    assert ("stock transformers will refuse it" in shown) == warned
    assert ("not stock transformers" in (out / "README.md").read_text()) == (family == "granitemoe")


def test_compare_leaves_other_cards_alone(source):
    with pytest.raises(QmoeError, match="--card needs a folder"):
        run("compare", source, source, "--card")


@pytest.fixture
def walked(source, tmp_path, monkeypatch):
    """Inspect, convert and compare, each by the command that the one before printed."""
    monkeypatch.chdir(tmp_path)
    shown, out = run("inspect", source, "--recipe", "int4-attention-8bit"), "it's 4 $bit"
    converted = run(*(out if word == "OUT" else word for word in printed(shown, "qmoe")))
    figures = json.loads(run(*printed(converted, "qmoe"), "--tokens=128", "--json"))["models"][1]
    return Path(out), shown, converted, figures


def test_inspect_convert_compare(walked):
    out, shown, converted, figures = walked
    card = ModelCard.load(out / "README.md").text
    assert printed(converted, "vllm") == ["serve", str(out), "--quantization", "qmoe"]
    assert 0 < figures["kl_divergence"] < 0.05 and f"KL divergence {figures['kl_divergence']:.3g}," in card
    assert f"{figures['nbytes'] / 1e6:.3f} MB" in shown and "Not measured" not in card


@pytest.mark.engine
@pytest.mark.slow
def test_inspect_convert_compare_serve(walked, tmp_path):
    from tests.vllm.server import serving

    out, _, converted, _ = walked
    with serving(tmp_path, *printed(converted, "vllm")[1:], "--enforce-eager") as (client, model):
        reply = client.completions.create(
            model=model,
            prompt=IDS[0].tolist(),
            max_tokens=1,
            temperature=0,
            extra_body={"return_token_ids": True},
        )
    expected = logits_of(out)[0, -1].numpy()
    assert expected[reply.choices[0].token_ids[0]] == pytest.approx(expected.max(), rel=0.02)
