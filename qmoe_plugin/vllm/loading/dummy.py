"""`--load-format dummy`: random weights in the model's own shapes, for which only a config is needed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight

from qmoe_kernels import QmoeError, QuantizedTensor, Scheme, get_scheme, quantize
from qmoe_kernels.schemes import FLOAT, FP8_CHANNEL, MXFP4, MXFP8, NVFP4, fp8_block
from qmoe_kernels.shards import take_rows
from qmoe_plugin.checkpoint import Checkpoint, StoredExperts, StoredProjection, StoredWeight
from qmoe_plugin.checkpoint.config import Config, quantization_settings
from qmoe_plugin.checkpoint.matrix import DerivedWeight
from qmoe_plugin.checkpoint.raw import DerivedTensor
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.vllm.loading.slots import Slot

DUMMY = "dummy"
_RANGE = 1e-3


def _declared(config: Config) -> tuple[Scheme, Scheme, bool]:
    """The schemes of projections and of experts, and whether activations are quantized too."""
    settings = quantization_settings(config)
    group: Config = next(iter((settings.get("config_groups") or {}).values()), {})
    weights = group.get("weights") or {}
    label = " ".join(
        str(settings.get(key, "")) for key in ("quant_method", "quant_algo", "format", "mode")
    ).lower()
    bits, size = (
        weights.get("num_bits") or settings.get("bits"),
        weights.get("group_size") or settings.get("group_size"),
    )
    block = weights.get("block_structure") or settings.get("weight_block_size")
    activations = bool(group.get("input_activations")) if group else "a16" not in label
    if not settings:
        return FLOAT, FLOAT, False
    if "mxfp4" in label:
        return MXFP4 if group else FLOAT, MXFP4, False
    if "nvfp4" in label or "mxfp8" in label:
        scheme = NVFP4 if "nvfp4" in label else MXFP8
    elif "fp8" in label or (weights.get("type"), bits) == ("float", 8):
        scheme = fp8_block(*block) if block else FP8_CHANNEL
    elif bits and size:
        shift = "-sym" if weights.get("symmetric", settings.get("sym")) else "-zp" if label.strip() else ""
        scheme, activations = get_scheme(f"int{bits}-g{size}{shift}"), False
    else:
        raise QmoeError(
            "config.json does not say which scheme dummy weights take; use --quantization qmoe-<scheme>"
        )
    return scheme, MXFP4 if config.get("expert_dtype") == "fp4" else scheme, activations


def _random(
    name: str, shape: tuple[int, int], scheme: Scheme, activations: bool, like: torch.Tensor
) -> StoredWeight:
    inputs = None
    if activations and scheme not in (FLOAT, MXFP4):
        inputs = fp8_block(1, scheme.block_k) if scheme.block_n > 1 else scheme

    def read(rows: range | None, columns: range | None) -> QuantizedTensor:
        height, width = len(range(shape[0]) if rows is None else rows), len(columns or range(shape[1]))
        weight = quantize(like.new_empty(max(height, 1), width).uniform_(-_RANGE, _RANGE), scheme)
        return replace(weight if height else take_rows(weight, range(0)), input_scheme=inputs)

    return DerivedWeight(name, shape, scheme, inputs, 0, read)


def dummy_checkpoint(
    config: Config, slots: Sequence[Slot], experts: Sequence[Any], like: torch.Tensor, follow_config: bool
) -> Checkpoint:
    """A matrix for each slot, under its name, and experts for each layer. `like` gives dtype and device."""
    projections, routed, activations = _declared(config if follow_config else {})

    def matrix(slot: Slot) -> StoredWeight:
        scheme = projections if role_of(slot.name) is Role.PROJECTION else FLOAT
        return _random(
            slot.name, (slot.parameter.shape[0], slot.parameter.shape[1]), scheme, activations, like
        )

    def stack(layer: Any, role: str, shape: tuple[int, int]) -> StoredProjection:
        name, count = f"{layer.layer_name}.{role}_proj", layer.moe_config.num_logical_experts
        size = count, shape[0]
        bias = DerivedTensor(f"{name}.bias", size, like.dtype, lambda: torch.zeros(size, dtype=like.dtype))
        weights = [_random(name, shape, routed, activations, like)] * count
        return StoredProjection(name, weights, bias if layer.moe_config.has_bias else None)

    blocks = {}
    for layer in experts:
        moe = layer.moe_config
        inward = moe.intermediate_size, moe.hidden_dim_unpadded
        gate = stack(layer, "gate", inward) if moe.activation.is_gated else None
        up, down = stack(layer, "up", inward), stack(layer, "down", inward[::-1])
        blocks[layer.layer_name] = StoredExperts(layer.layer_name, gate, up, down)
    return Checkpoint(config, {slot.name: matrix(slot) for slot in slots}, blocks, {}, None, DUMMY, {})


def dummy_loading(
    slots: Sequence[Slot], parameters: dict[str, torch.nn.Parameter]
) -> Callable[..., set[str]]:
    """What takes the place of the model's `load_weights` for such a checkpoint."""
    for name, parameter in parameters.items():
        initialize_single_dummy_weight(parameter, name=name)

    def load_weights(weights: Any) -> set[str]:
        offered = dict(weights)
        for slot in slots:
            slot.parameter.data.copy_(offered[f"{slot.name}.weight"])
        return set(parameters)

    return load_weights
