"""What single model families need before vLLM builds them without a GPU."""

from typing import TYPE_CHECKING, Any

from .errors import unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def register_models() -> None:
    from vllm import ModelRegistry

    ModelRegistry.register_model("KimiLinearForCausalLM", f"{__package__}.kimi:KimiLinearForCausalLM")


def adapt(vllm_config: "VllmConfig") -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    model, attention = vllm_config.model_config, vllm_config.attention_config
    text = model.hf_text_config
    if getattr(text, "index_topk", None):
        raise unsupported(f"the sparse attention of {model.architecture}")
    if text.model_type.startswith("gemma4"):
        if vllm_config.cache_config.kv_sharing_fast_prefill:
            raise unsupported("--kv-sharing-fast-prefill with Gemma 4")
        # vLLM asks for Triton because the heads differ in size among layers, which our kernel does not mind.
        if attention.backend is AttentionBackendEnum.TRITON_ATTN:
            attention.backend = None
    if text.model_type == "kimi_linear" and text.linear_attn_config is None:
        _restore_kimi_keys(text)


def _restore_kimi_keys(config: Any) -> None:
    """vLLM reads the keys of Moonshot's config, and transformers saves its own in their place."""
    kinds = list(enumerate(config.layer_types, 1))
    config.linear_attn_config = {
        "kda_layers": [number for number, kind in kinds if kind == "linear_attention"],
        "full_attn_layers": [number for number, kind in kinds if kind != "linear_attention"],
        "num_heads": config.linear_num_heads,
        "head_dim": config.linear_head_dim,
        "short_conv_kernel_size": config.linear_conv_kernel_dim,
    }
    config.first_k_dense_replace = config.mlp_layer_types.count("dense")
    config.mla_use_nope = True
