"""Every MoE family that both transformers and vLLM know, quantized while loading, against transformers.

Sizes shrink by one table of config keys. The weights are rounded so that MXFP8 holds them exactly.
"""

import inspect
import json
from functools import partial

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.tiny.write import INPUT_IDS
from tests.vllm.engine import logits, with_engine

pytestmark = [pytest.mark.engine, pytest.mark.slow]

SERVED = """
    axk1 cohere2_moe deepseek_v2 deepseek_v3 ernie4_5_moe exaone_moe flex_olmo gemma4_text glm4_moe
    glm4_moe_lite gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe
    kimi_linear kolibri1 lfm2_moe llama4_text mellum minimax_m2 mixtral nemotron_h olmoe qwen2_moe
    qwen3_5_moe_text qwen3_moe qwen3_next sarvam_mla
""".split()  # noqa: SIM905
SPARSE = ["deepseek_v32", "deepseek_v4", "glm_moe_dsa", "hy_v4"]
# These do not shrink by the table, or vLLM's own code refuses them so small or needs a GPU for them.
LEFT_OUT = """
    afmoe beam dots3_note_text ergo flint hy_v3 inkling_text laguna longcat_flash mimo_v2_flash param2moe
    qwen4_exp_text sarvam_moe zaya
""".split()  # noqa: SIM905

_EXPERT_COUNTS = "num_experts num_local_experts n_routed_experts moe_num_experts"
_KEYS_BY_SIZE = {
    0: "pad_token_id",
    1: "bos_token_id n_group topk_group n_groups first_k_dense_replace num_dense_layers",
    2: "eos_token_id num_experts_per_tok top_k_experts moe_k linear_num_key_heads index_n_heads",
    4: "num_hidden_layers num_attention_heads num_key_value_heads linear_num_value_heads linear_num_heads",
    8: f"{_EXPERT_COUNTS} mamba_num_heads mamba_n_heads",
    16: "qk_rope_head_dim qk_nope_head_dim ssm_state_size mamba_d_state",
    32: "head_dim v_head_dim kv_lora_rank linear_head_dim linear_key_head_dim linear_value_head_dim "
    "mamba_head_dim mamba_d_head index_head_dim",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank "
    "moe_shared_expert_intermediate_size",
    128: "hidden_size intermediate_size intermediate_size_mlp dense_intermediate_size",
    256: "vocab_size vocab_size_per_layer_input max_position_embeddings",
}
_SMALL = {key: size for size, keys in _KEYS_BY_SIZE.items() for key in keys.split()}
_SMALL |= dict(initializer_range=0.08, enable_moe_block=True)
_LAYERS = {
    "granitemoehybrid": ["mamba", "attention"],
    "kimi_linear": ["linear_attention", "full_attention"],
    "lfm2_moe": ["conv", "full_attention"],
}
# Keys of the published configs, which vLLM reads and transformers does not write.
_BIASED = dict(topk_method="noaux_tc", scoring_func="sigmoid")
_PUBLISHED = {
    **dict.fromkeys(("deepseek_v3", "sarvam_mla"), _BIASED),
    "glm4_moe": dict(head_dim=32),
    "glm4_moe_lite": _BIASED | dict(first_k_dense_replace=1),
    "minimax_m2": dict(rotary_dim=32, scoring_func="sigmoid", use_routing_bias=True),
}


def keys_of(family):
    return inspect.signature(CONFIG_MAPPING[family].__init__).parameters.keys()


def small_config(family):
    settings = {key: size for key, size in _SMALL.items() if key in keys_of(family)}
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    if family in _LAYERS:
        settings["layer_types"] = _LAYERS[family] * 2
    return CONFIG_MAPPING[family](**settings, architectures=[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]])


def test_no_family_is_forgotten():
    from vllm import ModelRegistry

    known = [
        family
        for family, architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if architecture in ModelRegistry.get_supported_archs()
        and family in CONFIG_MAPPING
        and keys_of(family) & set(_EXPERT_COUNTS.split())
    ]
    assert sorted(known) == sorted(SERVED + SPARSE + LEFT_OUT)


@pytest.mark.parametrize("family", SERVED)
def test_family(family, tmp_path):
    model = AutoModelForCausalLM.from_config(small_config(family), dtype=torch.float32).eval()
    for matrix in (x for x in model.requires_grad_(False).parameters() if x.ndim > 1):
        if not matrix.any():
            matrix.normal_(0, 0.08)
        matrix[matrix.abs() <= matrix.abs().max() / 512] = 0
        fraction, exponent = matrix.frexp()
        matrix.copy_(torch.ldexp((16 * fraction).round() / 16, exponent))
    model.save_pretrained(tmp_path)
    config, recipe = tmp_path / "config.json", tmp_path / "recipe.yaml"
    config.write_text(json.dumps(_PUBLISHED.get(family, {}) | json.loads(config.read_text())))
    recipe.write_text("default: mxfp8\nembeddings: mxfp8\n")

    options = dict(dtype="float32", additional_config={"qmoe": {"recipe": str(recipe)}})
    found = torch.from_numpy(with_engine(tmp_path, partial(logits, INPUT_IDS[0].tolist()), **options))
    expected = model(INPUT_IDS, use_cache=False).logits[0]
    # The median passes over a token whose routing is a near tie.
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < 2e-4


@pytest.mark.parametrize("family", SPARSE)
def test_sparse_attention_is_refused_by_name(family, tmp_path):
    from vllm import EngineArgs

    (config := small_config(family)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"the sparse attention of {config.architectures[0]}"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()
