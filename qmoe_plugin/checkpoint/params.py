"""Mistral's `params.json`, as the `config.json` that transformers would have for the language model."""

from types import UnionType
from typing import Any

from qmoe_kernels import QmoeError

_Json = dict[str, Any]

_KINDS: dict[str, type | UnionType] = {
    **dict.fromkeys(("dim", "n_layers", "n_heads"), int),
    **dict.fromkeys(("moe", "yarn", "llama_4_scaling", "quantization", "quantization_config"), dict | None),
}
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


def config_from_params(params: _Json) -> _Json:
    for key, kind in _KINDS.items():
        if not isinstance(params.get(key), kind):
            raise QmoeError(
                f"in params.json, `{key}` is missing or of the wrong type: {params.get(key)!r:.40}"
            )
    moe, yarn, scaling = (params.get(key) or {} for key in ("moe", "yarn", "llama_4_scaling"))
    layers, latent = params["n_layers"], params.get("qk_nope_head_dim")
    found = [meaning for key, meaning in _UNSUPPORTED.items() if params.get(key)]
    found += ["a state-space model"] * (params.get("model_type") == "mamba")
    found += ["experts in only some layers"] * (moe.get("route_every_n", 1) != 1)
    found += ["a bias on the routing"] * bool(moe.get("use_load_balancing_bias"))
    found += ["shared experts without latent attention"] * bool(moe.get("num_shared_experts") and not latent)
    if found:
        raise QmoeError(f"params.json describes {found[0]}, which qmoe reads only with a config.json")

    config: _Json = {
        "max_position_embeddings": 128_000,
        "sliding_window": None,
        "tie_word_embeddings": False,
    }
    config |= {"num_key_value_heads": params["n_heads"]} | _renamed(params, _KEYS)
    rope = {"rope_type": "default", "rope_theta": params.get("rope_theta", 1e6)}
    if yarn:
        rope |= {"rope_type": "yarn"} | _renamed(yarn, _YARN_KEYS)
        if not yarn.get("apply_scale", True):
            rope["attention_factor"] = 1.0
        elif latent:
            rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    if latent:
        family = "mistral4"
        config |= {
            "first_k_dense_replace": 0 if moe else layers,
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
        family, config = "ministral", config | _layer_windows(windows, layers, family)
    if settings := params.get("quantization_config") or _quantization(params.get("quantization") or {}):
        config["quantization_config"] = settings
    return config | {"model_type": family, "architectures": [_ARCHITECTURES[family]], "rope_parameters": rope}


def _renamed(given: _Json, keys: dict[str, str]) -> _Json:
    return {ours: given[theirs] for theirs, ours in keys.items() if given.get(theirs) is not None}


def _layer_windows(windows: list[int | None], layers: int, family: str) -> _Json:
    sizes = [size for size in windows if size is not None]
    if family != "mistral" or not sizes or sizes.count(sizes[0]) != len(sizes):
        raise QmoeError(f"in params.json, the `sliding_window` {windows!r:.60} is not supported for {family}")
    kinds = ["full_attention" if size is None else "sliding_attention" for size in windows]
    return {"sliding_window": sizes[0], "layer_types": (kinds * layers)[:layers]}


def _quantization(settings: _Json) -> _Json:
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
