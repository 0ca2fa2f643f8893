"""A whole model's tensors, on disk or in memory: what readers give and writers take."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qmoe_kernels import QuantizedTensor, Scheme
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.config import Config, text_config
from qmoe_plugin.checkpoint.matrix import take_part
from qmoe_plugin.checkpoint.stored import StoredExperts, StoredProjection, StoredTensor, StoredWeight


@dataclass(frozen=True)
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

    @property
    def parameter_count(self) -> int:
        matrices = [weight for weights in self.modules().values() for weight in weights]
        others = [*self.tensors.values(), *(part.bias for part in self.projections() if part.bias)]
        return sum(math.prod(shape) for shape in (*(x.shape for x in matrices), *(x.shape for x in others)))

    @property
    def dtype(self) -> torch.dtype:
        """The model's float type: the config's, or else that of its norms."""
        config = text_config(self.config)
        named = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
        norms = (tensor.dtype for name, tensor in self.tensors.items() if "norm" in name)
        return next((dtype for dtype in (named, *norms) if dtype in FLOAT_DTYPES), torch.bfloat16)

    def map(
        self,
        function: Callable[[str, StoredWeight], StoredWeight],
        other: Callable[[StoredTensor], StoredTensor] = lambda tensor: tensor,
    ) -> "Contents":
        """The same model with `function(module, weight)` for each matrix and `other(tensor)` for the rest."""

        def each(module: str, weights: Sequence[StoredWeight]) -> list[StoredWeight]:
            return [function(module, weight) for weight in weights]

        parts = {
            part.name: replace(
                part, weights=each(part.name, part.weights), bias=part.bias and other(part.bias)
            )
            for part in self.projections()
        }
        experts = {
            name: replace(
                old, gate=old.gate and parts[old.gate.name], up=parts[old.up.name], down=parts[old.down.name]
            )
            for name, old in self.experts.items()
        }
        weights = {name: function(name, weight) for name, weight in self.weights.items()}
        tensors = {name: other(tensor) for name, tensor in self.tensors.items()}
        return Contents(self.config, weights, experts, tensors)


@dataclass(frozen=True)
class HeldWeight:
    """A matrix in memory, as a `StoredWeight`."""

    name: str
    weight: QuantizedTensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1]

    @property
    def scheme(self) -> Scheme:
        return self.weight.scheme

    @property
    def input_scheme(self) -> Scheme | None:
        return self.weight.input_scheme

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    @property
    def act_order(self) -> bool:
        return self.weight.columns is not None

    def read(self, rows: range | None = None, columns: range | None = None) -> QuantizedTensor:
        return take_part(self.weight, rows, columns).to("cpu")


@dataclass(frozen=True)
class HeldTensor:
    """Any other tensor in memory, as a `StoredTensor`."""

    name: str
    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def read(self) -> Tensor:
        return self.tensor.detach().cpu()
