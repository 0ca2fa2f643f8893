"""Changing one behaviour of a transformers module while it keeps its class, its forward and its hooks."""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qmoe_plugin.models import compat

Grafted = TypeVar("Grafted", bound=nn.Module)


@functools.cache
def _combined(original: type, mixin: type) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new, (original, mixin), self.__getstate__()

    # Beneath an embedding subclass, so that its `super().forward` reaches the mixin.
    bases = (original, mixin) if issubclass(mixin, nn.Embedding) else (mixin, original)
    # transformers keys registries by a class's module and name.
    namespace = {"__module__": original.__module__, "__doc__": original.__doc__, "__reduce_ex__": reduce}
    return type(original.__name__, bases, namespace)


def _new(original: type, mixin: type) -> Any:
    return object.__new__(_combined(original, mixin))


def graft(module: Grafted, mixin: type) -> Grafted:
    """Make `module` an instance of `mixin` too. It can still be copied and pickled."""
    if not isinstance(module, mixin):
        original: type = type(module)
        module.__class__ = _combined(original, mixin)
    return module


class ExternalLookup(nn.Embedding):
    """For subclasses of `nn.Embedding`, such as those that scale their output. `lookup` holds the table."""

    lookup: nn.Module

    @property
    def weight(self) -> Any:  # type: ignore[override]
        return self.lookup.weight

    def forward(self, input: Tensor) -> Tensor:
        return self.lookup(input)


class DecodedWeight:
    """For routers and other modules that use `self.weight` in their own way. It is decoded on each use."""

    lookup: Any

    @property
    def weight(self) -> Tensor:
        table = self.lookup.weight
        return self.lookup(torch.arange(table.shape[0], device=table.device))


class ExtendedExperts:
    """For experts with a norm after each, or with novices: constants that stand in for the last experts.

    `routed` holds the matrices, unless the module has kept its own.
    """

    num_experts: int

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if (novices := getattr(self, "novices", None)) is None:
            return self._route(hidden_states, top_k_index, top_k_weights)
        kept = top_k_index < self.num_experts
        shares = top_k_weights.new_zeros(len(top_k_index), self.num_experts + len(novices) + 1)
        shares = shares.scatter_add(1, top_k_index.long(), top_k_weights)[:, self.num_experts : -1]
        routed = self._route(hidden_states, top_k_index * kept, top_k_weights * kept)
        return routed + (shares.to(novices.dtype) @ novices).to(routed.dtype)

    def _route(self, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        if (routed := getattr(self, "routed", None)) is None:
            return super().forward(hidden, index, weights)  # type: ignore[misc]
        if not getattr(self, "has_post_expert_norm", False):
            return routed(hidden, index, weights)
        # Each of a token's slots becomes a token with one expert.
        slots = index.reshape(-1, 1)
        outputs = routed(hidden.repeat_interleave(index.shape[1], 0), slots, weights.new_ones(slots.shape))
        outputs = compat.apply_post_expert_norm(self, outputs, slots[:, 0].clamp(max=self.num_experts - 1))
        return (outputs.unflatten(0, index.shape) * weights[..., None]).sum(1).to(hidden.dtype)


class RoutedLlama4:
    """Llama 4's block, which otherwise runs every token through every expert."""

    router: nn.Module
    experts: nn.Module
    shared_expert: nn.Module
    top_k: int

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        hidden_states = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = self.router(hidden_states)
        chosen = logits.topk(self.top_k, dim=1).indices
        routed = self.experts(hidden_states, chosen, scores.gather(1, chosen))
        return self.shared_expert(hidden_states) + routed, logits
