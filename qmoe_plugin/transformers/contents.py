"""A loaded model as a checkpoint's contents. A weight is unpacked only while it is being written."""

import json
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qmoe_kernels import PackedWeight, QmoeError, QuantizedTensor, Scheme
from qmoe_kernels.shards import take_rows
from qmoe_layers import QuantEmbedding, QuantExperts, QuantLinear
from qmoe_plugin.checkpoint import (
    Checkpoint,
    StoredExperts,
    StoredProjection,
    StoredTensor,
    StoredWeight,
    checkpoint_from_tensors,
)
from qmoe_plugin.checkpoint.config import quantization_settings
from qmoe_plugin.checkpoint.matrix import take_part
from qmoe_plugin.checkpoint.writers import Contents, HeldTensor, HeldWeight
from qmoe_plugin.loading.builder import naming
from qmoe_plugin.models.names import Names


@dataclass(frozen=True)
class _PackedRows:
    """Some rows of a packed matrix, as a `StoredWeight`.

    Joining gate to up halves their blocks if the seam falls inside one. `block_n` is the height to restore.
    """

    name: str
    packed: PackedWeight
    rows: range
    block_n: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.packed.shape[1]

    @cached_property
    def scheme(self) -> Scheme:
        scheme = self.packed.spec.scheme
        was_cut = 1 < scheme.block_n < self.block_n and self.block_n % scheme.block_n == 0
        return replace(scheme, block_n=self.block_n) if was_cut else scheme

    @property
    def input_scheme(self) -> Scheme | None:
        return self.packed.spec.input_scheme

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes * len(self.rows) // self.packed.shape[0]

    @property
    def act_order(self) -> bool:
        return self.packed.columns is not None

    def read(self, rows: range | None = None, columns: range | None = None) -> QuantizedTensor:
        weight = take_rows(self.packed.unpack(), self.rows).to("cpu")
        if weight.scheme != self.scheme and weight.scale is not None:
            ratio = self.scheme.block_n // weight.scheme.block_n
            scale = weight.scale[::ratio].contiguous()
            if not torch.equal(scale.repeat_interleave(ratio, 0)[: len(weight.scale)], weight.scale):
                raise QmoeError(f"{self.name} is {weight.scheme}, and cannot be saved beside {self.scheme}")
            weight = replace(weight, scheme=self.scheme, scale=scale)
        return take_part(weight, rows, columns)


def read_unused(checkpoint: Checkpoint, names: set[str]) -> Contents:
    """The parts named in `Placement.unused`, in memory, as the files may be gone when the model is saved."""

    def held(tensor: StoredTensor) -> HeldTensor:
        return HeldTensor(tensor.name, tensor.read())

    def held_weight(module: str, weight: StoredWeight) -> HeldWeight:
        with naming(weight.name):
            return HeldWeight(weight.name, weight.read())

    stored = Contents(
        {"quantization_config": quantization_settings(checkpoint.config)},  # It describes the KV cache too.
        {name: weight for name, weight in checkpoint.weights.items() if f"{name}.weight" in names},
        {name: experts for name, experts in checkpoint.experts.items() if name in names},
        {name: tensor for name, tensor in checkpoint.tensors.items() if name in names},
    )
    return stored.map(held_weight, held)


def unused_of(model: PreTrainedModel) -> Contents:
    """What the model's checkpoint held besides the model."""
    return getattr(model, "_qmoe_unused", Contents({}, {}, {}, {}))


def contents_of(model: PreTrainedModel) -> Contents:
    names, config = Names(model), json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    weights: dict[str, StoredWeight] = {}
    experts: dict[str, StoredExperts] = {}
    floats: dict[str, Tensor] = {}
    seen: set[int] = set()  # Of two tied weights, only the first is saved.

    def is_new(holder: object) -> bool:
        known = id(holder) in seen
        seen.add(id(holder))
        return not known

    def visit(prefix: str, module: nn.Module) -> None:
        if isinstance(module, QuantExperts):
            stored = _experts(names.on_disk(prefix.rstrip(".")), module)
            experts[stored.name] = stored
            return
        for key, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and key not in module._non_persistent_buffers_set and is_new(tensor):
                name = names.on_disk(prefix + key)
                names.in_model(name, {prefix + key})  # Raises if loading would rearrange it.
                floats[name] = tensor
        if isinstance(module, QuantLinear | QuantEmbedding):
            (holder,) = module.segments if isinstance(module, QuantLinear) else [module.table]
            name = names.on_disk(prefix.removesuffix("lookup.") + "weight").removesuffix(".weight")
            if is_new(holder):
                weights[name] = _PackedRows(name, holder.packed, range(holder.shape[0]))
            return
        for key, child in module.named_children():
            visit(f"{prefix}{key}.", child)

    visit("", model)
    rest = checkpoint_from_tensors(config, floats)
    weights = rest.weights | weights
    if any(name.endswith("lm_head") for name in weights):
        config["tie_word_embeddings"] = False
    unused = unused_of(model)
    return Contents(
        {**config, **unused.config},
        {**unused.weights, **weights},
        {**unused.experts, **rest.experts, **experts},
        {**unused.tensors, **rest.tensors},
    )


def _experts(name: str, layer: QuantExperts) -> StoredExperts:
    roles = ["gate_proj", "up_proj", "down_proj"][not layer.activation.gated :]
    weights: dict[str, dict[int, StoredWeight]] = {role: {} for role in roles}
    biases: dict[str, dict[int, Tensor]] = {role: {} for role in roles}
    for bank in layer.banks:
        _, hidden, intermediate = bank.down.shape
        inward = [
            (segment, range(start, start + intermediate))
            for segment in bank.gate_up
            for start in range(0, segment.shape[1], intermediate)
        ]
        inward_biases = (
            [None] * len(inward) if bank.gate_up_bias is None else bank.gate_up_bias.split(intermediate, 1)
        )
        parts = zip(
            roles, [*inward, (bank.down, range(hidden))], [*inward_biases, bank.down_bias], strict=True
        )
        for role, (holder, rows), bias in parts:
            for position, number in enumerate(bank.members):
                weights[role][number] = _PackedRows(
                    f"{name}.{number}.{role}", holder.packed[position], rows, bank.down.scheme.block_n
                )
                if bias is not None:
                    biases[role][number] = bias[position]

    def projection(role: str) -> StoredProjection:
        numbers, held = range(layer.num_experts), biases[role]
        bias = HeldTensor(f"{name}.{role}.bias", torch.stack([held[n] for n in numbers])) if held else None
        return StoredProjection(f"{name}.{role}", [weights[role][number] for number in numbers], bias)

    gate = projection("gate_proj") if layer.activation.gated else None
    return StoredExperts(name, gate, projection("up_proj"), projection("down_proj"))
