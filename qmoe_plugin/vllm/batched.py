"""Experts for the all-to-all back ends that deliver a padded batch to each expert."""

from typing import Any

import torch
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from torch import Tensor
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceDelegate

from qmoe_kernels.ops.masked_moe import masked_moe
from qmoe_kernels.selfcheck import MaskedMoeTrial, Trial
from qmoe_layers import ExpertBank, QuantExperts
from qmoe_plugin.vllm.modular import ModularExperts


class QmoeBatchedExperts(ModularExperts):
    """Takes and gives [local experts, most tokens, H]. Dispatch and combine apply the router's weights."""

    def __init__(self, moe: Any, experts: QuantExperts, exchange: Any) -> None:
        super().__init__(moe, experts, exchange.max_num_tokens_per_rank(), exchange.num_dispatchers())

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, M: int, N: int, K: int, top_k: int, layer_experts: int, local_experts: int, *_: Any
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (local_experts, M, K)

    def _operands(self, bank: ExpertBank) -> tuple[Any, ...]:
        return bank.gate_up_bias, bank.down_bias, self.experts.activation

    def trials(self, dtype: torch.dtype) -> list[Trial]:
        """What checks the kernels of `apply`."""
        return [MaskedMoeTrial(*bank.weights, 1, dtype, *self._operands(bank)) for bank in self.experts.banks]

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        # Some back ends pad the hidden size.
        hidden, local = self.moe_config.hidden_dim_unpadded, len(output)
        x, out = hidden_states[..., :hidden], output[..., :hidden]
        output[..., hidden:] = 0
        counts = expert_tokens_meta.expert_num_tokens[:local]
        # Other ranks are taken to send as many tokens as this one.
        expected = -(-topk_ids.numel() * (self.num_dispatchers or 1) // self.experts.num_experts) or 1
        if sum(len(bank.members) for bank in self.experts.banks) < local:
            out.zero_()
        for bank in self.experts.banks:
            layer: tuple[Any, ...] = expected, *bank.weights, *self._operands(bank)
            if len(bank.members) == local:
                masked_moe(out, x, counts, *layer)
            else:
                places = _places(bank, expert_map)
                out[places] = masked_moe(out[places], x[places], counts[places], *layer)


def _places(bank: ExpertBank, expert_map: Tensor | None) -> Tensor:
    """The local numbers of a bank's members, without a copy from the host."""
    assert bank.slots is not None
    members = bank.slots[1:-1].argsort()[-len(bank.members) :]
    return members if expert_map is None else expert_map[members]
