"""A small model of any family that transformers has, made by shrinking its config's defaults."""

import inspect

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from tests.tiny.encoders import mx

_NAMES = """
afmoe aria_text axk1 axk2 bailing_hybrid beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4
dots1 ergo ernie4_5_moe exaone_moe flex_olmo flint gemma4_text glm4_moe glm4_moe_lite glm_moe_dsa gpt_oss
granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 inkling_text jamba
jetmoe kimi_linear kolibri1 laguna lara_mini lfm2_moe llama4_text mellum mimo_v2_flash minicpm5_moe minimax
minimax_m2 minimax_m3_vl_text mixtral nemotron_h olmoe param2moe phimoe qwen2_moe qwen3_5_moe_text qwen3_moe
qwen3_next qwen4_moe_text sarvam_mla sarvam_moe solar_open
"""
MOE_FAMILIES = _NAMES.split()
"""Those whose defaults the rules below can shrink."""

_SIZES = {
    1: "n_group topk_group n_groups first_k_dense_replace num_dense_layers attn_layer_offset bos_token_id",
    2: "num_experts_per_tok top_k_experts moe_topk moe_k linear_num_key_heads index_n_heads "
    "attn_layer_period eos_token_id",
    4: "num_hidden_layers num_attention_heads num_key_value_heads linear_num_value_heads",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_num_heads mamba_n_heads",
    16: "qk_rope_head_dim qk_nope_head_dim ssm_state_size mamba_d_state",
    32: "head_dim global_head_dim v_head_dim kv_lora_rank linear_key_head_dim linear_value_head_dim "
    "mamba_head_dim mamba_d_head index_head_dim",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size",
    128: "hidden_size intermediate_size intermediate_size_mlp dense_intermediate_size ffn_hidden_size",
    256: "vocab_size vocab_size_per_layer_input max_position_embeddings",
}
_SETTINGS = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_SETTINGS |= {"pad_token_id": 0, "initializer_range": 0.08, "enable_moe_block": True}
_SPECIAL = {
    "deepseek_v4": {"o_groups": 2},
    "dots1": {"n_shared_experts": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
}


def shrunk_config(family, **settings):
    kind = CONFIG_MAPPING[family]
    known = inspect.signature(kind.__init__).parameters.keys()
    known -= {"head_dim"} if "qk_rope_head_dim" in known else set()
    sizes = {key: value for key, value in _SETTINGS.items() if key in known}
    return kind(**sizes | _SPECIAL.get(family, {}) | settings)


@torch.no_grad()
def shrunk_model(config, auto=AutoModelForCausalLM):
    """In float32. Weights have four significant bits and none is tiny, so MXFP8 holds them exactly."""
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    for parameter in (x for x in model.parameters() if x.ndim > 1):
        values = parameter if parameter.any() else 0.08 * torch.randn_like(parameter)
        fraction, exponent = torch.frexp(values.where(values.abs() > values.abs().max() / 512, 0))
        parameter.copy_(torch.ldexp((16 * fraction).round() / 16, exponent))
    return model


def in_mxfp8(tensors):
    """Every matrix that has whole groups, routers and embeddings too, as an `mxfp8` checkpoint holds it."""
    stored = {}
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.ndim == 2 and not tensor.shape[1] % 32:
            stored |= {name.removesuffix("weight") + suffix: x for suffix, x in mx(tensor, 8)[0].items()}
        else:
            stored[name] = tensor
    return stored
