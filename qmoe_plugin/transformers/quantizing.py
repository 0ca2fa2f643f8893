"""`quantize_model`."""

import math
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from huggingface_hub import constants
from torch import nn
from transformers import PreTrainedModel

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.compat import own_parameters
from qmoe_layers import WeightModule, check_model
from qmoe_plugin.checkpoint import checkpoint_from_tensors, open_checkpoint
from qmoe_plugin.checkpoint.families import family_of, renamed
from qmoe_plugin.loading.builder import Builder
from qmoe_plugin.loading.fused import fused_groups
from qmoe_plugin.loading.recipe import Recipe, load_recipe
from qmoe_plugin.models.build import is_replaced, swap_layers
from qmoe_plugin.models.experts import is_experts, weights_its_input
from qmoe_plugin.models.grafts import graft
from qmoe_plugin.models.names import Names
from qmoe_plugin.models.placement import Placement, place
from qmoe_plugin.transformers.contents import read_unused
from qmoe_plugin.transformers.hooks import check_attachments, move_hooks
from qmoe_plugin.transformers.layers import QuantizedLayers
from qmoe_plugin.transformers.model import QuantizedModel
from qmoe_plugin.transformers.origin import Origin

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
    schemes = chosen.resolve(checkpoint.modules())
    renames = family_of(checkpoint.config).renames
    stored_names = {id(parameter): name for name, parameter in parameters.items()}

    placement, devices = Placement(), {}
    experts = {stored.down.stored_as: stored for stored in checkpoint.experts.values()}
    dtype = getattr(model, "dtype", None) or next(model.parameters()).dtype
    for name, module in model.named_modules(remove_duplicate=False):
        parameter = own_parameters(module).get("down_proj" if is_experts(module) else "weight")
        if parameter is None:
            continue
        stored_name = renamed(stored_names[id(parameter)], renames).removesuffix(".weight")
        if stored_name in checkpoint.weights:
            placement.weights[name] = checkpoint.weights[stored_name]
            devices[stored_name] = parameter.device
        elif is_experts(module):
            if stored_name not in experts:
                raise QmoeError(f"{name}: the layout of {type(module).__name__} is not supported")
            placement.experts[name] = experts[stored_name]
            devices[experts[stored_name].name] = parameter.device
    builder = Builder(torch.device("cpu"), dtype, schemes, quantize_activations, fused_groups(checkpoint))
    changing = _changing(model, placement, builder)
    for name, module in changing.items():
        check_attachments(name, module, is_replaced(name, module))
    if isinstance(model, PreTrainedModel) and not hasattr(model, "_qmoe_unused"):
        _recover_unused(model)
    swap_layers(model, placement, QuantizedLayers(builder, devices), partial(check_model, model, dtype))
    if isinstance(model, PreTrainedModel):
        folder = getattr(model, "_qmoe_origin", Origin()).folder
        model._qmoe_origin = Origin.of(checkpoint, chosen, folder, quantize_activations)
    for name, module in changing.items():
        move_hooks(module, model.get_submodule(name))
    return graft(model, QuantizedModel) if isinstance(model, PreTrainedModel) else model


def _changing(model: nn.Module, placement: Placement, builder: Builder) -> dict[str, nn.Module]:
    """The modules that the swap replaces, or gives a new class."""
    names = [name for name, stored in placement.weights.items() if not builder.scheme_of(stored).is_float]
    names += [name for name, stored in placement.experts.items() if builder.quantizes(stored)]
    names += [name.rpartition(".")[0] for name in names if weights_its_input(model.get_submodule(name))]
    return {name: model.get_submodule(name) for name in names}


def _recover_unused(model: PreTrainedModel) -> None:
    """Read what transformers left out on loading, if the checkpoint is on this machine and qmoe reads it."""
    folder, found = Path(model.name_or_path), []
    snapshots = Path(constants.HF_HUB_CACHE, "--".join(["models", *folder.parts]), "snapshots")
    for candidate in [folder] if model.name_or_path and folder.is_dir() else sorted(snapshots.glob("*")):
        with suppress(OSError, ValueError):
            checkpoint = open_checkpoint(candidate)
            found.append((checkpoint, place(checkpoint, model)))
    if len(found) > 1:  # transformers keeps no record of the revision that it loaded.
        found.sort(key=lambda pair: _distance(model, pair[1]))
    if found:
        model._qmoe_unused = read_unused(found[0][0], found[0][1].unused)
        model._qmoe_origin = Origin(folder=found[0][0].folder)


def _distance(model: nn.Module, placement: Placement) -> float:
    """How far the model is from a checkpoint, by its small tensors and each matrix's first row."""
    if placement.problems:
        return math.inf
    state = model.state_dict()
    pairs = [(state[name], stored.read()) for name, stored in placement.tensors.items()]
    for name, weight in placement.weights.items():
        pairs.append((state[f"{name}.weight"][:1], weight.read(range(1)).dequantize()))
    return sum(float((ours.cpu().float() - theirs.float()).square().sum()) for ours, theirs in pairs)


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
