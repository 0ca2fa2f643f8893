"""The method for vLLM's routed experts, as a modular `FusedMoEKernel`."""

import math
from typing import Any

import torch
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from qmoe_kernels import CLAMPED_SWIGLU, Activation, Nonlinearity, QmoeError
from qmoe_kernels.selfcheck import Trial
from qmoe_plugin.vllm import compat
from qmoe_plugin.vllm.batched import QmoeBatchedExperts
from qmoe_plugin.vllm.modular import ModularExperts


def activation_of(moe: Any) -> Activation:
    """What vLLM's `apply_moe_activation` computes for a `FusedMoEConfig`."""
    name, limit = moe.activation.value, math.inf if moe.swiglu_limit is None else moe.swiglu_limit
    if name == "swigluoai":
        return CLAMPED_SWIGLU
    if name == "swigluoai_uninterleave":
        return Activation(alpha=moe.swiglu_alpha or 1.0, limit=limit, up_offset=moe.swiglu_beta or 0.0)
    if name == "silu":
        return Activation(limit=limit)
    if name == "swiglustep":
        return Activation(limit=7.0 if moe.swiglu_limit is None else limit, limit_after=True)
    if name == "situ":
        if moe.activation_situ_beta is None:
            raise QmoeError("the expert activation 'situ' needs activation_situ_beta in the model's config")
        up_cap = moe.activation_situ_linear_beta or 0
        return Activation(gate_cap=moe.activation_situ_beta, up_cap=up_cap if up_cap > 0 else math.inf)
    if (function := name.removesuffix("_no_mul")) not in list(Nonlinearity):
        raise QmoeError(f"qmoe does not support the expert activation {name!r}")
    return Activation(Nonlinearity(function), moe.activation.is_gated)


class QmoeExperts(ModularExperts):
    """Takes a row for each token. One whose ids are all -1 is padding, and may hold anything."""

    expects_unquantized_inputs = True

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.PaddedStandard

    def router_weight_application(self) -> Any:
        return mk.RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
        self, output: Tensor, hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> None:
        # Some all-to-all back ends pad the hidden size.
        hidden = self.moe_config.hidden_dim_unpadded
        output[:, :hidden] = self.experts(hidden_states[:, :hidden], topk_ids, topk_weights)
        output[:, hidden:] = 0


class QmoeMoEMethod(FusedMoEMethodBase):
    """Runs `layer.quantized`, the `QuantExperts` that the loader sets."""

    moe_kernel: Any
    supports_eplb = True
    supports_expert_substitution = True  # vLLM adds a pruned model's novices around `apply`.

    def create_weights(self, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        """Nothing is allocated before the checkpoint says what the formats are; refusals come first."""
        activation_of(self.moe)
        if self.moe.use_passthrough_all2all:
            raise QmoeError(
                "--all2all-backend passthrough needs a kernel that sends tokens between ranks itself, which "
                "qmoe's do not; use another, such as deepep_low_latency"
            )
        # Expanded, a token arrives once for each of its experts.
        expands = (
            self.moe.use_deepep_v2_kernels and get_current_vllm_config().kernel_config.deepep_v2_do_expand
        )
        self._top_k = 1 if expands else self.moe.experts_per_token

    def get_fused_moe_quant_config(self, layer: nn.Module) -> Any:
        """Tokens travel between ranks as floats: our kernels quantize them where the weights say so."""
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.moe_kernel is not None:
            return
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        exchange = maybe_make_prepare_finalize(
            self.moe, self.moe_quant_config, compat.routing_tables(layer), allow_new_interface=True
        )
        experts: ModularExperts
        if exchange.activation_format.is_batched:
            experts = QmoeBatchedExperts(self.moe, layer.quantized, exchange)
        else:
            experts = QmoeExperts(self.moe, layer.quantized)
        self.moe_kernel = mk.FusedMoEKernel(exchange, experts)
        self._stays_local = isinstance(exchange, MoEPrepareAndFinalizeNoDPEPModular)

    def trials(self, layer: Any, dtype: torch.dtype) -> list[Trial]:
        """What checks the kernels of `apply`."""
        if isinstance(experts := self.moe_kernel.fused_experts, QmoeBatchedExperts):
            return experts.trials(dtype)
        return layer.quantized.trials(dtype, self._top_k)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        if self._stays_local:
            # With nothing to dispatch or combine, the modular kernel would only add a copy.
            return self.moe_kernel.fused_experts.experts(x, topk_ids, topk_weights)
        # The kernel reads only the number of local experts from its weight arguments.
        weights = torch.empty(layer.local_num_experts, 0, 0, device="meta")
        return self.moe_kernel.apply(
            x,
            weights,
            weights,
            topk_weights,
            topk_ids,
            layer.activation,
            layer.global_num_experts,
            layer.expert_map,
            layer.apply_router_weight_on_input,
            shared_experts,
            shared_experts_input,
        )
