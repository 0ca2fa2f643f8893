"""Where each tensor of a checkpoint goes in a model. From headers alone, every one is accounted for."""

import re
from dataclasses import dataclass, field

import torch
from torch import nn

from qmoe_kernels.compat import own_parameters
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.reader import Checkpoint
from qmoe_plugin.checkpoint.stored import StoredExperts, StoredTensor, StoredWeight
from qmoe_plugin.checkpoint.unused import is_unused
from qmoe_plugin.models import compat
from qmoe_plugin.models.experts import activation_of, is_experts, size_of
from qmoe_plugin.models.names import Names

_COMPARED_ROWS = 4096


@dataclass
class Placement:
    """What a checkpoint holds, by the model's names: a parameter's for `tensors`, else a module's.

    Modules whose weights are tied share one `StoredWeight`. `problems` says what would stop the load.
    `unused` has the stored names of the tensors and experts that the model rightly has no place for.
    """

    weights: dict[str, StoredWeight] = field(default_factory=dict)
    experts: dict[str, StoredExperts] = field(default_factory=dict)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    unused: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)


def place(checkpoint: Checkpoint, model: nn.Module) -> Placement:
    """Match a checkpoint with a model, which may be on the meta device."""
    placer = _Placer(checkpoint, model)
    for experts in checkpoint.experts.values():
        placer.add_experts(experts)
    for weight in checkpoint.weights.values():
        if slot := placer.claim(f"{weight.name}.weight", weight.shape):
            placer.placement.weights[slot.removesuffix(".weight")] = weight
    for tensor in checkpoint.tensors.values():
        placer.add_tensor(tensor)
    placer.tie()
    placer.placement.problems += [f"{placer.names.on_disk(slot)} is missing" for slot in placer.unfilled]
    return placer.placement


class _Placer:
    def __init__(self, checkpoint: Checkpoint, model: nn.Module) -> None:
        self.checkpoint, self.model, self.names = checkpoint, model, Names(model)
        self.slots = model.state_dict()
        self.unfilled = dict.fromkeys(self.slots)
        self.placement = Placement()
        self._ignored = compat.ignored_on_load(model)

    def _set_aside(self, name: str) -> None:
        """For what has no place in the model."""
        if is_unused(name, self.checkpoint.config) or any(re.search(x, name) for x in self._ignored):
            self.placement.unused.add(name)
        else:
            self.placement.problems.append(f"{name} has no place in {type(self.model).__name__}")

    def claim(self, name: str, shape: tuple[int, ...]) -> str | None:
        if (slot := self.names.in_model(name, self.slots)) is None:
            self._set_aside(name)
            return None
        if slot not in self.unfilled:
            self.placement.problems.append(f"{name} is a second tensor for {slot}")
        elif shape != (wanted := self.slots[slot].shape):
            self.placement.problems.append(f"{name} is {list(shape)}, but config.json implies {list(wanted)}")
        self.unfilled.pop(slot, None)
        return slot

    def add_tensor(self, tensor: StoredTensor) -> None:
        if self._is_filler(tensor) or (slot := self.claim(tensor.name, tensor.shape)) is None:
            return
        if is_experts(self.model.get_submodule(slot.rpartition(".")[0])):
            self.placement.problems.append(f"{tensor.name} holds experts in a layout that is not supported")
        if self.slots[slot].is_floating_point() and tensor.dtype not in (*FLOAT_DTYPES, torch.float64):
            self.placement.problems.append(f"{tensor.name} is {tensor.dtype}, expected float values")
        self.placement.tensors[slot] = tensor

    def _is_filler(self, tensor: StoredTensor) -> bool:
        """AutoGPTQ gives every linear layer a bias, of zeros where the model has none."""
        return (
            self.checkpoint.dialect == "gptq"
            and tensor.name.endswith(".bias")
            and self.names.in_model(tensor.name, self.slots) is None
            and not (self.checkpoint.has_data and tensor.read().any())
        )

    def add_experts(self, stored: StoredExperts) -> None:
        keys = (f"{stored.name}.down_proj", f"{stored.down.stored_as}.weight")
        slot = next(filter(None, (self.names.in_model(key, self.slots, stacking=True) for key in keys)), None)
        name = (slot or "").rpartition(".")[0]
        if not is_experts(module := self.model.get_submodule(name)):
            self._set_aside(stored.name)
            return
        self.placement.experts[name] = stored
        for parameter in own_parameters(module):
            self.unfilled.pop(f"{name}.{parameter}", None)
        found, wanted = (len(stored.down.weights), *stored.down.weights[0].shape), size_of(module)
        if found != wanted:
            self.placement.problems.append(
                f"{stored.down.stored_as} gives {list(found)} for experts, hidden and intermediate, "
                f"but config.json implies {list(wanted)}"
            )
        if activation_of(module, name).gated != (stored.gate is not None):
            state = "has no place in the model" if stored.gate else "is missing"
            self.placement.problems.append(f"{stored.name}.gate_proj {state}")
        for projection in stored.projections:
            if getattr(module, "has_bias", False) != (projection.bias is not None):
                state = "has no place in the model" if projection.bias else "is missing"
                self.placement.problems.append(f"the bias of {projection.stored_as} {state}")

    def tie(self) -> None:
        """As in transformers, either copy serves both modules, and two that differ stay apart."""
        weights, tensors = self.placement.weights, self.placement.tensors
        for pair in getattr(self.model, "all_tied_weights_keys", {}).items():
            present = [slot for slot in pair if slot not in self.unfilled]
            if not present:
                continue
            target, source = (slot.removesuffix(".weight") for slot in pair)
            if present[-1] in tensors:
                tensors.update({slot: tensors[present[-1]] for slot in pair if slot not in tensors})
            elif len(present) == 1 or (self.checkpoint.has_data and _equal(weights[target], weights[source])):
                weights[target] = weights[source] = weights[present[-1].removesuffix(".weight")]
            for slot in pair:
                self.unfilled.pop(slot, None)


def _equal(first: StoredWeight, second: StoredWeight) -> bool:
    if (first.scheme, first.shape) != (second.scheme, second.shape):
        return False
    rows = range(first.shape[0])
    runs = (rows[start : start + _COMPARED_ROWS] for start in rows[::_COMPARED_ROWS])
    return all(torch.equal(first.read(run).dequantize(), second.read(run).dequantize()) for run in runs)
