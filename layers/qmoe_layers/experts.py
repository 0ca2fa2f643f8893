"""`QuantExperts`."""

from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from qmoe_kernels import (
    SWIGLU,
    Activation,
    PackedWeight,
    QuantizedTensor,
    Scheme,
    quantize,
)
from qmoe_kernels.compat import children_of
from qmoe_kernels.ops.adapter import Adapter, Factors
from qmoe_kernels.ops.fused_banks import can_fuse, fused_banks
from qmoe_kernels.ops.fused_moe import check_biases, check_experts, run_bank
from qmoe_kernels.ops.settings import needs_gradient
from qmoe_kernels.protocol.operands import Bank
from qmoe_kernels.selfcheck import MoeTrial, Trial
from qmoe_kernels.shards import join_rows
from qmoe_layers.weight import WeightModule, check_at_first_use, frozen


class ExpertBank(nn.Module):
    """Stacked experts that share their formats: the operands of one `fused_moe` call.

    `members` are their numbers in the layer; by default 0, 1, 2 and so on. If the bank holds only some of
    their intermediate channels, or has reordered them, `channels` [E, I] are the numbers that those had.
    """

    slots: Tensor | None

    def __init__(
        self,
        gate_up: QuantizedTensor | Sequence[QuantizedTensor] | Sequence[PackedWeight],
        down: QuantizedTensor | PackedWeight,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        members: Sequence[int] | None = None,
        quantize_activations: bool | None = None,
        channels: Tensor | None = None,
    ) -> None:
        super().__init__()
        parts: Sequence[Any] = [gate_up] if isinstance(gate_up, QuantizedTensor) else gate_up
        parts = parts if isinstance(down, PackedWeight) else join_rows(parts)
        segments = nn.ModuleList(WeightModule(part, quantize_activations) for part in parts)
        self.gate_up: Sequence[WeightModule] = segments  # type: ignore[assignment]
        self.down = WeightModule(down, quantize_activations)
        self.gate_up_bias, self.down_bias = frozen(gate_up_bias), frozen(down_bias)
        self.members = tuple(range(down.shape[0]) if members is None else members)
        self.register_buffer("slots", None, persistent=False)
        self.register_buffer("channels", channels, persistent=False)

    @property
    def weights(self) -> tuple[list[PackedWeight], PackedWeight]:
        return [segment.packed for segment in children_of(self, "gate_up")], self.down.packed

    def place_in(self, num_experts: int) -> None:
        """Set `slots[expert + 1]` to each expert's position here, or -1, unless this is the whole layer."""
        if self.members != tuple(range(num_experts)):
            self.slots = torch.full((num_experts + 2,), -1, device=self.down.packed.device)
            self.slots[1:][list(self.members)] = torch.arange(len(self.members), device=self.slots.device)

    def own_experts(self, adapter: Adapter) -> Adapter:
        """The part for `members`, of one adapter for the whole layer. Its factors are tensors."""
        if self.slots is None:
            return adapter
        gate_up, down = (
            factors and Factors(*(factor[list(self.members)] for factor in factors))
            for factors in (adapter.gate_up, adapter.down)
        )
        return Adapter(gate_up, down)

    def own_channels(self, adapter: Adapter) -> Adapter:
        """The part for `channels`, of what `own_experts` gave."""
        # The pickles of earlier releases have none.
        if (channels := getattr(self, "channels", None)) is None:
            return adapter
        gate_up, down, index = adapter.gate_up, adapter.down, channels.long()[:, None]
        if gate_up is not None:
            halves = sum(segment.shape[1] for segment in self.gate_up) // self.down.shape[2]
            rows = gate_up.b.unflatten(1, (halves, -1)).take_along_dim(index[..., None], 2)
            gate_up = Factors(gate_up.a, rows.flatten(1, 2))
        return Adapter(gate_up, down and Factors(down.a.take_along_dim(index, 2), down.b))

    def forward(
        self,
        x: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        activation: Activation,
        weight_on_input: bool,
        layer_experts: int,
        adapter: Adapter | None = None,
    ) -> Tensor:
        """These experts' share of the layer's result. The routing numbers experts as the layer does."""
        index, bank = top_k_index, Bank(*self.weights, self.gate_up_bias, self.down_bias)
        if (slots := self.slots) is not None:
            index = slots.index_select(0, index.flatten() + 1).view(index.shape).to(index.dtype)
        top_k, settings = index.shape[-1], (activation, weight_on_input, layer_experts)
        detail = top_k, *settings, *[segment.key for segment in bank.gate_up]
        check_at_first_use(bank.down, x, detail, lambda: self.trials(x.dtype, top_k, *settings))
        return run_bank(x, bank, index, top_k_weights, *settings, adapter)

    def trials(self, dtype: torch.dtype, top_k: int, *settings: Any) -> list[Trial]:
        """What checks the kernels of `forward`, whose last three arguments are the `settings`."""
        biases = self.gate_up_bias, self.down_bias
        return [MoeTrial(*self.weights, top_k, dtype, *biases, *settings)] * (top_k > 0)


class QuantExperts(nn.Module):
    """A layer's routed experts, frozen and quantized, called as transformers calls its own.

    Gradients reach the hidden states and the router's weights. There is one bank, unless the experts of
    the layer differ in format. Experts that are in no bank contribute nothing.
    """

    def __init__(
        self,
        banks: Sequence[ExpertBank],
        num_experts: int,
        activation: Activation = SWIGLU,
        weight_on_input: bool = False,
    ) -> None:
        super().__init__()
        self.banks: Sequence[ExpertBank] = nn.ModuleList(banks)  # type: ignore[assignment]
        self.num_experts, self.activation, self.weight_on_input = num_experts, activation, weight_on_input
        for bank in banks:
            gate_up, down = bank.weights
            check_experts(gate_up, down, activation)
            check_biases(down, bank.gate_up_bias, bank.down_bias, activation)
            bank.place_in(num_experts)

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        scheme: Scheme | str,
        *,
        down_scheme: Scheme | str | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: Activation = SWIGLU,
        weight_on_input: bool = False,
        quantize_activations: bool | None = None,
    ) -> Self:
        """From `gate_up` [E, 2I, H], gate first ([E, I, H] if not gated), and `down` [E, H, I]."""
        return cls.from_quantized(
            quantize(gate_up, scheme),
            quantize(down, down_scheme or scheme),
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            activation=activation,
            weight_on_input=weight_on_input,
            quantize_activations=quantize_activations,
        )

    @classmethod
    def from_quantized(
        cls,
        gate_up: QuantizedTensor | Sequence[QuantizedTensor],
        down: QuantizedTensor,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: Activation = SWIGLU,
        weight_on_input: bool = False,
        quantize_activations: bool | None = None,
    ) -> Self:
        """As `from_float`. `gate_up` may be the pair `[gate, up]`, each with its own scheme."""
        bank = ExpertBank(gate_up, down, gate_up_bias, down_bias, None, quantize_activations)
        return cls([bank], down.shape[0], activation, weight_on_input)

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        adapters: Sequence[Adapter] | None = None,
    ) -> Tensor:
        """[T, H], [T, k], [T, k] -> [T, H]. An index of -1 or `num_experts` means no expert.

        `adapters` has one for each bank.
        """
        held: Collection[ExpertBank] = children_of(self, "banks")
        if adapters is None and len(held) > 1:
            banks = [Bank(*bank.weights, bank.gate_up_bias, bank.down_bias, bank.slots) for bank in held]
            biases = [bias for bank in banks for bias in (bank.gate_up_bias, bank.down_bias)]
            if can_fuse(banks) and not needs_gradient(hidden_states, top_k_weights, *biases):
                settings = self.num_experts, self.activation, self.weight_on_input
                return fused_banks(hidden_states, banks, top_k_index, top_k_weights, *settings)
        total = None
        for number, bank in enumerate(held):
            adapter = None if adapters is None else adapters[number]
            part = bank(hidden_states, top_k_index, top_k_weights, *self._settings, adapter)
            total = part if total is None else total.float() + part
        if total is None:
            return torch.zeros_like(hidden_states)
        return total if len(held) == 1 else total.to(hidden_states.dtype)

    @property
    def _settings(self) -> tuple[Activation, bool, int]:
        return self.activation, self.weight_on_input, self.num_experts

    def trials(self, dtype: torch.dtype, top_k: int) -> list[Trial]:
        """What checks the kernels of `forward`."""
        return [trial for bank in self.banks for trial in bank.trials(dtype, top_k, *self._settings)]

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, activation={self.activation.function}"
