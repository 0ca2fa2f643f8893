"""What is written, as its other readers see it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from qmoe_kernels import SCHEMES, QmoeError
from qmoe_kernels.schemes import Shift
from qmoe_plugin.convert.job import convert
from qmoe_plugin.convert.plan import Options
from qmoe_plugin.evaluate.text import CALIBRATION_SAMPLE
from tests.convert.folders import IDS, Q_PROJ, config_in, files_in, logits_of, matrices_in, tensors_in
from tests.tiny import FAMILIES, relative_error

# What llm-compressor 0.15.0 wrote for a Qwen3 MoE of these sizes: its config, and the tensors of a q_proj.
LLM_COMPRESSOR = json.loads((Path(__file__).parent / "llm_compressor.json").read_text())
MIXED = """
default: int3-g64-zp
embeddings: int8-g64-sym
modules: {"*.0.mlp.experts.down_proj": nvfp4, "*.1.mlp.experts": float, "*.v_proj": fp8-channel}
"""


def recipe_file(folder, text):
    (folder / "recipe.yaml").write_text(text)
    return folder / "recipe.yaml"


@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_is_as_close_as_its_bits_allow(name, source, out):
    scheme, done = SCHEMES[name], convert(source, out, name, calibration="none")
    expected = (
        "mlx" if scheme.shift is Shift.OFFSET else "fp8" if name == "fp8-block" else "compressed-tensors"
    )
    assert done.format == expected
    bound = 0.03 if "fp8" in name else 2.0 / 2**scheme.bits
    originals = matrices_in(source)
    for module, weight in matrices_in(out).items():
        assert (weight.scheme == scheme) == module.endswith("_proj") or scheme.bits == 8
        assert relative_error(weight.dequantize(), originals[module].dequantize()) < bound


def test_everything_else_is_kept(source, out):
    convert(source, out, "nvfp4", shard_bytes=100_000)
    before, after = tensors_in(source), tensors_in(out)
    for name in (name for name in before if "_proj" not in name):
        assert after[name].dtype == before[name].dtype and torch.equal(after[name], before[name])
    others = {
        name: data
        for name, data in files_in(source).items()
        if name not in ("config.json", "model.safetensors")
    }
    assert "chat_template.jinja" in others and others.items() <= files_in(out).items()
    assert config_in(source).items() <= config_in(out).items()
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == after.keys()
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in after.values())
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


@pytest.mark.parametrize("name", LLM_COMPRESSOR)
def test_names_and_config_are_llm_compressors(name, source, out):
    text = CALIBRATION_SAMPLE if name in ("nvfp4", "fp8-tensor") else None
    options = Options("compressed-tensors", activations="fp" in name)
    convert(source, out, name.replace("asym", "g32-zp"), options, calibration=text, tokens=64)
    settings = config_in(out)["quantization_config"]
    assert settings == LLM_COMPRESSOR[name]["quantization_config"]
    parts = LLM_COMPRESSOR[name]["q_proj"]
    expected = {
        key.replace(".weight", f".{suffix}") if "_proj" in key else key
        for key in tensors_in(source)
        for suffix in parts
    }
    with safe_open(out / "model.safetensors", "pt") as file:
        assert set(file.keys()) == expected
        found = {suffix: file.get_slice(f"{Q_PROJ}.{suffix}") for suffix in parts}
        assert {suffix: [x.get_dtype(), x.get_shape()] for suffix, x in found.items()} == parts


@pytest.mark.parametrize(
    "recipe",
    [
        *(name for name in SCHEMES if not name.startswith("int")),
        *(f"int{bits}-g64{shift}" for bits in (2, 3, 4, 5, 6, 8) for shift in ("-sym", "-zp")),
        pytest.param(MIXED, id="mixed"),
    ],
)
def test_compressed_tensors_decompresses_to_our_weights(recipe, source, out, tmp_path):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import is_match

    convert(
        source, out, recipe_file(tmp_path, recipe) if ":" in recipe else recipe, Options("compressed-tensors")
    )
    config, tensors = (
        QuantizationConfig.model_validate(config_in(out)["quantization_config"]),
        tensors_in(out),
    )
    groups = sorted(config.config_groups.values(), key=lambda group: "Linear" in group.targets)
    for name, ours in matrices_in(out).items():
        module = torch.nn.Embedding(1, 1) if "embed" in name else torch.nn.Linear(1, 1)
        parts = {key.removeprefix(f"{name}."): x for key, x in tensors.items() if key.startswith(f"{name}.")}
        theirs = parts.get("weight")
        if group := next((x for x in groups if is_match(name, module, x.targets, config.ignore)), None):
            theirs = BaseCompressor.get_value_from_registry(group.format).decompress(parts, group)["weight"]
        torch.testing.assert_close(theirs.float(), ours.dequantize(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("name", ["nvfp4", "fp8-tensor"])
def test_projections_that_engines_fuse_share_a_tensor_scale(name, source, out):
    convert(source, out, name)
    scales = {module: float(w.row_scale[0]) for module, w in matrices_in(out).items() if "_proj" in module}
    expert = "model.layers.1.mlp.experts"
    assert scales[Q_PROJ] == scales[Q_PROJ.replace("q_", "k_")] == scales[Q_PROJ.replace("q_", "v_")]
    assert all(scales[f"{expert}.{n}.gate_proj"] == scales[f"{expert}.{n}.up_proj"] for n in range(4))
    assert len({scales[f"{expert}.{n}.gate_proj"] for n in range(4)}) > 1


def test_stock_transformers_opens_fp8(source, out):
    pytest.importorskip("accelerate")
    convert(source, out, "fp8-block", Options("fp8"))
    with torch.no_grad():
        found = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)(IDS).logits
    torch.testing.assert_close(found, logits_of(out), atol=2e-3, rtol=0)


def mlx_logits(folder):
    mx, utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    mx.disable_compile()
    model, _ = utils.load_model(folder)
    model.set_dtype(mx.float32)
    return torch.from_numpy(np.array(model(mx.array(IDS.numpy()))))


@pytest.mark.parametrize(
    "name", ["int2-g32", "int3-g128", "int5-g64", "int6-g64-sym", "mxfp4", "mxfp8", "nvfp4"]
)
def test_mlx_lm_gives_our_logits_for_each_mode(name, source, out):
    convert(source, out, name, Options("mlx"), shard_bytes=300_000)
    torch.testing.assert_close(mlx_logits(out), logits_of(out), atol=2e-3, rtol=0)


# mlx-lm has Llama 4's experts only inside the multimodal model.
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama4"])
def test_mlx_lm_gives_our_logits_for_each_family(family, tiny, out):
    convert(tiny(family), out, "int4-g64")
    torch.testing.assert_close(mlx_logits(out), logits_of(out), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["int8-g64", "int8-g64-zp"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_still_computes_the_same_model(family, name, tiny, out):
    convert(tiny(family), out, name)
    assert relative_error(logits_of(out), logits_of(tiny(family))) < 0.02


def test_mixtral_keeps_its_own_names_for_experts(tiny, out):
    convert(tiny("mixtral", "mlx"), out, "fp8-channel")
    assert "model.layers.0.block_sparse_moe.experts.3.w3.weight_scale" in tensors_in(out)


def test_groups_that_do_not_divide_a_width_become_smaller_and_are_reported(tiny, out):
    done = convert(tiny("olmoe"), out, "int4-g128-sym")
    assert matrices_in(out)[Q_PROJ].scheme.name == "int4-g64-sym"
    assert any(
        "cannot hold them in int4-g128-sym, so they are in int4-g64-sym" in note for note in done.notes
    )


@pytest.mark.parametrize(
    ("recipe", "format", "message"),
    [
        ("default: int4-g64", "compressed-tensors", "no float offsets; use int4-g64-zp"),
        ("default: fp8-channel", "mlx", "its schemes are int<bits>"),
        ("default: nvfp4", "fp8", "its schemes are fp8-block"),
        ("default: fp8-block\nmodules: {'*.v_proj': mxfp8}", "fp8", "one scheme for the whole model"),
        (
            "default: int4-g64\nmodules: {'*.v_proj': fp8-channel}",
            None,
            "compressed-tensors cannot.*mlx cannot",
        ),
        ("default: float", None, "leaves every weight in float"),
        ("default: nvfp4", "gguf", "unknown format 'gguf'"),
    ],
)
def test_a_format_that_cannot_hold_the_recipe_says_why(recipe, format, message, source, out, tmp_path):
    with pytest.raises(QmoeError, match=message):
        convert(source, out, recipe_file(tmp_path, recipe), Options(format))
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.yaml"]
