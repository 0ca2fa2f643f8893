"""What the log says once a model is loaded."""

import math
import re
from collections import defaultdict

import torch
from torch import nn

from qmoe_layers import WeightModule
from qmoe_plugin.sizes import megabytes


def _collapsed(names: list[str]) -> str:
    """Names that differ only in their layer number, as one pattern with a count."""
    groups = defaultdict(list)
    for name in dict.fromkeys(names):
        groups[re.sub(r"\.\d+\.", ".*.", name)].append(name)
    return ", ".join(
        f"{pattern} ({len(group)})" if group[1:] else group[0] for pattern, group in groups.items()
    )


def describe(model: nn.Module, dtype: torch.dtype, cache_bytes: int = 0) -> list[str]:
    """The schemes and kernels in use on this rank, what stayed in float, and the memory saved."""
    users, floats, saved = defaultdict(list), [], -cache_bytes
    for name, module in model.named_modules():
        if not isinstance(module, WeightModule):
            continue
        owner, packed = name.partition(".quantized")[0], module.packed
        saved += math.prod(module.shape) * dtype.itemsize - packed.nbytes
        if module.scheme.is_float:
            floats.append(name.replace(".quantized", ""))
        else:
            inputs = (
                f" with {module.spec.input_scheme} activations" if module.spec.quantize_activations else ""
            )
            users[f"{module.scheme}{inputs} on the {packed.kernel} kernel"].append(owner)
    held = cache_bytes
    for name, parameter in model.named_parameters():
        held += parameter.nbytes
        if parameter.ndim > 1 and ".quantized." not in name:
            floats.append(name.removesuffix(".weight"))
    return [
        *(f"{what}: {_collapsed(names)}" for what, names in users.items()),
        f"in float: {_collapsed([*floats, 'norms and biases'])}",
        f"weights take {megabytes(held)} instead of {megabytes(held + saved)} in {dtype}: "
        f"saved {megabytes(saved)} ({saved / (held + saved):.0%})",
    ]
