"""Tiny hybrid models as their producers publish them, each with the stock model that it stands for."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from qmoe_plugin.checkpoint.writers.mlx import with_older_keys
from tests.tiny.dialects import DIALECTS
from tests.tiny.families import BYTES, HIDDEN, family_of, float_model, save_tokenizer
from tests.tiny.write import encode_model

_TOWER = dict(hidden_size=32, intermediate_size=32)
_WITH_VISION = {
    "qwen3_5_moe": (
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        "visual",
        _TOWER | dict(depth=1, num_heads=2, out_hidden_size=HIDDEN),
    ),
    "gemma4": (
        "gemma4",
        "Gemma4ForConditionalGeneration",
        "vision",
        _TOWER
        | dict(
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=2,
            head_dim=16,
            position_embedding_size=64,
        ),
    ),
}
_ROTARY = dict(rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)


@torch.no_grad()
def write_hybrid(folder, family, dialect="float"):
    """Returns transformers' float32 model, with the weights that the stored tensors stand for."""
    settings = dict(rope_parameters=_ROTARY | dict(rope_type="default")) if family == "qwen3_5_moe" else {}
    model = float_model(family, **settings)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # Some heads remember a whole sequence.
            parameter.copy_(torch.linspace(-6, 0, parameter.numel()).view_as(parameter).bfloat16())
        elif "norm" in name:  # mlx-lm stores some of these with 1 added.
            parameter.copy_((parameter + 1).bfloat16().float() - 1)
    if dialect == "mlx":
        _convert_with_mlx_lm(folder, family, model)
    else:
        _write(folder, family, dialect, model)
    return model


def add_qwen_processor(folder):
    """So that Qwen3.5 takes images. The last four tokens become their markers."""
    markers = {
        "vision_start": "vision_start",
        "vision_end": "vision_end",
        "image": "image_pad",
        "video": "video_pad",
    }
    special = [f"<|{marker}|>" for marker in markers.values()]
    save_tokenizer(folder, BYTES[:-4] + special, additional_special_tokens=special)
    sizes = dict(patch_size=16, size=dict(shortest_edge=64**2, longest_edge=128**2))
    processor = transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        video_processor=transformers.Qwen3VLVideoProcessor(**sizes),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder),
    )
    processor.save_pretrained(folder)
    ids = {f"{name}_token_id": token for token, name in enumerate(markers, len(BYTES) - 4)}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | ids))
    return processor


def _write(folder, family, dialect, model):
    if dialect == "float":
        model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe")
        tensors, extra = load_file(folder / "model.safetensors"), {}
    else:
        tensors, extra = (
            encode_model(model, family, dialect),
            {"quantization_config": DIALECTS[dialect].settings},
        )
    config = model.config.to_diff_dict()
    if family == "kimi_linear":  # Moonshot's name for the dense layer, which transformers does not keep.
        tensors = {name.replace(".0.block_sparse_moe.", ".0.mlp."): x for name, x in tensors.items()}
    if family in _WITH_VISION:
        kind, architecture, tower, vision = _WITH_VISION[family]
        whole = transformers.AutoConfig.for_model(
            kind, text_config=config, vision_config=vision, architectures=[architecture]
        )
        tensors = {
            re.sub(r"^model\.(language_model\.)?", "model.language_model.", n): x for n, x in tensors.items()
        }
        seeing = transformers.AutoModelForImageTextToText.from_config(whole).state_dict()
        tensors |= {name: x for name, x in seeing.items() if tower in name}
        config = whole.to_diff_dict()
    save_file({name: x.contiguous().clone() for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(with_older_keys(config | {"dtype": "bfloat16"}) | extra))


def _convert_with_mlx_lm(folder, family, model):
    mx, mlx_lm = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm")
    source = folder.with_name(f"{folder.name}-float")
    _write(source, family, "float", model)
    save_tokenizer(source)
    mx.disable_compile()
    folder.rmdir()
    mlx_lm.convert(str(source), str(folder), quantize=True, q_bits=4, q_group_size=64)

    stored = mx.load(str(folder / "model.safetensors"))
    stored = {name.removeprefix("language_model."): x for name, x in stored.items()}

    def dequantized(module, columns):
        codes, *grid = (stored.pop(f"{module}.{part}") for part in ("weight", "scales", "biases"))
        grid, bits = (part.astype(mx.float32) for part in grid), codes.shape[-1] * 32 // columns
        return torch.from_numpy(np.array(mx.dequantize(codes, *grid, group_size=64, bits=bits)))

    gated = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    stacks = gated if family == "qwen3_5_moe" else {"up_proj": ("fc1",), "down_proj": ("fc2",)}
    for name, parameter in model.named_parameters():
        module = family_of(family).on_disk(name).removesuffix(".weight")
        block, _, kind = module.rpartition(".experts.")
        if block:
            parts = [dequantized(f"{block}.switch_mlp.{part}", parameter.shape[-1]) for part in stacks[kind]]
            parameter.copy_(torch.cat(parts, 1))
        elif f"{module}.scales" in stored:
            parameter.copy_(dequantized(module, parameter.shape[-1]))
    assert not any(name.endswith(".scales") for name in stored)
