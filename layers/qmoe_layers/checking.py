"""Checking the kernels of a model's layers all at once. Otherwise each checks its own at first use."""

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from qmoe_kernels.selfcheck import Trial, check
from qmoe_layers.embedding import QuantEmbedding
from qmoe_layers.experts import QuantExperts
from qmoe_layers.linear import QuantLinear

TOP_K_NAMES = (
    *("num_experts_per_tok", "num_experts_per_token", "top_k_experts"),
    *("moe_topk", "moe_top_k", "moe_k"),
)
"""What configs call the number of experts that a token gets. A plain `top_k` there is the sampler's."""


def _top_k(holders: Iterable[object]) -> int:
    """As a router or a config states it. If that is wrong, the layer's first call checks what it needs."""
    values = (getattr(holder, name, None) for holder in holders for name in ("top_k", *TOP_K_NAMES))
    return next((value for value in values if type(value) is int and value > 0), 2)


def check_model(
    model: nn.Module, dtype: torch.dtype, incoming: Mapping[str, nn.Module] | None = None
) -> None:
    """Check the kernels that the model's layers can reach with activations of `dtype`. On a GPU, tune them.

    `from_pretrained` and `quantize_model` do this themselves. Call it after moving a model to a GPU.
    `incoming` are layers that are about to take the places with those names.
    """
    trials: list[Trial] = []
    for name, layer in (dict(model.named_modules()) | dict(incoming or {})).items():
        if isinstance(layer, QuantExperts):
            parent = model.get_submodule(name.rpartition(".")[0])
            trials += layer.trials(
                dtype, _top_k([parent, *parent.children(), getattr(model, "config", None)])
            )
        elif isinstance(layer, QuantLinear):
            trials += layer.trials(dtype, layer.bias)
        elif isinstance(layer, QuantEmbedding):
            trials.append(layer.trial())
    check(trials, tune_seconds=None)
