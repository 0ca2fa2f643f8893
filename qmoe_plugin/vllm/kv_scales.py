"""KV-cache scales: one for a layer, or one for each head."""

import math
from types import SimpleNamespace
from typing import Any

from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsKVCacheMethod,
)

from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.checkpoint.config import quantization_settings

_BY_HEAD = {"type": "float", "num_bits": 8, "strategy": "attn_head", "symmetric": True}


def describe_head_scales(checkpoint: Checkpoint, vllm_config: Any, model_config: Any) -> None:
    """Tell the attention layers that are about to be built whether the tensors hold a scale for each head."""
    scales = (
        tensor for name, tensor in checkpoint.tensors.items() if name.endswith((".k_scale", ".v_scale"))
    )
    config, cache = vllm_config.quant_config, vllm_config.cache_config.cache_dtype
    config.head_counts = config.kv_cache_scheme = None
    if any(math.prod(scale.shape) > 1 for scale in scales):
        sizes = model_config.model_arch_config
        config.head_counts = sizes.total_num_attention_heads, sizes.total_num_kv_heads
        declared = quantization_settings(checkpoint.config).get("kv_cache_scheme")
        # From this, vLLM turns `auto` into FP8 and chooses a back end that takes such scales.
        if cache.startswith("fp8") or (declared and cache == "auto"):
            config.kv_cache_scheme = _BY_HEAD


def head_scales_method(heads: int, kv_heads: int) -> Any:
    config = SimpleNamespace(kv_cache_scheme=_BY_HEAD, total_num_heads=heads, total_num_kv_heads=kv_heads)
    return CompressedTensorsKVCacheMethod(config)
