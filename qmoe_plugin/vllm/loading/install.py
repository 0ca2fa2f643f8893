"""Putting one of our modules into a vLLM layer, for the first time or over an earlier one."""

from collections.abc import Hashable

import torch
from torch import nn

from qmoe_kernels import QmoeError
from qmoe_layers import WeightModule


def signature_of(module: nn.Module) -> Hashable:
    """All that a compiled graph or a captured launch assumes of our modules inside `module`."""
    formats = [(name, part.key) for name, part in module.named_modules() if isinstance(part, WeightModule)]
    return *formats, *((name, tuple(tensor.shape)) for name, tensor in _tensors(module).items())


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def install(layer: nn.Module, module: nn.Module, name: str) -> None:
    """Make `module` the layer's `quantized`. On a reload the values move in, and addresses stay."""
    for part in module.modules():
        if isinstance(part, WeightModule):
            part.expose_as_parameters()
    running = getattr(layer, "quantized", None)
    if running is None:
        layer.quantized = module
        return
    if signature_of(running) != signature_of(module):
        raise QmoeError(f"{name}: the new weights have another format than the running ones; restart instead")
    for target, source in zip(_tensors(running).values(), _tensors(module).values(), strict=True):
        target.data.copy_(source)
