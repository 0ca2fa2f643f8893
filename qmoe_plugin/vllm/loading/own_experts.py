"""Models that do more with their routed experts than call vLLM's layer."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.checkpoint.matrix import DerivedWeight
from qmoe_plugin.vllm.loading.direct_reads import methods_of

_FIRST = re.compile(r"(?<=\.experts\.)0(?=\.\w+$)")


def check_experts_can_run(model: nn.Module, layers: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    """Refuse here what the model would trip over, once the weights have been read."""
    if not layers:
        return
    for kind in {type(module) for module in model.modules()}:
        if any("post_gemm2_hook" in code.co_names for _, code in methods_of(kind)):
            raise QmoeError(
                f"{kind.__name__} processes each expert's output before the sum, which qmoe does not support"
            )
    stacks = [
        name for name, tensor in checkpoint.tensors.items() if "expert" in name and len(tensor.shape) > 2
    ]
    if stacks and not checkpoint.experts:
        raise QmoeError(f"qmoe does not know the layout of the routed experts in {stacks[0]}")


def with_plain_experts(checkpoint: Checkpoint) -> Checkpoint:
    """For a model that keeps experts in float parameters of its own: they go through its `load_weights`."""
    weights, tensors = dict(checkpoint.weights), dict(checkpoint.tensors)
    for part in checkpoint.projections():
        if _FIRST.search(part.stored_as):
            for number, old in enumerate(part.weights):
                name = _FIRST.sub(str(number), part.stored_as)
                weights[name] = DerivedWeight(name, old.shape, old.scheme, None, old.nbytes, old.read)
        elif all(weight.scheme.is_float for weight in part.weights):
            tensors |= {name: raw for name, raw in checkpoint.raw.items() if name.startswith(part.stored_as)}
        else:
            raise QmoeError(f"{part.stored_as}: vLLM's model runs these experts itself, and only in float")
    return replace(checkpoint, weights=weights, experts={}, tensors=tensors)
