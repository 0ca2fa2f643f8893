"""`from_pretrained`."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_layers import check_model
from qmoe_plugin.checkpoint import Checkpoint, open_checkpoint
from qmoe_plugin.checkpoint.config import explained
from qmoe_plugin.loading.builder import Builder
from qmoe_plugin.loading.fused import fused_groups
from qmoe_plugin.loading.recipe import Recipe, load_recipe
from qmoe_plugin.models.build import fill_model
from qmoe_plugin.models.empty import empty_model, generation_config
from qmoe_plugin.models.grafts import graft
from qmoe_plugin.sizes import as_bytes
from qmoe_plugin.transformers.contents import read_unused
from qmoe_plugin.transformers.layers import QuantizedLayers
from qmoe_plugin.transformers.model import QuantizedModel
from qmoe_plugin.transformers.offloading import choose_offload
from qmoe_plugin.transformers.origin import Origin

Device = torch.device | str | int
DeviceMap = Device | Mapping[str, Device]

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def from_pretrained(
    path_or_id: str | os.PathLike[str],
    recipe: Recipe | Scheme | str | os.PathLike[str] | None = None,
    dtype: torch.dtype | str | None = None,
    device: Device | None = None,
    *,
    revision: str | None = None,
    cache_dir: str | Path | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    device_map: DeviceMap | None = None,
    torch_dtype: torch.dtype | str | None = None,
    attn_implementation: str | None = None,
    quantize_activations: bool | None = None,
    expert_memory: int | str | None = None,
) -> PreTrainedModel:
    """A transformers model, in evaluation mode, whose quantized weights are held by qmoe's layers.

    Args:
        path_or_id: a checkpoint's folder, or its id on the hub.
        recipe: a scheme or a recipe file with which to quantize a float checkpoint, one matrix at a time.
        dtype: of the activations and of whatever stays in float. By default, the checkpoint's.
        device: by default, torch's.
        device_map: as in transformers, if it comes to one device.
        torch_dtype: transformers' older name for `dtype`.
        quantize_activations: False forbids the FP8 or FP4 activations that a checkpoint may declare,
            and the int8 ones of the CPU's MoE layers.
        expert_memory: the most that experts may take of the device, in bytes or as in "4GB". The others wait
            in host memory, or for the CPU on disk. `model.expert_cache.traffic` then counts what moves.
    """
    chosen = None if recipe is None else load_recipe(recipe)
    budget = None if expert_memory is None else as_bytes(expert_memory, "expert_memory")
    dtype, torch_dtype = as_dtype(dtype), as_dtype(torch_dtype)
    if dtype and torch_dtype and dtype != torch_dtype:
        raise QmoeError(f"dtype is {dtype}, but its other name, torch_dtype, is {torch_dtype}")
    if device is not None and device_map is not None:
        raise QmoeError("give `device` or `device_map`, not both")
    place = one_device(device_map if device is None else device)
    checkpoint = open_checkpoint(
        path_or_id, revision, cache_dir, token=token, local_files_only=local_files_only
    )
    model = empty_model(checkpoint, dtype or torch_dtype, attention=attn_implementation)
    if (settings := generation_config(checkpoint)) is not None:
        model.generation_config = settings
    model.name_or_path = model.config.name_or_path = str(path_or_id)
    dtype = dtype or torch_dtype or checkpoint.dtype
    return load_into(model, checkpoint, chosen, dtype, place, quantize_activations, budget)


def load_into(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    recipe: Recipe | None,
    dtype: torch.dtype,
    device: torch.device,
    quantize_activations: bool | None,
    budget: int | None,
) -> PreTrainedModel:
    """Give a model on the meta device its weights."""
    if recipe is not None and checkpoint.is_quantized:
        raise QmoeError(
            f"{model.name_or_path} is already quantized ({checkpoint.dialect}), so it takes no recipe; "
            "load it as it is, or change its scheme with `qmoe convert`"
        )
    schemes = {} if recipe is None else recipe.resolve(checkpoint.modules())
    builder = Builder(device, dtype, schemes, quantize_activations, fused_groups(checkpoint))
    offload = choose_offload(checkpoint, builder, budget)
    layers = QuantizedLayers(builder if offload is None else offload.building(checkpoint, builder))
    placement = fill_model(model, checkpoint, layers, device)
    if offload is not None:
        offload.open()
    check_model(model, dtype)
    if offload is not None:
        offload.cache.count_from_now()
    model._qmoe_origin = Origin.of(checkpoint, recipe, checkpoint.folder, quantize_activations)
    model._qmoe_unused = read_unused(checkpoint, placement.unused)
    return graft(model, QuantizedModel)


def one_device(device_map: DeviceMap | None) -> torch.device:
    """The device that a `device_map` stands for. A strategy, such as `auto`, takes the current GPU if any."""
    if isinstance(device_map, Mapping):
        if "disk" in device_map.values() or len(devices := set(map(one_device, device_map.values()))) != 1:
            raise QmoeError(
                f"a model is loaded on one device, but device_map is {device_map}; "
                "`vllm serve` splits one over several"
            )
        return devices.pop()
    if device_map in _STRATEGIES:
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    with explained(f"the device {device_map!r} cannot be used"):
        return torch.empty(0, device=device_map).device


def as_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if found not in FLOAT_DTYPES:
        raise QmoeError(f"dtype {dtype!r} is not supported; use float32, bfloat16 or float16")
    return found
