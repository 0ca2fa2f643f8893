"""LoRA on linear layers. vLLM's CPU code would copy an adapter's factors once for each token."""

from typing import Any

import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class HostPunicaWrapper(PunicaWrapperCPU):
    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        slots = self.token_lora_indices
        self._rows = {slot: (slots == slot).nonzero()[:, 0] for slot in slots.unique().tolist() if slot >= 0}

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: tuple[Tensor, ...],
        lora_b_stacked: tuple[Tensor, ...],
        scale: float,
        output_slices: tuple[int, ...],
        **_: Any,
    ) -> None:
        x, y = x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1])
        for slot, rows in self._rows.items():
            chosen = x[rows].float()
            terms = [
                chosen @ a[slot, 0].float().T @ b[slot, 0].float().T
                for a, b in zip(lora_a_stacked, lora_b_stacked, strict=True)
            ]
            y[:, : sum(output_slices)].index_add_(0, rows, torch.cat(terms, 1).to(y.dtype), alpha=scale)
