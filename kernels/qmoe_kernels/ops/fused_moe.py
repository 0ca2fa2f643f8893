"""`fused_moe`: a whole layer of routed experts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels.activation import SWIGLU, Activation
from qmoe_kernels.backend import get_backend
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.checks import INDEX_DTYPES, check_tensor, check_weight
from qmoe_kernels.ops.grouped_matmul import grouped_matmul
from qmoe_kernels.ops.library import define
from qmoe_kernels.ops.settings import needs_gradient
from qmoe_kernels.packed import PackedWeight, Weight, as_packed
from qmoe_kernels.tensor import QuantizedTensor


def fused_moe(
    x: Tensor,
    gate_up: Weight | Sequence[Weight],
    down: Weight,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = SWIGLU,
    weight_on_input: bool = False,
    layer_experts: int | None = None,
) -> Tensor:
    """For each token of x [T, H], the weighted sum of its experts' outputs.

    `gate_up` is [E, 2I, H] with gate first ([E, I, H] if the activation is not gated), or a list of segments
    whose rows add up to that. `down` is [E, H, I]. The routing tensors are [T, k]; an index of -1 or E
    contributes nothing. With `weight_on_input` the router's weight scales an expert's input instead of its
    output. If these experts are only some of a layer's, `layer_experts` says how many it has, so that the
    kernels expect the right number of tokens for each. Gradients reach x, the router's weights and the
    biases.
    """
    segments = [
        as_packed(part)
        for part in ([gate_up] if isinstance(gate_up, (PackedWeight, QuantizedTensor, Tensor)) else gate_up)
    ]
    down = as_packed(down)
    check_weight("down", down, "EHI")
    experts, hidden, intermediate = down.shape
    projected, device = intermediate * (2 if activation.gated else 1), down.device
    _check_segments(segments, (experts, projected, hidden), down)
    check_tensor("x", x, (*x.shape[:1], hidden), device)
    routing = (x.shape[0], *top_k_index.shape[-1:])
    check_tensor("top_k_index", top_k_index, routing, device, INDEX_DTYPES)
    check_tensor("top_k_weights", top_k_weights, routing, device)
    check_tensor("gate_up_bias", gate_up_bias, (experts, projected), device)
    check_tensor("down_bias", down_bias, (experts, hidden), device)

    if needs_gradient(x, top_k_weights, gate_up_bias, down_bias) or not is_fusable(segments, down):
        return _staged(
            x,
            segments,
            down,
            top_k_index,
            top_k_weights,
            gate_up_bias,
            down_bias,
            activation,
            weight_on_input,
        )
    return _fused_moe(
        x,
        segments[0].operands,
        segments[0].key,
        down.operands,
        down.key,
        top_k_index,
        top_k_weights,
        gate_up_bias,
        down_bias,
        activation.function.value,
        activation.gated,
        activation.alpha,
        activation.limit,
        activation.up_offset,
        weight_on_input,
        max(layer_experts or 0, experts),
    )


def is_fusable(gate_up: Sequence[PackedWeight], down: PackedWeight) -> bool:
    """Whether the back end's fused kernel can run these weights. Others run as grouped matmuls."""
    plain = len(gate_up) == 1 and gate_up[0].columns is None and down.columns is None
    return plain and down.shape[2] > 0 and gate_up[0].spec.backend == down.spec.backend


def _check_segments(segments: list[PackedWeight], shape: tuple[int, int, int], down: PackedWeight) -> None:
    rows = 0
    for segment in segments:
        check_weight("gate_up", segment, "ENH")
        if segment.device != down.device:
            raise QmoeError(f"gate_up is on {segment.device} but down is on {down.device}")
        rows += segment.shape[1]
    if rows != shape[1] or any(segment.shape[::2] != shape[::2] for segment in segments):
        found = " and ".join(str(list(segment.shape)) for segment in segments)
        raise QmoeError(
            f"down of shape {list(down.shape)} needs gate_up of shape {list(shape)}, found {found}"
        )


def _staged(
    x: Tensor,
    gate_up: list[PackedWeight],
    down: PackedWeight,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
    weight_on_input: bool,
) -> Tensor:
    """Sort the token-expert pairs by expert and run a grouped matmul for each segment."""
    (tokens, top_k), (experts, hidden, _) = top_k_index.shape, down.shape
    torch._assert_async(
        ((top_k_index >= -1) & (top_k_index <= experts)).all(), "an expert id is out of range"
    )
    ids, order = top_k_index.flatten().sort(stable=True)
    offsets = torch.searchsorted(ids, torch.arange(experts + 1, device=x.device, dtype=ids.dtype))
    routed = (ids >= 0) & (ids < experts)
    share = torch.where(routed, top_k_weights.flatten()[order].float(), 0.0)[:, None]
    # Float16 lacks the range for what lies between the stages, and for its gradients. Triton's matmuls are
    # slow in float32, so there they keep float16 inputs wherever its fused kernel does.
    wide = torch.float32 if x.dtype == torch.float16 else x.dtype
    differentiable = needs_gradient(x, top_k_weights, gate_up_bias, down_bias)
    inputs = x.dtype if down.spec.backend == "triton" and not (differentiable or weight_on_input) else wide
    rows = x.to(inputs)[order // top_k]
    if weight_on_input:
        rows = (rows * share).to(inputs)
    heights = [segment.shape[1] for segment in gate_up]
    biases = [None] * len(gate_up) if gate_up_bias is None else gate_up_bias.split(heights, dim=1)
    parts = [
        grouped_matmul(rows, segment, offsets, bias=bias, out_dtype=wide)
        for segment, bias in zip(gate_up, biases, strict=True)
    ]
    inner = activation(torch.cat(parts, dim=1).float()).to(inputs)
    results = grouped_matmul(inner, down, offsets, bias=down_bias, out_dtype=wide).float()
    if not weight_on_input:
        results = results * share
    return results[order.argsort()].view(tokens, top_k, hidden).sum(1).to(x.dtype)


_activation = functools.cache(Activation)


def _kernel(
    x: Tensor,
    gate_up_operands: list[Tensor],
    gate_up_key: str,
    down_operands: list[Tensor],
    down_key: str,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    function: str,
    gated: bool,
    alpha: float,
    limit: float,
    up_offset: float,
    weight_on_input: bool,
    layer_experts: int,
) -> Tensor:
    gate_up = PackedWeight.from_operands(gate_up_operands, gate_up_key)
    down = PackedWeight.from_operands(down_operands, down_key)
    if 0 in (*top_k_index.shape, *down.shape):
        return x.new_zeros(x.shape)
    activation = _activation(function, gated, alpha, limit, up_offset)
    return get_backend(down.spec.backend).fused_moe(
        x,
        gate_up,
        down,
        top_k_index,
        top_k_weights,
        gate_up_bias,
        down_bias,
        activation,
        weight_on_input,
        layer_experts,
    )


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


_fused_moe = define("fused_moe", _kernel, _fake)
