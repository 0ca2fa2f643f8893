"""The trial of experts with adapters, which run stage by stage."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from qmoe_kernels.ops.adapter import NO_ADAPTER, Adapter, Factors
from qmoe_kernels.packed import PackedWeight, pack
from qmoe_kernels.selfcheck.trials import PROBES, Call, MoeTrial, Trial, random_values


@dataclass(eq=False)
class AdaptedMoeTrial(MoeTrial):
    """With random factors of the same kind as those of `adapter`, for batches of at most `limit` tokens."""

    adapter: Adapter = NO_ADAPTER
    limit: int = PROBES

    @classmethod
    def of(cls, trial: Trial, adapter: Adapter, limit: int) -> Self:
        plain = {field.name: getattr(trial, field.name) for field in fields(trial)}
        return cls(**plain, adapter=adapter, limit=limit)

    @property
    def _packed(self) -> list[PackedWeight]:
        return [*(self.adapter.gate_up or ()), *(self.adapter.down or ())]

    @property
    def settings(self) -> Hashable:
        return super().settings, self.adapter.slots, self.limit, *(factor.key for factor in self._packed)

    @property
    def problem(self) -> Any:
        return None

    def token_counts(self) -> list[int]:
        if not self.compiles:
            return super().token_counts()
        from qmoe_kernels.triton.ops.matmuls import grouped_token_counts

        kinds = self.weights, self._packed
        counts = {count for kind in kinds for count in grouped_token_counts(kind, self.top_k, self.dtype)}
        return sorted(count for count in counts if count <= self.limit)

    @functools.cached_property
    def _values(self) -> list[Tensor]:
        """`a` and `b` of gate and up, then of down, each as [experts, slots, ...]."""
        (experts, hidden, inner), values = self.down.shape, []
        for factors, height, width in (
            (self.adapter.gate_up, inner * (1 + self.activation.gated), hidden),
            (self.adapter.down, hidden, inner),
        ):
            assert factors is not None
            rank, dtype = factors.a.shape[1], factors.a.spec.scale_dtype
            for shape in (rank, width), (height, rank):
                whole = experts, self.adapter.slots, *shape
                values.append(random_values(whole, dtype, self.down.device) / shape[1] ** 0.5)
        return values

    def _call(self, x: Tensor, index: Tensor, shares: Tensor) -> Call:
        packed = [pack(values.flatten(0, 1), self.down.spec.backend) for values in self._values]
        choices = torch.arange(len(x), dtype=torch.int32, device=x.device) % PROBES % self.adapter.slots
        adapter = Adapter(Factors(*packed[:2]), Factors(*packed[2:]), self.adapter.slots, choices)
        return functools.partial(super()._call(x, index.int(), shares), adapter=adapter)  # type: ignore[call-arg]

    def _on_reference(self) -> Self:
        chosen = super()._on_reference()
        vars(chosen)["_values"] = [values[self._chosen] for values in self._values]
        return chosen
