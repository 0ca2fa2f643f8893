"""The quantization config behind `--quantization qmoe` and `qmoe-<scheme>`.

It holds no format: the tensors on disk decide the format, and the loader reads them.
"""

from pathlib import Path
from typing import Any, Self

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from qmoe_kernels import QmoeError, get_scheme
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.vllm.names import NAMES, PREFIX


def check_config(model: str) -> None:
    """Refuse a local `config.json` past our limits before an engine starts. The loader checks any other."""
    from qmoe_plugin.checkpoint.config import CONFIG, read_config

    if Path(model, CONFIG).is_file():
        read_config(Path(model))


def _count_mixtrals_experts(vllm_config: Any) -> None:
    """From Mistral's `params.json`, vLLM chooses its Mixtral but leaves out the keys that count experts."""
    model = vllm_config.model_config
    moe = getattr(model.hf_text_config, "moe", None)
    if isinstance(moe, dict) and "num_experts" in moe and not model.is_moe:
        model.hf_text_config.num_local_experts = moe["num_experts"]
        model.hf_text_config.num_experts_per_tok = moe.get("num_experts_per_tok")
        model.model_arch_config = model.get_model_arch_config()
        vllm_config.parallel_config.is_moe_model = True


def _avoid_mega_attention(vllm_config: Any) -> None:
    """DeepSeek V4.1's default on sm100 runs two projections itself, from the codes of vLLM's MXFP8 layers."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    attention, plain = vllm_config.attention_config, AttentionBackendEnum.FLASHMLA_SPARSE_DSV41
    if attention.backend is AttentionBackendEnum.FLASHMLA_MEGA_ATTN_DSV41:
        raise QmoeError(f"{attention.backend.name} needs vLLM's own MXFP8 layers; with qmoe use {plain.name}")
    is_v41 = vllm_config.model_config.hf_config.model_type == "deepseek_v41"
    if is_v41 and attention.backend is None and current_platform.is_device_capability_family(100):
        attention.backend = plain


def _hold_ngram_table_as_floats(vllm_config: Any) -> None:
    """With this key, Qwen4 would take the table's codes itself, where qmoe's loader gives it their values."""
    if hasattr(config := vllm_config.model_config.hf_text_config, "ple_embedding_dtype"):
        config.ple_embedding_dtype = None


class QmoeConfig(QuantizationConfig):
    # The loader sets these for a checkpoint with KV scales for each head.
    kv_cache_scheme: dict[str, Any] | None = None
    head_counts: tuple[int, int] | None = None

    def __new__(cls) -> Self:
        # A config is made or unpickled in just those processes that serve with qmoe, before they load.
        from qmoe_plugin.vllm.loading.loader import register_loader

        register_loader()
        return super().__new__(cls)

    def get_name(self) -> str:
        return "qmoe"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant in NAMES:
            return user_quant
        if user_quant is not None and user_quant.startswith(PREFIX):
            # vLLM would blame a mismatch with the checkpoint; this names the real cause.
            get_scheme(user_quant.removeprefix(PREFIX))
        if user_quant is None:
            from qmoe_plugin.vllm.missing_flag import ask_for_flag

            ask_for_flag(hf_quant_cfg, hf_config)
        return None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """The only hook that runs while vLLM makes an engine's config."""
        from vllm.config import VllmConfig

        from qmoe_plugin.vllm.board import ask_for_scheduler, calling
        from qmoe_plugin.vllm.traffic import collect_metrics

        check_config(model_name)
        if (vllm_config := calling(VllmConfig)) is not None:
            _count_mixtrals_experts(vllm_config)
            ask_for_scheduler(vllm_config)
            collect_metrics(vllm_config)
            _avoid_mega_attention(vllm_config)
            _hold_ngram_table_as_floats(vllm_config)

    def get_linear_format(self, prefix: str) -> str:
        """Models fuse the projections whose formats are equal, and qmoe can fuse any."""
        return "qmoe"

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.config import get_current_vllm_config_or_none
        from vllm.model_executor.layers.attention import Attention, MLAAttention
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase
        from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

        from qmoe_plugin.vllm.experts import QmoeMoEMethod
        from qmoe_plugin.vllm.kv_scales import head_scales_method
        from qmoe_plugin.vllm.linear import QmoeLinearMethod
        from qmoe_plugin.vllm.settings import check_load_format

        if (vllm_config := get_current_vllm_config_or_none()) is not None:
            check_load_format(vllm_config.load_config.load_format)
        if isinstance(layer, LinearBase):
            return QmoeLinearMethod()
        if isinstance(layer, RoutedExperts):
            return QmoeMoEMethod(layer.moe_config)
        if isinstance(layer, Attention | MLAAttention) and layer.kv_cache_dtype != "fp8_e5m2":
            return head_scales_method(*self.head_counts) if self.head_counts else BaseKVCacheMethod(self)
        # Many models build embeddings and routers without asking, so the loader takes all of those over.
        return None
