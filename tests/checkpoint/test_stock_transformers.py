"""On what qmoe writes, stock transformers gives qmoe's logits or raises."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import qmoe_plugin as qmoe
from qmoe_plugin.convert.job import convert
from qmoe_plugin.convert.plan import Options
from tests.convert.folders import IDS, config_in, logits_of
from tests.tiny import relative_error

CT = "compressed-tensors"
MISREAD = ["nvfp4", 'int4-g64-sym\nmodules: {"*.down_proj": int8-g64-sym}']
MISREAD += ['int4-g64-sym\nmodules: {"*.mlp.gate": int8-g64-sym}']


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def written(source, out, tmp_path):
    def write(recipe, format=CT):
        (tmp_path / "recipe.yaml").write_text(f"default: {recipe}")
        convert(source, out, tmp_path / "recipe.yaml", Options(format))
        return out

    return write


@torch.no_grad()
def stock_error(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return relative_error(model(IDS).logits.float(), logits_of(folder))


@pytest.mark.parametrize(
    ("recipe", "format"),
    [
        ("int4-g64-sym", CT),
        ('int4-g64-sym\nmodules: {"*.self_attn": nvfp4}', CT),
        *(slow(name, CT) for name in ("mxfp4", "fp8-channel", "fp8-tensor", "int3-g64-sym")),
        slow("mxfp8", "fp8"),
    ],
)
def test_it_gives_our_logits(recipe, format, written):
    assert stock_error(written(recipe, format)) < 0.02


@pytest.mark.parametrize(
    ("recipe", "format"),
    [
        *((recipe, CT) for recipe in MISREAD),
        *(slow(name, CT) for name in ("mxfp8", "fp8-block", "int4-g64-zp")),
        slow('int4-g64-sym\nmodules: {"*.0.mlp.experts": int8-g64-sym}', CT),
        slow('fp8-channel\nmodules: {"*.0.mlp.experts": int4-g64-sym}', CT),
        slow("fp8-tensor", "fp8"),
        slow("int4-g64", "mlx"),
    ],
)
def test_it_raises(recipe, format, written):
    folder = written(recipe, format)
    assert logits_of(folder).isfinite().all()
    with pytest.raises(
        (RuntimeError, ValueError), match=r"with qmoe|conversion of the weights|Float8|quant_method"
    ):
        stock_error(folder)


@pytest.mark.parametrize("recipe", MISREAD)
def test_the_guard_is_still_needed_and_changes_nothing_for_us(recipe, written):
    folder = written(recipe)
    config, expected = config_in(folder), logits_of(folder)
    del config["transformers_weights"]
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(logits_of(folder), expected)
    assert not stock_error(folder) < 0.02


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize("recipe", ["int4-g32-sym", "fp8-block"])
def test_it_raises_for_families_whose_experts_it_would_not_find(family, recipe, tiny, out):
    assert "stock transformers will refuse it" in convert(tiny(family), out, recipe).warning
    with pytest.raises(ValueError, match="with qmoe or vLLM, as transformers would give its experts random"):
        AutoModelForCausalLM.from_pretrained(out)
    assert not hasattr(qmoe.from_pretrained(out).config, "transformers_weights")
