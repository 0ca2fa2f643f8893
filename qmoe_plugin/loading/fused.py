"""The projections that engines join into one matrix."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from qmoe_kernels.quantizers import guess_importance
from qmoe_plugin.checkpoint.contents import Contents
from qmoe_plugin.checkpoint.stored import StoredWeight, values_of

_FUSED = re.compile(r"\.(?:([qkv]_proj)|(gate_proj|up_proj|w1|w3)|(q_a_proj|kv_a_proj_with_mqa))$")


@dataclass(frozen=True)
class Fused:
    """Weights that share their inputs, and that engines join into one matrix: q, k and v, or gate and up."""

    weights: Sequence[StoredWeight]

    @cached_property
    def peak(self) -> float:
        """The largest magnitude. Many engines assume that fused weights share a tensor-wide scale."""
        return max(float(values_of(weight.read()).abs().max()) for weight in self.weights)

    def importance(self, weight: StoredWeight, values: Tensor) -> Tensor:
        """The guess for one of them, whose `values` are at hand. A large input may show in any of them."""
        others = (values_of(other.read().to(values.device)) for other in self.weights if other is not weight)
        return torch.stack([guess_importance(values), *map(guess_importance, others)]).amax(0)


def fused_groups(model: Contents) -> dict[str, Fused]:
    """The group of each matrix, by its name. Most are alone in theirs."""
    groups = defaultdict(list)
    for weight in model.matrices():
        groups[_FUSED.sub(lambda match: f".{match.lastindex}", weight.name), weight.shape[1]].append(weight)
    return {weight.name: fused for fused in map(Fused, groups.values()) for weight in fused.weights}
