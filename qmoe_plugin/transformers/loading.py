"""`from_pretrained`."""

import os
from pathlib import Path

import torch
from transformers import PreTrainedModel

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_layers import check_model
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.checkpoint.config import explained
from qmoe_plugin.loading.builder import Builder
from qmoe_plugin.loading.recipe import Recipe, load_recipe
from qmoe_plugin.models.build import build_model
from qmoe_plugin.models.grafts import graft
from qmoe_plugin.transformers.contents import read_unused
from qmoe_plugin.transformers.layers import QuantizedLayers
from qmoe_plugin.transformers.saving import SavesQuantized


def from_pretrained(
    path_or_id: str | os.PathLike[str],
    recipe: Recipe | Scheme | str | os.PathLike[str] | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    *,
    revision: str | None = None,
    cache_dir: str | Path | None = None,
    quantize_activations: bool | None = None,
) -> PreTrainedModel:
    """A transformers model, in evaluation mode, whose quantized weights are held by qmoe's layers.

    Args:
        path_or_id: a checkpoint's folder, or its id on the hub.
        recipe: a scheme or a recipe file with which to quantize a float checkpoint, one matrix at a time.
        dtype: of the activations and of whatever stays in float. By default, the checkpoint's.
        device: by default, torch's.
        quantize_activations: False forbids the FP8 or FP4 activations that a checkpoint may declare,
            and the int8 ones of the CPU's MoE layers.
    """
    chosen = None if recipe is None else load_recipe(recipe)
    with explained(f"the device {device!r} cannot be used"):
        dtype, device = _as_dtype(dtype), torch.empty(0, device=device).device
    checkpoint = open_checkpoint(path_or_id, revision, cache_dir)
    if chosen is not None and checkpoint.is_quantized:
        raise QmoeError(
            f"{path_or_id} is already quantized ({checkpoint.dialect}), so it takes no recipe; "
            "load it as it is, or change its scheme with `qmoe convert`"
        )
    schemes = {} if chosen is None else chosen.resolve(checkpoint.modules())
    dtype = dtype or checkpoint.dtype
    layers = QuantizedLayers(Builder(device, dtype, schemes, quantize_activations))
    model, placement = build_model(checkpoint, layers, dtype, device)
    check_model(model, dtype)
    model._qmoe_unused = read_unused(checkpoint, placement.unused)
    model.name_or_path = model.config.name_or_path = str(path_or_id)
    return graft(model, SavesQuantized)


def _as_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if found not in FLOAT_DTYPES:
        raise QmoeError(f"dtype {dtype!r} is not supported; use float32, bfloat16 or float16")
    return found
