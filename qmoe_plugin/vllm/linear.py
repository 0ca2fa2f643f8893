"""The method for vLLM's linear layers, embeddings and output heads."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs


class QmoeLinearMethod(LinearMethodBase):
    """Runs `layer.quantized`, which the loader sets: a `QuantLinear` or a `QuantEmbedding`."""

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        # It takes no memory. Bytes, because models that find a bfloat16 `weight` bypass `apply`.
        shape = sum(output_partition_sizes), input_size_per_partition
        layer.weight = nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), requires_grad=False)
        set_weight_attrs(layer.weight, {"input_dim": 1, "output_dim": 0, **extra_weight_attrs})

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.quantized.project(x, bias, coarse=True)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return layer.quantized(ids)


class QmoeRouterMethod(QmoeLinearMethod):
    """Routers whose logits are float32 must not round them on the way."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.quantized.project(x.to(layer.out_dtype or x.dtype), bias)
