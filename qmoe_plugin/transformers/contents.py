"""A loaded model as a checkpoint's contents. A weight is unpacked only while it is being written."""

import json
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qmoe_kernels import PackedWeight, QmoeError, QuantizedTensor
from qmoe_kernels.compat import own_tensors, unsaved_buffers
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
from qmoe_plugin.checkpoint.config import Config, quantization_settings, without_quantization
from qmoe_plugin.checkpoint.contents import Contents
from qmoe_plugin.checkpoint.matrix import DerivedWeight, take_part
from qmoe_plugin.checkpoint.pruning import KEY, pruning_of
from qmoe_plugin.checkpoint.raw import RawTensor
from qmoe_plugin.loading.builder import naming
from qmoe_plugin.models.conversions import Stored
from qmoe_plugin.models.names import Names


def _packed_rows(name: str, packed: PackedWeight, run: range, block_n: int = 0) -> DerivedWeight:
    """Some rows of a packed matrix.

    Joining gate to up halves their blocks if the seam falls inside one. `block_n` is the height to restore.
    """
    scheme = packed.spec.scheme
    if 1 < scheme.block_n < block_n and block_n % scheme.block_n == 0:
        scheme = replace(scheme, block_n=block_n)

    def read(rows: range | None, columns: range | None) -> QuantizedTensor:
        weight = take_rows(packed.unpack(), run).to("cpu")
        if weight.scheme != scheme and weight.scale is not None:
            ratio = scheme.block_n // weight.scheme.block_n
            scale = weight.scale[::ratio].contiguous()
            if not torch.equal(scale.repeat_interleave(ratio, 0)[: len(weight.scale)], weight.scale):
                raise QmoeError(f"{name} is {weight.scheme}, and cannot be saved beside {scheme}")
            weight = replace(weight, scheme=scheme, scale=scale)
        return take_part(weight, rows, columns)

    shape, nbytes = (len(run), packed.shape[1]), packed.nbytes * len(run) // packed.shape[0]
    inputs, act_order = packed.spec.input_scheme, packed.columns is not None
    return DerivedWeight(name, shape, scheme, inputs, nbytes, read, act_order)


def _in_memory(module: str, stored: StoredWeight) -> DerivedWeight:
    with naming(stored.name):
        weight = stored.read()
    read, act_order = partial(take_part, weight), weight.columns is not None
    return DerivedWeight(
        stored.name, stored.shape, weight.scheme, weight.input_scheme, weight.nbytes, read, act_order
    )


def read_unused(checkpoint: Checkpoint, names: set[str]) -> Contents:
    """The parts named in `Placement.unused`, in memory, as the files may be gone when the model is saved."""
    stored = Contents(
        {"quantization_config": quantization_settings(checkpoint.config)},  # It describes the KV cache too.
        {name: weight for name, weight in checkpoint.weights.items() if f"{name}.weight" in names},
        {name: experts for name, experts in checkpoint.experts.items() if name in names},
        {name: tensor for name, tensor in checkpoint.tensors.items() if name in names},
    )
    return stored.map(_in_memory, lambda tensor: RawTensor(tensor.name, tensor.read()))


def unused_of(model: PreTrainedModel) -> Contents:
    """What the model's checkpoint held besides the model."""
    return getattr(model, "_qmoe_unused", Contents({}, {}, {}, {}))


def contents_of(model: PreTrainedModel) -> Contents:
    names, config = Names(model), json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    held: dict[str, Stored] = {}
    experts: dict[str, StoredExperts] = {}
    seen: set[int] = set()  # Of two tied weights, only the first is saved.

    def is_new(holder: object) -> bool:
        known = id(holder) in seen
        seen.add(id(holder))
        return not known

    def visit(prefix: str, module: nn.Module) -> None:
        if isinstance(module, QuantExperts):
            stored = _experts(names.on_disk(prefix.removesuffix("routed.").rstrip(".")), module)
            experts[stored.name] = stored
            return
        for key, tensor in own_tensors(module).items():
            if key not in unsaved_buffers(module) and is_new(tensor):
                held[prefix + key] = RawTensor(prefix + key, tensor.detach())
        if isinstance(module, QuantLinear | QuantEmbedding):
            (holder,) = module.segments if isinstance(module, QuantLinear) else [module.table]
            name = prefix.removesuffix("lookup.").rstrip(".")
            if is_new(holder):
                held[f"{name}.weight"] = _packed_rows(name, holder.packed, range(holder.shape[0]))
            return
        for key, child in module.named_children():
            visit(f"{prefix}{key}.", child)

    visit("", model)
    unused = unused_of(model)
    config |= unused.config
    weights: dict[str, StoredWeight] = {}
    floats: dict[str, Tensor] = {}
    for name, stored in names.all_on_disk(held).items():
        if isinstance(stored, StoredTensor):
            floats[name] = stored.layout if isinstance(stored, RawTensor) else stored.read()
        else:
            assert isinstance(stored, DerivedWeight)
            weights[name.removesuffix(".weight")] = replace(stored, name=name.removesuffix(".weight"))
    rest = checkpoint_from_tensors(without_quantization(config) | _pruning(config), floats)
    weights = {**rest.weights, **weights}
    if any(name.endswith("lm_head") for name in weights):
        config["tie_word_embeddings"] = False
    return Contents(
        config,
        dict(sorted({**unused.weights, **weights}.items())),
        {**unused.experts, **rest.experts, **experts},
        {**unused.tensors, **rest.tensors},
    )


def _pruning(config: Config) -> Config:
    """The settings of a float checkpoint with the same experts."""
    settings = {"quant_method": "compressed-tensors", KEY: pruning_of(config)}
    return {"quantization_config": settings} if settings[KEY] else {}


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
                weights[role][number] = _packed_rows(
                    f"{name}.{number}.{role}", holder.packed[position], rows, bank.down.scheme.block_n
                )
                if bias is not None:
                    biases[role][number] = bias[position].detach()

    def projection(role: str) -> StoredProjection:
        numbers, held = range(layer.num_experts), biases[role]
        bias = RawTensor(f"{name}.{role}.bias", torch.stack([held[n] for n in numbers])) if held else None
        return StoredProjection(f"{name}.{role}", [weights[role][number] for number in numbers], bias)

    gate = projection("gate_proj") if layer.activation.gated else None
    return StoredExperts(name, gate, projection("up_proj"), projection("down_proj"))
