"""What is particular to MLX: per-module settings, and the changes that mlx-lm makes to a model."""

import pytest
import torch

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import checkpoint_from_tensors
from tests.checkpoint.folders import assert_same, open_matrix, open_tensors, under, uneven
from tests.tiny import encoders

MXFP4 = {"bits": 4, "group_size": 32, "mode": "mxfp4"}


def test_an_entry_inherits_nothing(tmp_path):
    parts, real = encoders.mlx_affine(uneven(8, 128), 8, 64)
    stored = open_matrix(
        tmp_path, parts, quantization=MXFP4 | {"proj": {"bits": 8, "group_size": 64}, "x": False}
    )
    assert stored.scheme.name == "int8-g64"
    assert_same(stored.read().dequantize(), real)


def test_without_an_entry_the_models_sizes_settle_the_scheme(tmp_path):
    parts, _ = encoders.mlx_affine(uneven(8, 128), 8, 64)
    assert open_matrix(tmp_path, parts, quantization=MXFP4, hidden_size=128).scheme.name == "int8-g64"
    assert open_matrix(tmp_path, parts, quantization=MXFP4, hidden_size=256).scheme.name == "int4-g128"
    with pytest.raises(QmoeError, match=r"proj\.weight.*give the module an entry"):
        open_matrix(tmp_path, parts, quantization=MXFP4)


def test_each_expert_has_its_own_global_scale(tmp_path):
    matrices = [uneven(32, 32) * size for size in (1, 8)]
    encoded = [encoders.nvfp4(matrix) for matrix in matrices]
    parts = {
        "weight": torch.stack([x["weight"] for x, _ in encoded]).view(torch.uint32),
        "scales": torch.stack([x["weight_scale"] for x, _ in encoded]).view(torch.uint8),
        "global_scale": torch.stack([matrix.abs().max() for matrix in matrices]),
    }
    tensors = under("mlp.switch_mlp.fc1", parts) | under("mlp.switch_mlp.fc2", parts)
    experts = open_tensors(tmp_path, tensors, quantization=MXFP4 | {"mode": "nvfp4"}).experts["mlp.experts"]
    assert experts.gate is None
    for stored, (_, real) in zip(experts.down.weights, encoded, strict=True):
        assert_same(stored.read().dequantize(), real)


@pytest.mark.parametrize(
    ("family", "theirs", "ours"),
    [("qwen3_next", "model", "model"), ("qwen3_5_moe", "language_model.model", "model.language_model")],
)
def test_shifted_norms_and_swapped_convolutions_are_restored(family, theirs, ours):
    norm, convolution = torch.tensor([0.01171875, 1.5, 300]).bfloat16(), torch.randn(6, 4, 1)
    tensors = {"layers.0.input_layernorm.weight": norm, "layers.0.linear_attn.norm.weight": norm}
    tensors["layers.0.linear_attn.conv1d.weight"] = convolution
    found = checkpoint_from_tensors(
        {"model_type": family, "quantization": MXFP4}, under(theirs, tensors)
    ).tensors
    assert found[f"{ours}.layers.0.input_layernorm.weight"].read().tolist() == [-0.98828125, 0.5, 299]
    assert torch.equal(found[f"{ours}.layers.0.linear_attn.norm.weight"].read(), norm)
    assert torch.equal(found[f"{ours}.layers.0.linear_attn.conv1d.weight"].read(), convolution.mT)


SWAPPED = {"linear_attn.conv1d.weight": torch.ones(6, 4, 1)}
UNSWAPPED = {"linear_attn.conv1d.weight": torch.ones(6, 1, 4)}


def experts(holder, *shape):
    return {f"{holder}.{role}_proj.weight": torch.ones(*shape, 4, 4) for role in ("gate", "up", "down")}


STACKED, SEPARATE = experts("mlp.switch_mlp", 2), experts("mlp.experts.0")


@pytest.mark.parametrize(
    ("family", "tensors", "shifted"),
    [
        ("qwen3_5_moe", STACKED | SWAPPED, True),
        ("qwen3_5_moe", STACKED | UNSWAPPED, False),
        ("qwen3_5_moe", SEPARATE | SWAPPED, True),
        ("qwen3_5", {}, True),
        ("qwen3_next", STACKED | SWAPPED, True),
        ("qwen3_next", SEPARATE | SWAPPED, False),
        ("step3p5", STACKED, True),
        ("step3p5", experts("moe", 2), False),
        ("step3p5", STACKED | {"moe.gate.weight": torch.ones(2, 4)}, False),
        ("step3p5", experts("moe.switch_mlp", 2) | {"moe.gate.weight": torch.ones(2, 4)}, True),
        ("qwen3_moe", STACKED, False),
    ],
)
def test_each_family_has_its_own_sign_that_norms_are_shifted(family, tensors, shifted):
    tensors = under("model.layers.0", tensors | {"input_layernorm.weight": torch.full((4,), 1.25)})
    found = checkpoint_from_tensors({"model_type": family, "quantization": MXFP4}, tensors).tensors
    assert found["model.layers.0.input_layernorm.weight"].read().tolist() == [0.25 if shifted else 1.25] * 4


def test_a_language_model_keeps_its_rule_inside_another_family():
    config = {"model_type": "minicpmv4_6", "text_config": {"model_type": "qwen3_5_text"}}
    norms = {f"{tower}.model.norm.weight": torch.ones(1) for tower in ("language_model", "vision_tower")}
    found = checkpoint_from_tensors(config | {"quantization": MXFP4}, norms).tensors
    assert [found[name].read().item() for name in norms] == [0, 1]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3, 4), (0, 2, 3, 4, 1)])
def test_a_patch_convolution_is_read_in_either_layout(axes):
    kernel = torch.randn(8, 3, 2, 4, 4)
    tensors = {"vision_tower.patch_embed.proj.weight": kernel.permute(axes)}
    found = checkpoint_from_tensors({"model_type": "qwen3_5", "quantization": MXFP4}, tensors).tensors
    assert torch.equal(found["model.visual.patch_embed.proj.weight"].read(), kernel)


def test_changes_that_cannot_be_undone_are_refused():
    falcon = {"model_type": "falcon_h1", "quantization": MXFP4, "key_multiplier": 1.0}
    assert checkpoint_from_tensors(falcon | {"mlp_multipliers": [1, 1]}, SWAPPED).tensors
    assert checkpoint_from_tensors(falcon | {"mlp_multipliers": [1, 0.5]}, UNSWAPPED).tensors
    with pytest.raises(QmoeError, match="folds `mlp_multipliers`"):
        checkpoint_from_tensors(falcon | {"mlp_multipliers": [1, 0.5]}, SWAPPED)
    with pytest.raises(QmoeError, match="`model_file`"):
        checkpoint_from_tensors({"model_file": "model.py", "quantization": MXFP4}, {})


def test_step_gets_its_own_names_back():
    tensors = {f"mlp.switch_mlp.{role}_proj.weight": torch.ones(2, 4, 4) for role in ("gate", "up", "down")}
    tensors |= {"mlp.gate.gate.weight": torch.ones(2, 4), "input_layernorm.weight": torch.ones(4)}
    checkpoint = checkpoint_from_tensors({"model_type": "step3p5"}, under("model.layers.3", tensors))
    assert [*checkpoint.experts, *checkpoint.weights] == [
        "model.layers.3.moe.experts",
        "model.layers.3.moe.gate",
    ]
    assert not checkpoint.tensors["model.layers.3.input_layernorm.weight"].read().any()


def test_an_unlisted_module_is_told_from_the_default_by_its_inputs(tmp_path):
    """8 bits in groups of 32 have the shapes of 4 bits in groups of 64."""
    schemes = {
        "mlp.up_proj": (4, 64),
        "mlp.gate_proj": (8, 32),
        "mlp.down_proj": (8, 32),
        "q_b_proj": (4, 64),
    }
    tensors, real = {}, {}
    for name, (bits, group) in schemes.items():
        shape = (128, 256) if name in ("mlp.down_proj", "q_b_proj") else (256, 128)
        parts, real[name] = encoders.mlx_affine(uneven(*shape), bits, group)
        tensors |= under(name, parts)
    found = open_tensors(tmp_path, tensors, quantization={"bits": 4, "group_size": 64}, hidden_size=128)
    for name, values in real.items():
        assert_same(found.weights[name].read().dequantize(), values)


@pytest.mark.parametrize(("suffix", "power"), [("weight_scale_2", 1), ("weight_global_scale", -1)])
def test_mlx_vlm_keeps_other_producers_global_scales(suffix, power, tmp_path):
    parts, real = encoders.nvfp4(uneven(32, 32))
    tensors = {
        "weight": parts["weight"].view(torch.uint32),
        "scales": parts["weight_scale"].view(torch.uint8),
        suffix: parts["weight_scale_2"] ** power,
    }
    stored = open_matrix(tmp_path, tensors, quantization=MXFP4 | {"mode": "nvfp4"})
    torch.testing.assert_close(stored.read().dequantize(), real, rtol=1e-6, atol=0)


def test_joined_projections_are_cut_apart(tmp_path):
    parts, real = encoders.mlx_float(uneven(68, 32), "mxfp4")
    tensors = under("language_model.model.layers.0.self_attn.fbg_a_proj", parts)
    config = {"model_type": "glm5_next", "text_config": {"linear_attn_config": {"num_heads": 4}}}
    found = open_tensors(tmp_path, tensors, quantization=MXFP4, **config).weights
    for name, rows in zip(("f_a", "b", "g_a"), real.split([32, 4, 32]), strict=True):
        assert_same(found[f"model.language_model.layers.0.self_attn.{name}_proj"].read().dequantize(), rows)


def test_a_shared_expert_is_taken_off_the_stack():
    fused, down = torch.randn(3, 8, 6), torch.randn(3, 6, 4)
    tensors = under("moe.switch_mlp", {"gate_up_proj.weight": fused, "down_proj.weight": down})
    config = {"model_type": "minimax_m3", "num_local_experts": 2, "n_shared_experts": 1}
    found = checkpoint_from_tensors(config, tensors)
    assert torch.equal(found.experts["moe.experts"].up.weights[1].read().codes, fused[1, 4:])
    for role, values in (("gate", fused[2, :4]), ("up", fused[2, 4:]), ("down", down[2])):
        assert torch.equal(found.weights[f"moe.shared_experts.{role}_proj"].read().codes, values)
