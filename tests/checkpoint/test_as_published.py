"""Traits of published files that their formats do not call for, and files that are for other engines."""

import pytest
import torch

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import checkpoint_from_tensors, open_checkpoint
from tests.checkpoint.folders import assert_same, open_matrix, open_tensors, under, uneven, write_folder
from tests.tiny import encoders
from tests.tiny.dialects import CT_FP8_CHANNEL, ct_group, ct_integers, ct_settings

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}
EMPTY = torch.empty(0, dtype=torch.int32)


def ct(weights):
    return ct_settings("mixed-precision", ct_group(weights))


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("word", [0x77777777, 0x88888888 - 2**32, 0, None])
def test_symmetric_gptq_has_one_meaning_whatever_its_zero_points(layout, word, tmp_path):
    parts, real = encoders.gptq(uneven(32, 128), symmetric=True)
    parts |= {"qzeros": EMPTY if word is None else torch.full_like(parts["qzeros"], word), "g_idx": EMPTY}
    assert_same(open_matrix(tmp_path, parts, GPTQ | {"format": layout}).read().dequantize(), real)


def test_asymmetric_weights_need_their_zero_points(tmp_path):
    parts, _ = encoders.gptq(uneven(32, 128))
    with pytest.raises(QmoeError, match=r"proj\.qzeros: expected"):
        open_matrix(tmp_path, parts | {"qzeros": EMPTY}, GPTQ | {"sym": False})


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.bfloat16])
@pytest.mark.parametrize("symmetric", [False, True])
def test_compressed_tensors_zero_points_may_be_unpacked(dtype, symmetric, tmp_path):
    weight = uneven(32, 128)
    parts, real = encoders.ct_int(weight, symmetric=symmetric)
    parts["weight_zero_point"] = encoders.signed(weight, 4, 32, symmetric)[1].to(dtype)
    assert_same(open_matrix(tmp_path, parts, ct(ct_integers(4, 32, symmetric))).read().dequantize(), real)


@pytest.mark.parametrize(
    ("zero", "cause"), [(0.5, "holds 0.5, not a 4-bit integer"), (2, "declares symmetric")]
)
def test_an_impossible_unpacked_zero_point_is_named(zero, cause, tmp_path):
    parts, _ = encoders.ct_int(uneven(32, 128), symmetric=True)
    parts["weight_zero_point"] = torch.full_like(parts["weight_scale"], zero)
    with pytest.raises(QmoeError, match=f"proj.weight_zero_point .*{cause}"):
        open_matrix(tmp_path, parts, ct(ct_integers(4, 32, True))).read()


def test_a_zero_point_beside_fp8_must_be_zero(tmp_path):
    parts, real = encoders.fp8(uneven(32, 128), (1, 128))
    zeros = torch.zeros(32, 1).to(torch.float8_e4m3fn)
    stored = open_matrix(tmp_path, parts | {"weight_zero_point": zeros}, ct(CT_FP8_CHANNEL))
    assert_same(stored.read().dequantize(), real)
    with pytest.raises(QmoeError, match=r"proj\.weight_zero_point is not all zeros"):
        open_matrix(tmp_path, parts | {"weight_zero_point": torch.ones(32, 1)}, ct(CT_FP8_CHANNEL)).read()


def test_gptqmodels_embedding_is_grouped_along_the_vocabulary(tmp_path):
    parts, real = encoders.gptq(uneven(32, 256), symmetric=True)
    stored = open_matrix(tmp_path, parts, GPTQ, "model.embed_tokens", vocab_size=256)
    assert_same(stored.read().dequantize(), real.T)
    assert_same(stored.read(range(100, 170), range(8, 32)).dequantize(), real.T[100:170, 8:])


def test_w4afp8_input_scales_find_their_projections(tmp_path):
    tensors, scales = {}, {"gate_proj": ("w1", 0.5), "up_proj": ("w3", 2.0), "down_proj": ("w2", 4.0)}
    for role, (numbered, scale) in scales.items():
        tensors |= under(f"mlp.experts.0.{role}", encoders.w4afp8(uneven(128, 128))[0])
        tensors[f"mlp.experts.0.{numbered}.input_scale"] = torch.tensor([scale]).bfloat16()
    experts = open_tensors(tmp_path, tensors, {"quant_method": "w4afp8"}).experts["mlp.experts"]
    assert [float(part.weights[0].read().input_scale) for part in experts.projections] == [0.5, 2, 4]


def test_quarks_cache_scales_get_the_usual_names():
    names = [f"self_attn.{x}output_scale" for x in ("q_proj.", "k_proj.", "v_proj.", "prob_")]
    config = {"quantization_config": {"quant_method": "quark"}}
    found = checkpoint_from_tensors(config, dict.fromkeys(names, torch.ones(()))).tensors
    assert list(found) == [f"self_attn.{x}_scale" for x in ("q", "k", "v", "prob")]


def test_a_family_under_another_name_keeps_its_quirks():
    fused = torch.arange(8.0).view(1, 1, 8).repeat(1, 2, 1)
    tensors = {"mlp.experts.gate_up_proj": fused, "mlp.experts.down_proj": torch.ones(1, 4, 2)}
    config = {"model_type": "novel", "architectures": ["GptOssForCausalLM"]}
    gate = checkpoint_from_tensors(config, tensors).experts["mlp.experts"].gate
    assert gate.weights[0].read().codes[:, 0].tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("has_config", [False, True])
def test_gguf_is_refused_by_name(has_config, tmp_path):
    (tmp_path / "tiny-q4.gguf").write_bytes(b"GGUF")
    if has_config:
        (tmp_path / "config.json").write_text("{}")
    for path in (tmp_path, tmp_path / "tiny-q4.gguf"):
        with pytest.raises(QmoeError, match=r"tiny-q4\.gguf.* is GGUF.*llama\.cpp.*qmoe convert"):
            open_checkpoint(path)


@pytest.mark.parametrize(("suffix", "format"), [("weight.absmax", "bitsandbytes"), ("trellis", "EXL3")])
def test_other_engines_tensors_are_refused_without_a_word_in_the_config(suffix, format, tmp_path):
    with pytest.raises(QmoeError, match=f"proj.{suffix} is {format}"):
        open_checkpoint(write_folder(tmp_path, {f"proj.{suffix}": torch.ones(1)}))
