"""Changing one behaviour of a transformers module while it keeps its class, its forward and its hooks."""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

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
