"""Filling a model from a checkpoint, one module at a time."""

import re
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qmoe_kernels import Activation
from qmoe_kernels.compat import own_parameters, unsaved_buffers
from qmoe_plugin.checkpoint.config import explained
from qmoe_plugin.checkpoint.reader import Checkpoint
from qmoe_plugin.checkpoint.stored import StoredExperts, StoredWeight, read_values, values_of
from qmoe_plugin.models import compat
from qmoe_plugin.models.empty import empty_model
from qmoe_plugin.models.experts import (
    activation_of,
    expert_parameters,
    extends_experts,
    fill_in_float,
    is_experts,
    weights_its_input,
)
from qmoe_plugin.models.fit import check_fit
from qmoe_plugin.models.grafts import DecodedWeight, ExtendedExperts, ExternalLookup, RoutedLlama4, graft
from qmoe_plugin.models.placement import Placement, place

_WEIGHT_USED_DIRECTLY = re.compile(r"\.(dt_proj|router\.classifier)$")
"""Linear layers whose model multiplies by their `weight` instead of calling them."""


class Layers(Protocol):
    """Makes the modules that hold a model's matrices. None leaves them as ordinary float parameters.

    Tied modules are given the same `stored`, and the embedding comes first. `dtype` is the parameter's.
    """

    def linear(self, stored: StoredWeight, bias: Tensor | None, dtype: torch.dtype) -> nn.Module | None: ...

    def embedding(
        self, stored: StoredWeight, padding_idx: int | None, dtype: torch.dtype
    ) -> nn.Module | None:
        """Some models ask the result for `weight.device` or `weight.dtype`."""

    def other(self, stored: StoredWeight, dtype: torch.dtype) -> nn.Module | None:
        """An embedding of the rows of a matrix, such as a router's, that its module uses directly."""

    def experts(
        self, stored: StoredExperts, activation: Activation, weight_on_input: bool
    ) -> nn.Module | None:
        """A module that is called with `(hidden_states, top_k_index, top_k_weights)`.

        If it has a method `stand_in_for`, that is given the module that it replaces.
        """


def build_model(
    checkpoint: Checkpoint, layers: Layers, dtype: torch.dtype | None, device: torch.device
) -> tuple[PreTrainedModel, Placement]:
    """The checkpoint's model, in evaluation mode."""
    model = empty_model(checkpoint, dtype)
    return model, fill_model(model, checkpoint, layers, device)


def fill_model(
    model: PreTrainedModel, checkpoint: Checkpoint, layers: Layers, device: torch.device
) -> Placement:
    """Load a model that is on the meta device. Nothing is read until every tensor has its place."""
    placement = place(checkpoint, model)
    check_fit(placement.problems)
    _keep_in_float32(model)
    with explained("transformers cannot build the model in config.json"):
        _compute_buffers(model, device)
    loaded: dict[int, Tensor] = {}

    def load(name: str, stored: object, values: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        empty = getattr(model.get_submodule(owner), attribute)
        if id(stored) not in loaded:
            values = values.to(device, empty.dtype)
            is_parameter = isinstance(empty, nn.Parameter)
            loaded[id(stored)] = nn.Parameter(values, empty.requires_grad) if is_parameter else values
        setattr(model.get_submodule(owner), attribute, loaded[id(stored)])

    for name, tensor in placement.tensors.items():
        load(name, tensor, read_values(tensor))
    swapped = swap_layers(model, placement, layers)
    for name, weight in placement.weights.items():
        if name not in swapped:
            load(f"{name}.weight", weight, values_of(weight.read(), model.get_submodule(name).weight.dtype))
    for name, experts in placement.experts.items():
        if name not in swapped:
            fill_in_float(model.get_submodule(name), experts, device)
    model.eval()
    return placement


def _keep_in_float32(model: PreTrainedModel) -> None:
    patterns = [pattern.replace("*", ".*") for pattern in compat.kept_in_float32(model)]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()


def _compute_buffers(model: PreTrainedModel, device: torch.device) -> None:
    """Buffers that are never saved, such as rotary frequencies, as transformers initializes them."""
    for module in model.modules():
        unsaved = unsaved_buffers(module)
        for name in unsaved:
            setattr(module, name, torch.empty_like(getattr(module, name), device=device))
        compat.mark_initialized(module, not unsaved)
    model.initialize_weights()


def swap_layers(
    model: nn.Module,
    placement: Placement,
    layers: Layers,
    approve: Callable[[dict[str, nn.Module]], None] = lambda made: None,
) -> set[str]:
    """Put `layers`' modules in the model, and return the names of those replaced.

    The model changes only once all of them are made and approved, so after an error it is as it was.
    """
    made: dict[str, nn.Module] = {}
    for name in sorted(placement.weights, key=lambda x: not isinstance(model.get_submodule(x), nn.Embedding)):
        if (layer := _make(name, model.get_submodule(name), placement.weights[name], layers)) is not None:
            made[name] = layer
    for name, stored in placement.experts.items():
        old = model.get_submodule(name)
        if (layer := layers.experts(stored, activation_of(old, name), weights_its_input(old))) is not None:
            made[name] = layer
            if callable(stand_in_for := getattr(layer, "stand_in_for", None)):
                stand_in_for(old)
    approve(made)
    for name, layer in made.items():
        old = model.get_submodule(name)
        layer.train(old.training)
        if is_replaced(name, old):
            model.set_submodule(name, layer)
        elif is_experts(old):
            for parameter in expert_parameters(old):
                del own_parameters(old)[parameter]
            graft(old, ExtendedExperts).routed = layer
        else:
            del old.weight
            graft(old, ExternalLookup if isinstance(old, nn.Embedding) else DecodedWeight).lookup = layer
        if weights_its_input(old):
            graft(model.get_submodule(name.rpartition(".")[0]), RoutedLlama4)
    _forget_ties(model, placement, made)
    return set(made)


def is_replaced(name: str, module: nn.Module) -> bool:
    """Whether swapping puts another module in this one's place. Others keep their own forward."""
    if is_experts(module):
        return not extends_experts(module)
    return type(module) is nn.Embedding or _is_called_linear(name, module)


def _is_called_linear(name: str, module: nn.Module) -> bool:
    return type(module) is nn.Linear and not _WEIGHT_USED_DIRECTLY.search(name)


def _make(name: str, old: nn.Module, stored: StoredWeight, layers: Layers) -> nn.Module | None:
    dtype = old.get_parameter("weight").dtype
    if isinstance(old, nn.Linear) and _is_called_linear(name, old):
        return layers.linear(stored, old.bias, dtype)
    if isinstance(old, nn.Embedding):
        return layers.embedding(stored, old.padding_idx, dtype) if old.max_norm is None else None
    return layers.other(stored, dtype)


def _forget_ties(model: nn.Module, placement: Placement, made: dict[str, nn.Module]) -> None:
    """Keep `tie_weights` away from weights that are no longer parameters, or that differ on disk."""
    for pair in getattr(model, "all_tied_weights_keys", {}).items():
        target, source = (slot.removesuffix(".weight") for slot in pair)
        apart = placement.weights.get(target) is not placement.weights.get(source)
        if apart or made.keys() & {target, source}:
            for module in model.modules():
                if isinstance(module, PreTrainedModel):
                    compat.forget_ties(module)
            return
