"""Mistral's own layout, `params.json` and `consolidated.safetensors`, read as transformers' would be."""

import re

import torch
from pydantic import BaseModel, PositiveInt

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import MAX_SIZE, Config, check_count, text_config
from qmoe_plugin.checkpoint.dialects.settings import parse_settings
from qmoe_plugin.checkpoint.families import PROJECTION_OF
from qmoe_plugin.checkpoint.rearranged import gathered
from qmoe_plugin.checkpoint.stored import StoredWeight

_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "activation": "hidden_act",
    "tied_embeddings": "tie_word_embeddings",
    **{key: key for key in ("vocab_size", "head_dim", "max_position_embeddings", "sliding_window", "dtype")},
    **{
        key: key
        for key in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    },
}
_EXPERT_KEYS = {
    "num_experts": "n_routed_experts",
    "num_experts_per_tok": "num_experts_per_tok",
    "expert_hidden_dim": "moe_intermediate_size",
    "num_shared_experts": "n_shared_experts",
    "first_k_dense_replace": "first_k_dense_replace",
    "routed_scale": "routed_scaling_factor",
    "num_expert_groups": "n_group",
    "num_expert_groups_per_tok": "topk_group",
}
_YARN_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
    "beta": "beta_fast",
    "alpha": "beta_slow",
}
_ARCHITECTURES = {
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "mistral4": "Mistral4ForCausalLM",
}
_UNSUPPORTED = {
    "dsa": "sparse attention",
    "lora": "low-rank adapters",
    "ada_rms_norm_t_cond": "conditioned norms",
}
_TOP = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    r"^attention_norm\b": "input_layernorm",
    r"^ffn_norm\b": "post_attention_layernorm",
    r"^attention\.w(q|k|v|o|q_a|q_b|kv_b)\b": r"self_attn.\1_proj",
    r"^attention\.wkv_a_with_mqa\b": "self_attn.kv_a_proj_with_mqa",
    r"^attention\.(q|kv)_a_norm\b": r"self_attn.\1_a_layernorm",
    r"^attention\.(q|k|v|kv)_fake_quantizer\.qscale_act$": r"self_attn.\1_scale",
}


class _Params(BaseModel):
    dim: PositiveInt
    n_layers: PositiveInt
    n_heads: PositiveInt
    moe: Config | None = None
    yarn: Config | None = None
    llama_4_scaling: Config | None = None
    quantization: Config | None = None
    quantization_config: Config | None = None


def config_from_params(params: Config) -> Config:
    """The `config.json` of the language model that `params.json` describes."""
    parsed = parse_settings(_Params, params, "params.json")
    moe, scaling, latent = parsed.moe or {}, parsed.llama_4_scaling or {}, params.get("qk_nope_head_dim")
    found = [meaning for key, meaning in _UNSUPPORTED.items() if params.get(key)]
    found += ["a state-space model"] * (params.get("model_type") == "mamba")
    found += ["experts in only some layers"] * (moe.get("route_every_n", 1) != 1)
    found += ["a bias on the routing"] * bool(moe.get("use_load_balancing_bias"))
    found += ["shared experts without latent attention"] * bool(moe.get("num_shared_experts") and not latent)
    if found:
        raise QmoeError(f"params.json describes {found[0]}, which qmoe reads only with a config.json")

    config: Config = {
        "max_position_embeddings": 128_000,
        "sliding_window": None,
        "tie_word_embeddings": False,
    }
    config |= {"num_key_value_heads": parsed.n_heads} | _renamed(params, _KEYS)
    rope = {"rope_type": "default", "rope_theta": params.get("rope_theta", 1e6)}
    if parsed.yarn:
        rope |= {"rope_type": "yarn"} | _renamed(parsed.yarn, _YARN_KEYS)
        if not parsed.yarn.get("apply_scale", True):
            rope["attention_factor"] = 1.0
        elif latent:
            rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    if latent:
        family = "mistral4"
        config |= {
            "first_k_dense_replace": 0 if moe else parsed.n_layers,
            "q_lora_rank": params.get("q_lora_rank"),
        }
        config |= _renamed(moe, _EXPERT_KEYS)
        config.pop("head_dim", None)
    elif moe:
        family = "mixtral"
        config |= _renamed(
            moe, {"num_experts": "num_local_experts", "num_experts_per_tok": "num_experts_per_tok"}
        )
    else:
        family = "ministral3" if scaling else "mistral"
    if family in ("mistral4", "ministral3"):
        length = scaling.get("original_max_position_embeddings", config["max_position_embeddings"])
        rope = {
            "original_max_position_embeddings": length,
            "llama_4_scaling_beta": scaling.get("beta", 0.0),
        } | rope
    if isinstance(windows := config["sliding_window"], list):
        family, config = "ministral", config | _layer_windows(windows, parsed.n_layers, family)
    if settings := parsed.quantization_config or _quantization(parsed.quantization or {}):
        config["quantization_config"] = settings
    return config | {"model_type": family, "architectures": [_ARCHITECTURES[family]], "rope_parameters": rope}


def _renamed(given: Config, keys: dict[str, str]) -> Config:
    return {ours: given[theirs] for theirs, ours in keys.items() if given.get(theirs) is not None}


def _layer_windows(windows: list[int | None], layers: int, family: str) -> Config:
    sizes = [size for size in windows if size is not None]
    if family != "mistral" or not sizes or sizes.count(sizes[0]) != len(sizes):
        raise QmoeError(f"in params.json, the `sliding_window` {windows!r:.60} is not supported for {family}")
    kinds = ["full_attention" if size is None else "sliding_attention" for size in windows]
    return {"sliding_window": sizes[0], "layer_types": (kinds * layers)[:layers]}


def _quantization(settings: Config) -> Config:
    if not settings or "quant_method" in settings:
        return settings
    if (code := settings.get("qformat_weight")) != "fp8_e4m3":
        raise QmoeError(f"in params.json, `qformat_weight` {code!r} is not supported; qmoe reads fp8_e4m3")
    blocked = settings.get("qscheme_weight") == "BLOCK"
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic" if settings.get("qscheme_act") in ("NO_SCALES", "BLOCK") else "static",
        "weight_block_size": [settings.get("block_size_out"), settings.get("block_size_in")]
        if blocked
        else None,
    }


def standard_name(name: str, config: Config) -> str:
    """A tensor's name in transformers' layout. Those of a vision encoder stay as they are."""
    if not (match := re.fullmatch(r"(layers\.\d+\.)(.+)", name)):
        first, dot, rest = name.partition(".")
        return _TOP.get(first, first) + dot + rest
    layer, rest = match.groups()
    for theirs, ours in _IN_LAYER.items():
        rest = re.sub(theirs, ours, rest)
    is_mixtral = config.get("model_type") == "mixtral"
    block = "block_sparse_moe." if is_mixtral else "mlp."
    rest = re.sub(r"^(feed_forward\.|(?=(experts|shared_experts|gate)\.))", block, rest)
    if not is_mixtral:
        rest = re.sub(r"\bw[123]\b", lambda found: PROJECTION_OF[found[0]], rest)
    return f"model.{layer}{rest}"


def with_halved_rotary(weights: dict[str, StoredWeight], config: Config) -> dict[str, StoredWeight]:
    """Mistral rotates neighbouring rows of a query or key head, and transformers its two halves."""
    config, changed = text_config(config), {}
    for name, weight in weights.items() if "kv_lora_rank" not in config else ():
        if match := re.fullmatch(r"model\.layers\.\d+\.self_attn\.([qk])_proj", name):
            key = "num_attention_heads" if match[1] == "q" else "num_key_value_heads"
            check_count(f"`{key}`", heads := config.get(key), 1, MAX_SIZE)
            if (rows := weight.shape[0]) % (2 * int(heads)):
                raise QmoeError(f"{name} has {rows} rows, which are not {heads} heads of an even size")
            order = torch.arange(rows, device="cpu").view(int(heads), -1, 2).mT.flatten()
            changed[name] = gathered(name, [weight], order)
    return weights | changed
