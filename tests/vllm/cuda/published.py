"""The small models of the large families, in the quantized formats that those are published in."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from tests.tiny import encoders
from tests.tiny.dialects import CT_FP8_TOKEN, DIALECTS, ct_group, ct_integers, ct_settings

_EXPERTS = r"\.experts\.\d+\."
_PROJECTIONS = (
    rf"{_EXPERTS}|\.(q|k|v|o|q_a|q_b|kv_b|gate|up|down|out)_proj$|kv_a_proj_with_mqa$|in_proj_(qkv|z)$"
    r"|indexer\.(wk|wq_b)$|\.shared_experts\.w\d$|attn\.(wq_a|wq_b|wkv|wo_a|wo_b)$"
)
_TABLE, _TABLE_SCALE = r"ngram_embedding$", 2.0**-6
_BLOCKS = DIALECTS["fp8-block"].settings
_fp8_block = partial(encoders.fp8, block=(128, 128), suffix="weight_scale_inv")
_nvfp4 = DIALECTS["modelopt-nvfp4"].encode


@dataclass(frozen=True)
class Format:
    """`encoders` go by a regex for the module's name. The first match wins."""

    label: str
    settings: dict
    encoders: dict[str, Callable]
    config: dict = field(default_factory=dict)


def _v4_fp8(weight):
    parts, real = encoders.fp8(weight, (128, 128), "scale", power_of_two=True)
    return parts | {"scale": parts["scale"].to(torch.float8_e8m0fnu)}, real


def _v4_fp4(weight):
    parts, real = encoders.mx(weight, 4, scales="scale")
    return {
        "weight": parts["weight"].view(torch.int8),
        "scale": parts["scale"].view(torch.float8_e8m0fnu),
    }, real


def _table_fp8(weight):
    codes = (weight / _TABLE_SCALE).to(torch.float8_e4m3fn)
    shards = {f"shard_{number}.weight": rows for number, rows in enumerate(codes.chunk(2))}
    return shards | {"weight_scale": torch.tensor([_TABLE_SCALE])}, codes.float() * _TABLE_SCALE


_FP8 = Format("FP8 blocks", _BLOCKS, {_PROJECTIONS: _fp8_block})
_NVFP4 = Format("ModelOpt NVFP4", DIALECTS["modelopt-nvfp4"].settings, {_EXPERTS: partial(_nvfp4, "")})
_CT_MXFP4 = {
    "num_bits": 4,
    "type": "float",
    "strategy": "group",
    "group_size": 32,
    "scale_dtype": "torch.uint8",
}
_CT_BLOCKS = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}

PUBLISHED = {
    "DeepSeek V3.2": (
        "DeepseekV32ForCausalLM",
        Format(
            "FP8 blocks, UE8M0",
            _BLOCKS | {"scale_fmt": "ue8m0"},
            {_PROJECTIONS: partial(_fp8_block, power_of_two=True)},
        ),
    ),
    "DeepSeek V4": (
        "DeepseekV4ForCausalLM",
        Format(
            "FP8 blocks, MXFP4 experts",
            _BLOCKS | {"scale_fmt": "ue8m0"},
            {_EXPERTS: _v4_fp4, _PROJECTIONS: _v4_fp8},
            {"expert_dtype": "fp4"},
        ),
    ),
    "GLM-5": ("GlmMoeDsaForCausalLM", _FP8),
    "Kimi K2": (
        "DeepseekV3ForCausalLM",
        Format(_FP8.label, _BLOCKS, _FP8.encoders, {"model_type": "kimi_k2"}),
    ),
    "Kimi K2.5": (
        "KimiK25ForConditionalGeneration",
        Format(
            "compressed-tensors INT4",
            ct_settings("pack-quantized", ct_group(ct_integers(4, 32, True))),
            {_EXPERTS: partial(encoders.ct_int, symmetric=True)},
        ),
    ),
    "Kimi K3": (
        "KimiK3ForConditionalGeneration",
        Format(
            "compressed-tensors MXFP4",
            ct_settings("mxfp4-pack-quantized", ct_group(_CT_MXFP4)),
            {_EXPERTS: partial(encoders.mx, bits=4, codes="weight_packed")},
        ),
    ),
    "Qwen3.5": ("Qwen3_5MoeForConditionalGeneration", _FP8),
    "Qwen4": (
        "Qwen4ExpForConditionalGeneration",
        Format("FP8 blocks, FP8 n-gram table", _BLOCKS, _FP8.encoders | {_TABLE: _table_fp8}),
    ),
    "MiniMax M2": ("MiniMaxM2ForCausalLM", _FP8),
    "MiniMax M3": (
        "MiniMaxM3SparseForConditionalGeneration",
        Format(
            "MXFP8",
            DIALECTS["mxfp8"].settings,
            {_PROJECTIONS: partial(encoders.mx, bits=8, scales="weight_scale_inv")},
        ),
    ),
    "Nemotron-H": (
        "NemotronHForCausalLM",
        Format(_NVFP4.label, _NVFP4.settings, {rf"{_EXPERTS}|(in|out|up|down)_proj$": encoders.nvfp4}),
    ),
    "Gemma 4": ("Gemma4ForConditionalGeneration", _NVFP4),
    "gpt-oss": (
        "GptOssForCausalLM",
        Format(
            "MXFP4",
            DIALECTS["mxfp4"].settings,
            {r"\.experts\.": partial(encoders.mx, bits=4, codes="blocks", scales="scales")},
        ),
    ),
    "Mistral Large 3": (
        "MistralLarge3ForCausalLM",
        Format(
            "compressed-tensors FP8 blocks, in Mistral's layout",
            ct_settings(
                "float-quantized",
                ct_group(_CT_BLOCKS, CT_FP8_TOKEN | {"strategy": "group", "group_size": 128}),
            ),
            {_PROJECTIONS: partial(encoders.fp8, block=(128, 128))},
        ),
    ),
}


def write_published(family, source, folder, twin):
    """Quantize the float checkpoint `source` into `folder`. `twin` gets what its codes stand for."""
    form, stored, floats = PUBLISHED[family][1], {}, load_file(source / "model.safetensors")
    for name, tensor in floats.items():
        stored |= _encoded(form, name, tensor)
    shutil.copytree(source, twin)
    save_file(floats, twin / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | form.config
    config["quantization_config"] = form.settings
    if _TABLE in form.encoders:
        assert any(name.endswith("ngram_embedding.weight_scale") for name in stored)
        config["text_config"]["ple_embedding_dtype"] = "float8_e4m3fn"
    files = "config.json", "model.safetensors"
    if "Mistral" in form.label:
        files = "params.json", "consolidated.safetensors"
        config, stored = _mistral_params(config), {_mistral_name(name): x for name, x in stored.items()}
        shutil.rmtree(twin)
        twin.mkdir()
        (twin / files[0]).write_text(json.dumps({k: v for k, v in config.items() if "quant" not in k}))
        save_file({_mistral_name(name): x for name, x in floats.items()}, twin / files[1])
    folder.mkdir()
    (folder / files[0]).write_text(json.dumps(config))
    save_file(
        {name: x.clone(memory_format=torch.contiguous_format) for name, x in stored.items()},
        folder / files[1],
    )


def _encoded(form, name, tensor):
    """The tensors to store. `tensor` becomes what they stand for."""

    def encode(module, matrix):
        encoder = next((each for pattern, each in form.encoders.items() if re.search(pattern, module)), None)
        if encoder is None or re.search("vis|audio", module):
            return {"weight": matrix}
        parts, real = encoder(matrix.float().contiguous())
        matrix.copy_(real)
        return parts

    if name.endswith(".weight") and tensor.ndim == 2:
        module = name.removesuffix(".weight")
        return {f"{module}.{suffix}": part for suffix, part in encode(module, tensor).items()}
    block, _, kind = name.rpartition(".")
    if not (block.endswith(".experts") and kind.endswith("_proj")):
        return {name: tensor}
    if form.settings["quant_method"] == "mxfp4":
        each = [encode(name, matrix.T) for matrix in tensor]
        blocks, scales = (torch.stack([parts[suffix] for parts in each]) for suffix in ("blocks", "scales"))
        return {f"{name}_blocks": blocks.unflatten(2, (-1, 16)), f"{name}_scales": scales}
    # Quantizers take stacked experts apart.
    stored, roles = {}, kind.removesuffix("_proj").split("_")
    for number, matrix in enumerate(tensor):
        for role, rows in zip(roles, matrix.chunk(len(roles)), strict=True):
            stored |= _encoded(form, f"{block}.{number}.{role}_proj.weight", rows)
    return stored


_MISTRAL_NAMES = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.(\w+)_layernorm": r"attention.\1_norm",
    r"self_attn\.(\w+)_proj": r"attention.w\1",
    r"mlp\.(gate\.|experts|shared_experts)": r"\1",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def _mistral_name(name):
    for pattern, replacement in _MISTRAL_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _mistral_params(config):
    same = (
        "vocab_size q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim quantization_config"
    )
    return {key: config[key] for key in same.split()} | {
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "head_dim": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": 10000.0,
        "max_position_embeddings": 512,
        "llama_4_scaling": {"original_max_position_embeddings": 256, "beta": 0.1},
        "moe": {
            "num_experts": config["n_routed_experts"],
            "num_experts_per_tok": config["num_experts_per_tok"],
            "expert_hidden_dim": config["moe_intermediate_size"],
            "num_shared_experts": config["n_shared_experts"],
            "first_k_dense_replace": config["first_k_dense_replace"],
            "route_every_n": 1,
            "routed_scale": 1.0,
            "num_expert_groups": 1,
            "num_expert_groups_per_tok": 1,
        },
    }
