"""A whole model's tensors, on disk or in memory: what readers give and writers take."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from qmoe_kernels import Scheme
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.config import Config, text_config
from qmoe_plugin.checkpoint.stored import StoredExperts, StoredProjection, StoredTensor, StoredWeight


@dataclass(frozen=True, repr=False)
class Contents:
    """A model's tensors, under the names and with the values of a float checkpoint of its family.

    Attributes:
        config: `config.json`. Settings that a producer keeps in a side file are under `quantization_config`.
            A writer replaces them.
        weights: every matrix other than routed experts, by module name.
        experts: each layer's routed experts, by `<block>.experts`.
        tensors: everything else, by full name.
    """

    config: Config
    weights: Mapping[str, StoredWeight]
    experts: Mapping[str, StoredExperts]
    tensors: Mapping[str, StoredTensor]

    def projections(self) -> Iterator[StoredProjection]:
        for experts in self.experts.values():
            yield from experts.projections

    def modules(self) -> dict[str, list[StoredWeight]]:
        """Every matrix, under the name that recipes know it by. A projection has one for each expert."""
        single = {name: [weight] for name, weight in self.weights.items()}
        return single | {projection.name: list(projection.weights) for projection in self.projections()}

    def matrices(self) -> list[StoredWeight]:
        return [weight for weights in self.modules().values() for weight in weights]

    def others(self) -> list[StoredTensor]:
        """Every tensor that is not a matrix, the experts' biases included."""
        return [*self.tensors.values(), *(part.bias for part in self.projections() if part.bias)]

    @property
    def schemes(self) -> set[Scheme]:
        return {weight.scheme for weight in self.matrices()}

    @property
    def is_quantized(self) -> bool:
        """By the tensors, whatever the config says."""
        return not all(scheme.is_float for scheme in self.schemes)

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(x.shape) for group in (self.matrices(), self.others()) for x in group)

    @property
    def dtype(self) -> torch.dtype:
        """The model's float type: the config's, or else that of its norms, or else bfloat16."""
        config = text_config(self.config)
        named = config.get("dtype") or config.get("torch_dtype") or self.config.get("torch_dtype")
        norms = (tensor.dtype for name, tensor in self.tensors.items() if "norm" in name)
        return next(
            (x for x in (getattr(torch, str(named), None), *norms) if x in FLOAT_DTYPES), torch.bfloat16
        )

    def map(
        self,
        function: Callable[[str, StoredWeight], StoredWeight],
        other: Callable[[StoredTensor], StoredTensor] = lambda tensor: tensor,
    ) -> "Contents":
        """The same model with `function(module, weight)` for each matrix and `other(tensor)` for the rest."""

        def each(part: StoredProjection) -> StoredProjection:
            weights = [function(part.name, weight) for weight in part.weights]
            return replace(part, weights=weights, bias=part.bias and other(part.bias))

        experts = {
            name: StoredExperts(name, old.gate and each(old.gate), each(old.up), each(old.down))
            for name, old in self.experts.items()
        }
        weights = {name: function(name, weight) for name, weight in self.weights.items()}
        tensors = {name: other(tensor) for name, tensor in self.tensors.items()}
        return Contents(self.config, weights, experts, tensors)
