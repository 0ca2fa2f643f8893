"""The methods of a transformers model that must know of its quantized weights."""

import math
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from transformers import GenerationMixin

from qmoe_kernels.backends import OFFLOADED
from qmoe_kernels.offload.cache import ExpertCache
from qmoe_kernels.offload.shelf import place_of
from qmoe_layers import QuantEmbedding, WeightModule
from qmoe_plugin.models.grafts import DecodedWeight
from qmoe_plugin.transformers.replay import Generation
from qmoe_plugin.transformers.saving import SavesQuantized

_generation: ContextVar[Generation | None] = ContextVar("generation", default=None)


class QuantizedModel(SavesQuantized):
    @wraps(GenerationMixin.generate)
    def generate(self: Any, *args: Any, **options: Any) -> Any:
        token = _generation.set(generation := Generation(self))
        try:
            return super().generate(*args, **options)  # type: ignore[misc]
        finally:
            _generation.reset(token)
            generation.end()

    def __call__(self: Any, *args: Any, **inputs: Any) -> Any:
        generation = None if torch.compiler.is_compiling() else _generation.get()
        if args or generation is None or generation.model is not self:
            return super().__call__(*args, **inputs)  # type: ignore[misc]
        return generation(super().__call__, inputs)  # type: ignore[misc]

    @property
    def expert_cache(self: Any) -> ExpertCache | None:
        """None if every expert is resident."""
        weights = (x.packed for x in self.modules() if isinstance(x, WeightModule))
        return next((place_of(x)[0].cache for x in weights if x.spec.backend in OFFLOADED), None)

    def num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """As for the float model. Quantized weights count, and are not trainable."""
        count = super().num_parameters(only_trainable, exclude_embeddings)  # type: ignore[misc]
        if only_trainable:
            return count
        modules = set(self.modules())
        if exclude_embeddings:
            routers = {x.lookup for x in modules if isinstance(x, DecodedWeight)}
            modules -= {x.table for x in modules - routers if isinstance(x, QuantEmbedding)}
        return count + sum(math.prod(x.shape) for x in modules if isinstance(x, WeightModule))
