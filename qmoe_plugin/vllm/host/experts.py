"""Float experts, for a model served without `--quantization qmoe`."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from qmoe_kernels import fused_moe
from qmoe_plugin.vllm.experts import activation_of

from .errors import unsupported
from .layers import packed_view


class FloatMoEMethod(UnquantizedFusedMoEMethod):
    """vLLM's weights on our kernel. Without a modular kernel, vLLM's runner dispatches and combines."""

    def __init__(self, moe: Any) -> None:
        if moe.is_lora_enabled:
            raise unsupported("LoRA on float experts", "Pass --quantization qmoe.")
        FusedMoEMethodBase.__init__(self, moe)  # not the parent's, which picks among vLLM's kernels
        self.unquantized_backend = UnquantizedMoeBackend.CPU
        self.supports_pre_processed_weights = False
        self._activation = activation_of(moe)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.moe.activation is MoEActivation.SWIGLUOAI:  # Gate and up rows alternate; ours are halves.
            for stacked in (layer.w13_weight, layer.w13_bias) if self.moe.has_bias else (layer.w13_weight,):
                for rows in stacked.data:
                    rows.copy_(torch.cat([rows[0::2], rows[1::2]]))

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        return fused_moe(
            x,
            packed_view(layer.w13_weight),
            packed_view(layer.w2_weight),
            topk_ids if layer.expert_map is None else layer.expert_map[topk_ids],
            topk_weights,
            gate_up_bias=getattr(layer, "w13_bias", None),
            down_bias=getattr(layer, "w2_bias", None),
            activation=self._activation,
            weight_on_input=layer.apply_router_weight_on_input,
        )
