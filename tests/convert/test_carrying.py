"""Sources that are already quantized."""

import pytest
import torch

from qmoe_kernels import QmoeError
from qmoe_plugin.convert.job import convert
from qmoe_plugin.convert.plan import Options
from tests.checkpoint.published import FIXTURES, published
from tests.convert.folders import Q_PROJ, config_in, logits_of, matrices_in
from tests.tiny import read_expected, relative_error


def assert_same_codes(before, after):
    for name, weight in before.items():
        assert torch.equal(after[name].codes, weight.codes), name


@pytest.mark.parametrize("folder", published(), ids=lambda folder: folder.name)
def test_with_no_recipe_every_code_and_declaration_is_carried(folder, out):
    if "quantization_config" not in config_in(folder) or "actorder" in folder.name:
        pytest.skip("no format that is written can hold these codes")
    assert convert(folder, out).notes == []
    before, after = matrices_in(folder), matrices_in(out)
    assert_same_codes(before, after)
    for name, weight in before.items():
        torch.testing.assert_close(after[name].dequantize(), weight.dequantize(), rtol=1e-6, atol=0)
        torch.testing.assert_close(after[name].input_scale, weight.input_scale, rtol=1e-6, atol=0)
        assert after[name].input_scheme == weight.input_scheme
    ids, expected = read_expected(folder)
    assert relative_error(logits_of(out, ids), expected) < 1e-3
    assert not {"hf_quant_config.json", "quantize_config.json"} & {path.name for path in out.iterdir()}


def test_a_recipe_that_names_the_sources_scheme_carries_it(out):
    folder = FIXTURES / "qwen3moe-modelopt-nvfp4"
    convert(folder, out, "nvfp4", Options(activations=False))
    assert_same_codes(matrices_in(folder), after := matrices_in(out))
    assert after[Q_PROJ].input_scheme is None


def test_zero_points_become_offsets_over_the_same_codes(out):
    folder = FIXTURES / "qwen3moe-awq"
    done = convert(folder, out, options=Options("mlx"))
    before, after = matrices_in(folder), matrices_in(out)
    assert_same_codes(before, after)
    assert relative_error(after[Q_PROJ].dequantize(), before[Q_PROJ].dequantize()) < 0.01
    assert "rounded to float offsets" in done.notes[0]


@pytest.mark.parametrize("scheme", ["int4-g64", "int4-g64-zp"])
def test_symmetric_weights_are_carried_exactly_into_wider_schemes(scheme, source, out, tmp_path):
    convert(source, tmp_path / "symmetric", "int4-g64-sym")
    notes = convert(tmp_path / "symmetric", out, scheme).notes
    assert notes == ["not copied, as they belong to the old weights: qmoe-recipe.yaml"]
    before, after = (matrices_in(folder)[Q_PROJ] for folder in (tmp_path / "symmetric", out))
    assert after.scheme.name == scheme and torch.equal(after.codes, before.codes)
    assert torch.equal(after.dequantize(), before.dequantize())


def test_nvfp4_experts_keep_their_tensor_scales_in_mlx(out):
    folder = FIXTURES / "qwen3moe-ct-nvfp4"
    done = convert(folder, out, options=Options("mlx"), calibration="none")
    experts = {name: weight for name, weight in matrices_in(folder).items() if ".experts." in name}
    after = matrices_in(out)
    for name, weight in experts.items():
        torch.testing.assert_close(after[name].dequantize(), weight.dequantize(), rtol=1e-6, atol=0)
    assert done.notes[0].startswith("8 matrices") and "a second time" in done.notes[0]


def test_act_order_is_quantized_again_and_reported(tiny, out):
    folder = tiny("llama", "gptq-actorder")
    done = convert(folder, out, "int8-g64-sym")
    assert "a second time" in done.notes[0]
    assert relative_error(logits_of(out), logits_of(folder)) < 0.02


def test_a_quantized_embedding_and_router_stay_as_they_are(out):
    folder = FIXTURES / "granitemoe-mlx-mxfp4"
    convert(folder, out, "int8-g64")
    before = {name: weight for name, weight in matrices_in(folder).items() if "_proj" not in name}
    assert len(before) == 3
    assert_same_codes(before, matrices_in(out))


def test_a_float_source_needs_a_recipe(source, out):
    with pytest.raises(QmoeError, match="give --recipe, --size or --bits"):
        convert(source, out)
