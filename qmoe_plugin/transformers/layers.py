"""qmoe's layers as transformers' model code expects to find them."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from qmoe_kernels import Activation, QmoeError, quantize
from qmoe_kernels.schemes import FLOAT
from qmoe_layers import QuantEmbedding, QuantLinear, WeightModule
from qmoe_layers.weight import merged
from qmoe_plugin.checkpoint import StoredExperts, StoredWeight
from qmoe_plugin.loading.builder import Builder
from qmoe_plugin.transformers.experts import ModelExperts


@dataclass(frozen=True)
class WeightInfo:
    """What model code asks of `layer.weight`. It is no tensor, so nothing can compute with it by mistake."""

    shape: tuple[int, int]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False

    @classmethod
    def __torch_function__(cls, function: Any, *arguments: Any, **options: Any) -> NoReturn:
        raise QmoeError(
            f"{function.__name__} was given the `weight` of a quantized layer, which is not a tensor; "
            "call the layer or its `dequantize`, or keep it in float through the recipe"
        )


@dataclass(frozen=True)
class WeightValues:
    """The `weight.data` of a linear layer, with the operations through which PEFT merges an adapter."""

    layer: "ModelLinear"

    def clone(self) -> Tensor:
        return self.layer.dequantize(self.layer.weight.dtype)

    def copy_(self, values: Tensor) -> Self:
        self.layer.hold(WeightModule(quantize(values.detach().to(self.layer.weight.dtype), FLOAT)))
        return self

    def __iadd__(self, addend: Tensor) -> Self:
        self.layer.hold(merged(self.layer.segments, addend, self.layer.weight.dtype))
        return self

    def __isub__(self, addend: Tensor) -> Self:
        return self.__iadd__(-addend)


class LinearWeightInfo(WeightInfo):
    data: WeightValues


class ModelLinear(QuantLinear, nn.Linear):  # type: ignore[misc]
    """It is an `nn.Linear` for libraries that find layers by their class, as PEFT does."""

    _dtype_marker: Tensor

    @property  # type: ignore[override]
    def weight(self) -> WeightInfo:
        marker = self._dtype_marker
        info = LinearWeightInfo((self.out_features, self.in_features), marker.dtype, marker.device)
        info.data = WeightValues(self)
        return info

    @weight.setter
    def weight(self, info: object) -> None:
        """PEFT gives a layer its own weight back when it unwraps it."""
        if not isinstance(info, LinearWeightInfo) or info.data.layer is not self:
            raise QmoeError("the `weight` of a quantized layer cannot be replaced")

    def forward(self, input: Tensor) -> Tensor:
        return self.project(input, self.bias, coarse=True)

    def hold(self, weight: WeightModule) -> None:
        self.segments, self.heights = nn.ModuleList([weight]), [self.out_features]  # type: ignore[assignment]


class ModelEmbedding(QuantEmbedding):
    @property
    def weight(self) -> WeightInfo:
        return WeightInfo((self.num_embeddings, self.embedding_dim), self.dtype, self._dtype_marker.device)


class QuantizedLayers:
    """Makes a quantized layer for each matrix that is stored quantized, or that the builder quantizes."""

    def __init__(self, builder: Builder, devices: dict[str, torch.device] | None = None) -> None:
        """`devices` gives, by stored name, the places that differ from the builder's."""
        self._builder, self._devices = builder, devices or {}
        self._embeddings: dict[int, ModelEmbedding] = {}

    def _builder_for(self, name: str) -> Builder:
        return replace(self._builder, device=self._devices.get(name, self._builder.device))

    def linear(self, stored: StoredWeight, bias: Tensor | None, dtype: torch.dtype) -> nn.Module | None:
        builder = self._builder_for(stored.name)
        if builder.scheme_of(stored).is_float:
            return None
        if id(stored) in self._embeddings:
            layer = ModelLinear.tied_to(self._embeddings[id(stored)], bias)
        else:
            weight, allowed = builder.weight(stored), builder.quantize_activations
            layer = ModelLinear.from_quantized(weight, bias, quantize_activations=allowed)
        # An empty buffer follows the module through `to`.
        layer.register_buffer("_dtype_marker", torch.empty(0, dtype=dtype, device=builder.device), False)
        return layer

    def embedding(
        self, stored: StoredWeight, padding_idx: int | None, dtype: torch.dtype
    ) -> nn.Module | None:
        builder = self._builder_for(stored.name)
        if builder.scheme_of(stored).is_float:
            return None
        if id(stored) not in self._embeddings:
            self._embeddings[id(stored)] = ModelEmbedding.from_quantized(
                builder.weight(stored), dtype, padding_idx
            )
        return self._embeddings[id(stored)]

    def other(self, stored: StoredWeight, dtype: torch.dtype) -> nn.Module | None:
        return self.embedding(stored, None, dtype)

    def experts(
        self, stored: StoredExperts, activation: Activation, weight_on_input: bool
    ) -> nn.Module | None:
        builder = self._builder_for(stored.name)
        if not builder.quantizes(stored):
            return None
        built = builder.experts(stored, activation, weight_on_input)
        return ModelExperts(built.banks, built.num_experts, activation, weight_on_input)
