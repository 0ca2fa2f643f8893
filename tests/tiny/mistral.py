"""Tiny models in Mistral's own layout, written from the transformers models that give their logits."""

import json
import re

import torch
import transformers
from safetensors.torch import save_file

from tests.tiny import encoders
from tests.tiny.families import float_model
from tests.tiny.shrunk import shrunk_config, shrunk_model
from tests.tiny.write import INPUT_IDS, write_expected

_NAMES = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.(\w+)_layernorm": r"attention.\1_norm",
    r"self_attn\.(\w+)_proj": r"attention.w\1",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}
_YARN = {"factor": 8.0, "original_max_position_embeddings": 8}
_ROPE = _YARN | {"rope_type": "yarn", "rope_theta": 500.0, "beta_fast": 16.0, "beta_slow": 2.0}
_ROPE |= {"llama_4_scaling_beta": 0.3, "attention_factor": 1.0}
_LONG = {
    "yarn": _YARN | {"beta": 16, "alpha": 2, "apply_scale": False},
    "llama_4_scaling": {"original_max_position_embeddings": 8, "beta": 0.3},
}


def _model_and_params(kind):
    if kind == "mixtral":
        return float_model("mixtral"), {"moe": {"num_experts": 4, "num_experts_per_tok": 2}}
    if kind == "ministral3":
        config = shrunk_config(kind, num_key_value_heads=2, rope_parameters=dict(_ROPE))
        return shrunk_model(config), _LONG
    config = shrunk_config("mistral4", rope_parameters=dict(_ROPE), routed_scaling_factor=1.5)
    sizes = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    moe = dict(
        num_experts=8, num_experts_per_tok=2, expert_hidden_dim=64, num_shared_experts=1, routed_scale=1.5
    )
    moe |= dict(first_k_dense_replace=1, route_every_n=1, num_expert_groups=1, num_expert_groups_per_tok=1)
    params = _LONG | {"moe": moe} | {key: getattr(config, key) for key in sizes}
    return shrunk_model(config, transformers.AutoModelForPreTraining), params


def _matrices(model):
    """Views of the parameters, with each expert's projections apart."""
    for name, values in model.state_dict().items():
        block, _, role = name.rpartition(".")
        if values.ndim < 3:
            yield name, values
            continue
        roles = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
        for number, expert in enumerate(values):
            for part, rows in zip(roles, expert.chunk(len(roles)), strict=True):
                yield f"{block}.{number}.{part}.weight", rows


@torch.no_grad()
def write_mistral(folder, kind, fp8=False):
    """`kind` is mixtral, ministral3 or mistral4. Writes `expected.npz` too, and returns the folder."""
    model, params = _model_and_params(kind)
    config, tensors = model.config, {}
    head = config.hidden_size // config.num_attention_heads
    for name, values in _matrices(model):
        parts = {"weight": values}
        if fp8 and "_proj" in name:
            parts, real = encoders.fp8(values, suffix="qscale_weight", scale_shape=())
            parts["qscale_act"] = torch.tensor(0.02)
            values.copy_(real)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = parts["weight"].unflatten(0, (-1, 2, head // 2))
            parts["weight"] = halves.transpose(1, 2).flatten(0, 2)
        for ours, theirs in _NAMES.items():
            name = re.sub(ours, theirs, name)
        name = re.sub(r"mlp\.(?=w\d)" if kind == "mistral4" else r"mlp\.", "feed_forward.", name)
        tensors |= {name.replace("mlp.", "").removesuffix("weight") + x: y.clone() for x, y in parts.items()}
    write_expected(folder, model(INPUT_IDS).logits)
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "consolidated.safetensors")
    params = params | {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "head_dim": head,
        "norm_eps": config.rms_norm_eps,
        "vocab_size": config.vocab_size,
        "rope_theta": config.rope_parameters["rope_theta"],
        "max_position_embeddings": config.max_position_embeddings,
    }
    if fp8:
        params["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    (folder / "params.json").write_text(json.dumps(params))
    return folder
