"""Check and tune every kernel that a loaded model can reach, before any graph is captured."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.linear import ReplicatedLinear

from qmoe_kernels.selfcheck import Trial, check
from qmoe_layers import QuantEmbedding, QuantExperts, QuantLinear


def _trials(layer: Any, dtype: torch.dtype) -> Iterator[Trial]:
    module = getattr(layer, "quantized", None)
    if isinstance(module, QuantEmbedding):
        yield module.trial()
    if isinstance(module, QuantEmbedding | QuantLinear):
        # Ranks that share no cache could choose other kernels for a router, and so other experts for a token.
        tunable = not isinstance(layer, ReplicatedLinear)
        # Some models use their embedding as the output head; only some ranks and calls add the bias.
        bias = getattr(layer, "bias", None)
        for each in (None,) if bias is None else (None, bias):
            yield from module.trials(getattr(layer, "out_dtype", None) or dtype, each, tunable)
    if isinstance(module, QuantExperts):
        yield from layer.quant_method.trials(layer, dtype)


def warm_up(model: Any, dtype: torch.dtype) -> None:
    check([trial for layer in model.modules() for trial in _trials(layer, dtype)], tune_seconds=None)
