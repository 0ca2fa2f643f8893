"""Every tensor of the checkpoint has a place in the model, and every place has its tensor.

vLLM checks neither for quantized models, and its loaders cut an oversized tensor down without a word.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from vllm.model_executor.layers.quantization.kv_cache import KVCacheScaleParameter

from qmoe_kernels import QmoeError
from qmoe_kernels.compat import storage_of
from qmoe_plugin.checkpoint import Checkpoint, StoredExperts
from qmoe_plugin.checkpoint.config import Config, text_config
from qmoe_plugin.checkpoint.unused import is_unused
from qmoe_plugin.vllm.loading.slots import Slot, slots_in
from qmoe_plugin.vllm.loading.trace import Trace

_LAYER = re.compile(r".*?\.\d+(?=\.)")
_OPTIONAL = (".q_scale", ".q_zero_point", ".k_zero_point", ".v_zero_point")


def _is_optional(name: str, config: Config, tied: bool) -> bool:
    return is_unused(name, config) or (tied and "lm_head" in name)


def _layer_of(name: str) -> str | None:
    layer = _LAYER.match(name)
    return layer.group() if layer else None


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part.isdigit())


def match_experts(
    layers: Mapping[str, Any], stored: Mapping[str, StoredExperts], sources: Mapping[str, str]
) -> list[tuple[Any, StoredExperts]]:
    """Each `RoutedExperts` with its stored experts. `sources` gives each slot's name in the checkpoint.

    They lie in the same stored layer as the matrices beside them, whatever the model has renamed.
    """
    by_layer = defaultdict(list)
    for name in stored:
        by_layer[_layer_of(name)].append(name)
    beside = defaultdict(set)
    for slot, source in sources.items():
        beside[_layer_of(slot)].add(_layer_of(source))
    pairs = []
    for path, layer in layers.items():
        found = [name for place in beside[_layer_of(path)] for name in by_layer[place]]
        if not beside[_layer_of(path)]:
            found = [name for name in stored if _numbers(name) == _numbers(layer.layer_name)]
        own = set(layer.layer_name.split("."))
        ranked = sorted((len(own ^ set(name.split("."))), name) for name in found)
        if not ranked:
            raise QmoeError(f"the checkpoint has no tensors for {layer.layer_name}")
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            raise QmoeError(f"{layer.layer_name} could be {ranked[0][1]} or {ranked[1][1]} of the checkpoint")
        _check_experts(layer, stored[ranked[0][1]])
        pairs.append((layer, stored[ranked[0][1]]))
    return pairs


def _check_experts(layer: Any, stored: StoredExperts) -> None:
    moe = layer.moe_config
    inward = moe.intermediate_size, moe.hidden_dim_unpadded
    # Neither redundant experts nor a pruned model's novices are stored.
    count = min(layer.global_num_experts, moe.num_logical_experts)
    for projection in stored.projections:
        shape = inward[::-1] if projection is stored.down else inward
        if len(projection.weights) != count:
            raise QmoeError(f"{projection.name}: expected {count} experts, found {len(projection.weights)}")
        for weight in projection.weights:
            if tuple(weight.shape) != shape:
                raise QmoeError(
                    f"{weight.name}: expected the shape {list(shape)}, found {list(weight.shape)}"
                )
        if moe.has_bias != (projection.bias is not None):
            raise QmoeError(f"{projection.name}: the model expects {'a' if moe.has_bias else 'no'} bias")


def plain_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Those that the model's `load_weights` fills by itself."""
    matrices = {
        id(layer.weight) for slot in slots_in(model) for layer in slot.layers if hasattr(layer, "weight")
    }
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if ".quantized." not in name and id(parameter) not in matrices
    }


def check_nothing_missing(
    model: nn.Module, slots: Sequence[Slot], built: Collection[str], trace: Trace
) -> None:
    """`slots` need a tensor, as do the parameters that the model was `built` with, unlike derived ones."""
    packed = getattr(model, "packed_modules_mapping", {})

    def refuse(name: str, module: str, rows: str = "") -> None:
        parts = packed.get(module.rpartition(".")[2])
        fused = f", which joins {', '.join(parts)}" if parts else ""
        raise QmoeError(f"the checkpoint has no tensor for {rows}{name}{fused}")

    for slot in slots:
        if gap := slot.missing_rows():
            rows = "" if len(gap) == slot.height else f"rows {gap.start} to {gap.stop - 1} of "
            refuse(f"{slot.name}.weight", slot.name, rows)
    for name, parameter in plain_parameters(model).items():
        if name not in built or isinstance(parameter, KVCacheScaleParameter) or name.endswith(_OPTIONAL):
            continue
        written = trace.written[storage_of(parameter)]
        if written < parameter.numel() and (written or name not in trace.reported):
            refuse(name, name.rpartition(".")[0], "part of " if written else "")


def check_nothing_left(trace: Trace, unused_experts: Iterable[str], config: Config, vllm_config: Any) -> None:
    """Whole layers may go unused: they belong to another pipeline stage, or predict extra tokens."""
    parallel, model_config = vllm_config.parallel_config, vllm_config.model_config
    partial = parallel.pipeline_parallel_size > 1 or model_config.is_multimodal_model
    tied = getattr(model_config.hf_text_config, "tie_word_embeddings", False)
    live = {layer.group() for name in trace.taken if (layer := _LAYER.match(name))}
    for name in (*trace.shapes, *unused_experts):
        if taken := trace.taken[name]:
            shape = trace.shapes[name]
            split_unevenly = shape[:1] == (model_config.get_vocab_size(),)
            if taken * parallel.tensor_parallel_size < math.prod(shape) and not split_unevenly:
                raise QmoeError(f"{name} of shape {list(shape)} is larger than config.json describes")
        elif not _is_optional(name, config, tied):
            layer = _LAYER.match(name)
            if (layer.group() in live) if layer else not partial:
                raise QmoeError(f"{name} is in the checkpoint, but the model has no place for it")


def check_same_shapes(running: Checkpoint, new: Checkpoint) -> None:
    """For vLLM's own loader, which keeps the old values of a tensor that the new checkpoint lacks."""
    before, found = (
        {x.name: x.shape for group in (each.matrices(), each.others()) for x in group}
        for each in (running, new)
    )
    tied = text_config(new.config).get("tie_word_embeddings", False)
    for name, shape in before.items():
        if found.get(name) != shape and (name in found or not _is_optional(name, new.config, tied)):
            there = list(found[name]) if name in found else "no such tensor"
            raise QmoeError(f"{name}: expected the shape {list(shape)}, found {there}")
