"""Where each tensor of a checkpoint goes in a model. From headers alone, every one is accounted for."""

import re
from dataclasses import dataclass, field

import torch
from torch import nn

from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.raw import DerivedTensor
from qmoe_plugin.checkpoint.reader import Checkpoint
from qmoe_plugin.checkpoint.stored import StoredExperts, StoredTensor, StoredWeight, values_of
from qmoe_plugin.checkpoint.unused import is_unused
from qmoe_plugin.models import compat
from qmoe_plugin.models.conversions import Stored
from qmoe_plugin.models.empty import with_towers
from qmoe_plugin.models.experts import activation_of, expert_parameters, is_experts, size_of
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
    placement = _place(checkpoint, model, model)
    # A language model that has lost its towers may need the tables of the whole model.
    if placement.problems and (whole := with_towers(checkpoint, model)) is not None:
        return min(placement, _place(checkpoint, model, whole), key=lambda found: len(found.problems))
    return placement


def _place(checkpoint: Checkpoint, model: nn.Module, tables: nn.Module) -> Placement:
    placer = _Placer(checkpoint, model, Names(tables))
    for experts in checkpoint.experts.values():
        placer.add_experts(experts)
    stored: dict[str, Stored] = {f"{name}.weight": weight for name, weight in checkpoint.weights.items()}
    stored |= checkpoint.tensors
    for conversion in placer.names.conversions(stored, placer.slots):
        sources = " and ".join(name for name in conversion.sources if stored.pop(name))
        for key, result in conversion.results(tables).items():
            placer.add(sources, placer.names.slot(key, placer.slots), result)
    for name, held in stored.items():
        placer.add(name, placer.names.in_model(name, placer.slots), held)
    placer.tie()
    placer.placement.problems += [f"{placer.names.on_disk(slot)} is missing" for slot in placer.unfilled]
    return placer.placement


class _Placer:
    def __init__(self, checkpoint: Checkpoint, model: nn.Module, names: Names) -> None:
        self.checkpoint, self.model, self.names = checkpoint, model, names
        self.slots = model.state_dict()
        self.unfilled = dict.fromkeys(self.slots)
        self.placement = Placement()
        self._ignored = compat.ignored_on_load(model)
        self._experts = {name for name, module in model.named_modules() if is_experts(module)}

    def _may_go_unused(self, name: str) -> bool:
        return is_unused(name, self.checkpoint.config) or any(re.search(x, name) for x in self._ignored)

    def _set_aside(self, name: str) -> None:
        """For what has no place in the model."""
        if self._may_go_unused(name):
            self.placement.unused.add(name)
        else:
            self.placement.problems.append(f"{name} has no place in {type(self.model).__name__}")

    def add(self, name: str, slot: str | None, stored: Stored) -> None:
        """`name` is what errors call it."""
        if slot is None:
            if not self._is_filler(stored):
                self._set_aside(name)
            return
        if slot not in self.unfilled:
            self.placement.problems.append(f"{name} is a second tensor for {slot}")
        elif stored.shape != (wanted := self.slots[slot].shape):
            self.placement.problems.append(
                f"{name} is {list(stored.shape)}, but config.json implies {list(wanted)}"
            )
        self.unfilled.pop(slot, None)
        owner, _, attribute = slot.rpartition(".")
        if not isinstance(stored, StoredTensor):
            if attribute == "weight":
                self.placement.weights[owner] = stored
                return
            weight = stored  # The model holds it as a bare parameter.
            stored = DerivedTensor(name, weight.shape, torch.float32, lambda: values_of(weight.read()))
        if attribute in expert_parameters(self.model.get_submodule(owner)):
            self.placement.problems.append(f"{name} holds experts in a layout that is not supported")
        if self.slots[slot].is_floating_point() and stored.dtype not in (*FLOAT_DTYPES, torch.float64):
            self.placement.problems.append(f"{name} is {stored.dtype}, expected float values")
        self.placement.tensors[slot] = stored

    def _is_filler(self, tensor: Stored) -> bool:
        """Where a model has none, AutoGPTQ gives a linear layer a bias of zeros, and mlx-vlm a router."""
        from_gptq = self.checkpoint.dialect in ("gptq", "auto-round")
        return (
            isinstance(tensor, StoredTensor)
            and tensor.name.endswith(".bias" if from_gptq else ".mlp.expert_bias")
            and not (self.checkpoint.has_data and tensor.read().any())
        )

    def _experts_module(self, stored: StoredExperts) -> str | None:
        """By transformers' tables or, for a block that a producer has renamed, by the layer's number."""
        for key in (f"{stored.name}.down_proj", f"{stored.down.stored_as}.weight"):
            name = (self.names.in_model(key, self.slots) or "").rpartition(".")[0]
            if name in self._experts:
                return name
        if self._may_go_unused(stored.name):
            return None
        alike = [name for name in self._experts if _numbers(name) == _numbers(stored.name)]
        rivals = [x for x in self.checkpoint.experts if _numbers(x) == _numbers(stored.name)]
        rivals = [name for name in rivals if not self._may_go_unused(name)]
        return alike[0] if len(alike) == len(rivals) == 1 else None

    def add_experts(self, stored: StoredExperts) -> None:
        if (name := self._experts_module(stored)) is None:
            self._set_aside(stored.name)
            return
        if name in self.placement.experts:
            self.placement.problems.append(f"{stored.name} is a second set of experts for {name}")
        module = self.model.get_submodule(name)
        self.placement.experts[name] = stored
        for parameter in expert_parameters(module):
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


def _numbers(name: str) -> list[str]:
    return [part for part in name.split(".") if part.isdigit()]


def _equal(first: StoredWeight, second: StoredWeight) -> bool:
    if (first.scheme, first.shape) != (second.scheme, second.shape):
        return False
    rows = range(first.shape[0])
    runs = (rows[start : start + _COMPARED_ROWS] for start in rows[::_COMPARED_ROWS])
    return all(torch.equal(first.read(run).dequantize(), second.read(run).dequantize()) for run in runs)
