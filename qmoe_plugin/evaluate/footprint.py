"""What a model needs to run, from its headers, and whether this machine has it."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from qmoe_layers.checking import TOP_K_NAMES
from qmoe_plugin.checkpoint.config import Config, text_config
from qmoe_plugin.checkpoint.contents import Contents
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.unused import is_unused

ENGINE_BYTES = 2_000_000_000
"""An allowance for the engine itself and its activations."""

LEAST_TOKENS = 4096
"""A model fits if the KV cache has room for this many."""

_FUSED_QKV = ("qkv_proj", "query_key_value", "Wqkv")
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Fit:
    """`kv_tokens` is how many tokens the memory that is left would cache, if that is known."""

    fits: bool
    kv_tokens: int | None


@dataclass(frozen=True)
class Footprint:
    """`memory` is all that `device` has, in bytes. A figure is None where the headers do not tell it."""

    active_parameters: int | None
    kv_bytes_per_token: int | None
    device: str
    memory: int

    def fit(self, weight_bytes: int) -> Fit:
        left = self.memory - ENGINE_BYTES - weight_bytes
        if not self.kv_bytes_per_token:
            return Fit(left >= 0, None)
        tokens = max(left, 0) // self.kv_bytes_per_token
        return Fit(tokens >= LEAST_TOKENS, tokens)


@dataclass(frozen=True)
class Forecast:
    """What `qmoe convert` would make of a model with a recipe. `bytes` counts the tensors."""

    recipe: str
    format: str
    bytes: int
    bits_per_weight: float
    fit: Fit
    tokens_per_second: float | None


def serving_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def footprint_of(model: Contents) -> Footprint:
    device = serving_device()
    return Footprint(_active_parameters(model), _kv_bytes(model), str(device), memory_of(device))


def memory_of(device: torch.device) -> int:
    """A GPU's memory, or the machine's within its container's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def top_k_of(model: Contents) -> int:
    """The experts that a token gets in each layer, or 0 if the config does not say."""
    config = text_config(model.config)
    return next((config[key] for key in TOP_K_NAMES if isinstance(config.get(key), int)), 0)


def _active_parameters(model: Contents) -> int | None:
    """Everything but the routed experts that a token skips, and the tensors that the model does not use."""
    top_k = top_k_of(model)
    if model.experts and top_k < 1:
        return None
    sizes = {name: math.prod(x.shape) for held in (model.weights, model.tensors) for name, x in held.items()}
    for part in model.projections():
        rows, columns = part.weights[0].shape
        sizes[part.name] = min(top_k, len(part.weights)) * rows * (columns + (part.bias is not None))
    return sum(size for name, size in sizes.items() if not is_unused(name, model.config))


def _kv_bytes(model: Contents) -> int | None:
    """In the model's dtype. Layers with a sliding window count in full, and recurrent ones not at all."""
    config, width = text_config(model.config), 0
    recurrent = {name.rpartition(".")[0] for name in model.tensors if name.endswith(".A_log")}
    for name, weight in model.weights.items():
        block, _, projection = name.rpartition(".")
        if projection not in ("kv_a_proj_with_mqa", "k_proj", *_FUSED_QKV) or block in recurrent:
            continue
        if role_of(name) is not Role.PROJECTION or is_unused(name, config) or _is_linear(name, config):
            continue
        rows = weight.shape[0]
        if projection == "kv_a_proj_with_mqa":
            width += rows
        elif projection == "k_proj":
            width += rows + model.weights.get(f"{block}.v_proj", weight).shape[0]
        else:
            heads, shared = config.get("num_attention_heads"), config.get("num_key_value_heads")
            if not isinstance(heads, int) or not isinstance(shared, int):
                return None
            width += rows * 2 * shared // (heads + 2 * shared)
    return width * model.dtype.itemsize or None


def _is_linear(name: str, config: Config) -> bool:
    kinds, layer = config.get("layer_types"), re.search(r"\blayers\.(\d+)\.", name)
    return bool(layer and isinstance(kinds, list) and kinds[int(layer[1]) :][:1] == ["linear_attention"])
