"""A layer of experts with slots for adapters. Tokens that have none go through the fused kernel."""

from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers import BaseLayerWithLoRA

from qmoe_kernels import pack
from qmoe_kernels.ops.adapter import Adapter, Factors
from qmoe_kernels.selfcheck import AdaptedMoeTrial, Trial
from qmoe_layers import QuantExperts


class TokenSlots:
    """Each token's slot, or -1. Its attributes are those through which vLLM sends slots along with tokens."""

    local_token_lora_mapping: Tensor | None = None
    punica_wrapper = token_mapping_meta = property(lambda self: self)

    def __init__(self, punica: Any) -> None:
        self._punica, self._gpu = punica, getattr(punica, "token_mapping_meta", None)

    @property
    def token_lora_mapping(self) -> Tensor:
        """On a GPU it has a fixed address, and anything may lie beyond the batch's tokens."""
        return self._punica.token_lora_indices if self._gpu is None else self._gpu.token_lora_mapping

    def take(self, tokens: int) -> Tensor | None:
        """None if it is known on the host that no token has an adapter. vLLM captures both kinds of graph."""
        received, self.local_token_lora_mapping = self.local_token_lora_mapping, None
        if received is not None:
            return received
        idle = self._punica.no_lora if self._gpu is None else self._gpu.no_lora_flag_cpu.item()
        return None if idle else self.token_lora_mapping[:tokens]


class AdaptedExperts(BaseLayerWithLoRA):
    """Is called as its `experts` are. vLLM's manager fills its slots, with what `shares_of` gave."""

    def __init__(self, experts: QuantExperts, lora_config: Any, tokens: TokenSlots, device: Any) -> None:
        super().__init__()
        self.experts, self.tokens, self.slots = experts, tokens, lora_config.max_loras
        self.rank = lora_config.max_expert_lora_rank or lora_config.max_lora_rank
        self.filled = torch.zeros(self.slots, dtype=torch.bool, device=device)
        self.factors: list[Factors] = []
        """For each bank, those of gate and up and those of down, as [experts, slots, ...]."""
        self.adapters: list[Adapter] = []
        self._shares: dict[int, tuple[list[Tensor | None], list[Tensor | None]]] = {}
        halves = 1 + experts.activation.gated
        for bank in experts.banks:
            count, hidden, inner = bank.down.shape
            # Gate and up may have factors of their own, which lie side by side.
            for rank, height, width in (
                (halves * self.rank, halves * inner, hidden),
                (self.rank, hidden, inner),
            ):
                a, b = (
                    torch.zeros(count, self.slots, *shape, dtype=lora_config.lora_dtype, device=device)
                    for shape in ((rank, width), (height, rank))
                )
                self.factors.append(Factors(a, b))
            # Packing floats copies nothing.
            gate_up, down = (Factors(*(pack(x.flatten(0, 1)) for x in pair)) for pair in self.factors[-2:])
            self.adapters.append(Adapter(gate_up, down, self.slots))

    def shares_of(self, adapter: Adapter) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """An adapter's factors for this rank's experts: an `a` and a `b` for each of `factors`."""
        shares = [bank.own_experts(adapter) for bank in self.experts.banks]
        pairs = [factors or (None, None) for share in shares for factors in (share.gate_up, share.down)]
        # vLLM looks for a tensor among them, also on a rank that holds nothing.
        a, b = zip(*pairs or [Factors(torch.empty(0), torch.empty(0))], strict=True)
        return list(a), list(b)

    def reset_lora(self, index: int) -> None:
        self._shares.pop(index, None)
        self.filled[index] = False

    def set_lora(self, index: int, lora_a: list[Tensor | None], lora_b: list[Tensor | None]) -> None:
        self._shares[index], device = (lora_a, lora_b), self.filled.device
        given = [
            None if a is None or b is None else Factors(*(x.to(device, non_blocking=True) for x in (a, b)))
            for a, b in zip(lora_a, lora_b, strict=True)
        ]
        for number, bank in enumerate(self.experts.banks):
            own = bank.own_channels(Adapter(given[2 * number], given[2 * number + 1]))
            for held, new in zip(self.factors[2 * number :], (own.gate_up, own.down), strict=False):
                held.a[:, index] = held.b[:, index] = 0
                if new is not None:
                    held.a[:, index, : new.a.shape[1]], held.b[:, index, :, : new.b.shape[2]] = new
        self.filled[index] = True

    def refill(self) -> None:
        """New weights may have another act-order, and may follow a sleep that discarded the slots."""
        self.filled.zero_()
        for index, share in list(self._shares.items()):
            self.set_lora(index, *share)

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if (slots := self.tokens.take(len(x))) is None:
            return self.experts(x, top_k_index, top_k_weights)
        choices = slots.clamp(0, self.slots - 1)
        adapted = ((slots == choices) & self.filled[choices])[:, None]
        # Each token takes the path that it would take alone.
        out = self.experts(x, top_k_index.masked_fill(adapted, -1), top_k_weights)
        if x.is_cuda:
            return torch.where(
                adapted, self._adapted(x, top_k_index.where(adapted, -1), top_k_weights, choices), out
            )
        if len(rows := adapted.nonzero()[:, 0]):
            out[rows] = self._adapted(x[rows], top_k_index[rows], top_k_weights[rows], choices[rows])
        return out

    def _adapted(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor, choices: Tensor) -> Tensor:
        adapters = [adapter._replace(choices=choices.int()) for adapter in self.adapters]
        return self.experts(x, top_k_index, top_k_weights, adapters)

    def trials(self, dtype: torch.dtype, top_k: int, most_tokens: int) -> list[Trial]:
        """What checks the kernels that tokens with an adapter reach."""
        plain = self.experts.trials(dtype, top_k)
        return [
            AdaptedMoeTrial.of(trial, adapter, most_tokens)
            for trial, adapter in zip(plain, self.adapters, strict=True)
        ]
