"""Shrinking an empty model's layers to the experts that a pruned checkpoint has kept."""

import torch
from torch import nn

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.pruning import KEY, kept_experts, pruning_of
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.models.experts import is_experts, size_of, weights_its_input
from qmoe_plugin.models.grafts import ExtendedExperts, graft

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "out_features")


def prune(model: nn.Module, config: Config) -> None:
    if not (settings := pruning_of(config)):
        return
    for name, experts in [(name, module) for name, module in model.named_modules() if is_experts(module)]:
        (count, hidden, _), kept = size_of(experts), kept_experts(config, name)
        if kept is None or kept == count:
            continue
        if kept > count:
            raise QmoeError(f"`{KEY}` keeps {kept} experts of {name}, which has only {count}")
        _narrow(experts, count, kept)
        if settings["method"] == "novice":
            if weights_its_input(experts):
                raise QmoeError(f"{name}: novices are not supported in {type(experts).__name__}")
            novices = experts.get_parameter("down_proj").new_empty(count - kept, hidden)
            graft(experts, ExtendedExperts).novices = nn.Parameter(novices)
            continue
        block = model.get_submodule(name.rpartition(".")[0])
        for key, module in block.named_modules():
            if module is block or role_of(key) is Role.ROUTER:
                _narrow(module, count, kept)
                if getattr(module, "top_k", 0) > kept:
                    raise QmoeError(f"`{KEY}` keeps {kept} experts of {name}, but each token takes more")


def _narrow(module: nn.Module, count: int, kept: int) -> None:
    """The module's own tensors and counts. A routing bias may have a leading axis of 1."""
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        axis = int(tensor.shape == (1, count) and tensor.ndim == 2 and not hasattr(module, "weight"))
        if tensor.ndim and tensor.shape[axis] == count:
            tensor.data = torch.narrow(tensor.data, axis, 0, kept)
    for key in _COUNTS:
        if getattr(module, key, None) == count:
            setattr(module, key, kept)
