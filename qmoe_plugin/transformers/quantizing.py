"""`quantize_model`."""

import os
from typing import TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from qmoe_kernels import QmoeError, Scheme
from qmoe_layers import WeightModule
from qmoe_plugin.checkpoint import checkpoint_from_tensors
from qmoe_plugin.checkpoint.skeleton import Placement, swap_layers
from qmoe_plugin.checkpoint.skeleton.experts import is_experts
from qmoe_plugin.checkpoint.skeleton.names import Names
from qmoe_plugin.convert.build import Builder
from qmoe_plugin.convert.recipe import Recipe, load_recipe
from qmoe_plugin.transformers.layers import QuantizedLayers
from qmoe_plugin.transformers.saving import make_saveable

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    recipe: Recipe | Scheme | str | os.PathLike[str],
    *,
    quantize_activations: bool | None = None,
) -> Model:
    """Swap a float model's linear layers, embeddings and experts for quantized ones, in place.

    The recipe's patterns match the names that the family has on disk, as they do everywhere else. After
    an error the model is unchanged. `quantize_activations` is as for `from_pretrained`. Returns the model.
    """
    chosen, names = load_recipe(recipe), Names(model)
    _check(model)
    # The parameters, seen as a checkpoint, take the same path as those that `from_pretrained` reads.
    parameters = {names.on_disk(name): parameter for name, parameter in model.named_parameters()}
    family = getattr(getattr(model, "config", None), "model_type", None)
    checkpoint = checkpoint_from_tensors({"model_type": family}, parameters)
    schemes = chosen.resolve_checkpoint(checkpoint)
    stored_names = {id(parameter): name for name, parameter in parameters.items()}

    placement, devices = Placement(), {}
    experts = {stored.down.stored_as: stored for stored in checkpoint.experts.values()}
    dtype = getattr(model, "dtype", None) or next(model.parameters()).dtype
    for name, module in model.named_modules(remove_duplicate=False):
        parameter = module._parameters.get("down_proj" if is_experts(module) else "weight")
        if parameter is None:
            continue
        stored_name = stored_names[id(parameter)].removesuffix(".weight")
        if stored_name in checkpoint.weights:
            placement.weights[name] = checkpoint.weights[stored_name]
            devices[stored_name] = parameter.device
        elif is_experts(module):
            if stored_name not in experts:
                raise QmoeError(f"{name}: the layout of {type(module).__name__} is not supported")
            placement.experts[name] = experts[stored_name]
            devices[experts[stored_name].name] = parameter.device
    builder = Builder(torch.device("cpu"), dtype, schemes, quantize_activations)
    swap_layers(model, placement, QuantizedLayers(builder, devices))
    return make_saveable(model) if isinstance(model, PreTrainedModel) else model


def _check(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, WeightModule):
            raise QmoeError(f"the model is already quantized: {name} is {module.scheme}")
    if not any("." in name for name, _ in model.named_parameters()):
        raise QmoeError(
            f"{type(model).__name__} has no layers inside it to swap; for a single layer, use the "
            "`from_float` of QuantLinear, QuantEmbedding or QuantExperts"
        )
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise QmoeError(f"{name} is on the meta device; use `from_pretrained` with a recipe instead")
