"""`fused_moe`: a whole layer of routed experts.

The stages are: route, gate and up, activate, down, combine. A back end's fused kernel is their fast case.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from qmoe_kernels.activation import SWIGLU, Activation, activation_from
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.adapter import NO_ADAPTER, Adapter
from qmoe_kernels.ops.checks import check_routing, check_tensor, check_weight
from qmoe_kernels.ops.fused_banks import can_fuse, fused_banks
from qmoe_kernels.ops.fused_gradient import FusedGradient, has_fused_gradient
from qmoe_kernels.ops.library import define
from qmoe_kernels.ops.settings import needs_gradient
from qmoe_kernels.ops.stages import route, working_dtypes
from qmoe_kernels.packed import PackedWeight, Weight, as_packed
from qmoe_kernels.protocol.backend import get_backend, plain_backend
from qmoe_kernels.protocol.operands import Bank, Experts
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
    adapter: Adapter | None = None,
) -> Tensor:
    """For each token of x [T, H], the weighted sum of its experts' outputs.

    `gate_up` is [E, 2I, H] with gate first ([E, I, H] if the activation is not gated), or a list of segments
    whose rows add up to that. `down` is [E, H, I]. The routing tensors are [T, k]; an index of -1 or E
    contributes nothing. With `weight_on_input` the router's weight scales an expert's input instead of its
    output. If these experts are only some of a layer's, `layer_experts` says how many it has, so that the
    kernels expect the right number of tokens for each. An `adapter` adds its terms before the activation and
    before the sum. Gradients reach x, the router's weights, the biases and the adapter.
    """
    segments = [
        as_packed(part)
        for part in ([gate_up] if isinstance(gate_up, (PackedWeight, QuantizedTensor, Tensor)) else gate_up)
    ]
    down = as_packed(down)
    check_experts(segments, down, activation)
    bank = Bank(segments, down, gate_up_bias, down_bias)
    return run_bank(x, bank, top_k_index, top_k_weights, activation, weight_on_input, layer_experts, adapter)


def run_bank(
    x: Tensor,
    bank: Bank,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    activation: Activation,
    weight_on_input: bool,
    layer_experts: int | None,
    adapter: Adapter | None,
) -> Tensor:
    """`fused_moe`, for weights that have passed `check_experts`."""
    segments, down, gate_up_bias, down_bias, _ = bank
    if gate_up_bias is not None or down_bias is not None:  # A layer's biases can be replaced at any time.
        check_biases(down, gate_up_bias, down_bias, activation)
    check_routing(x, top_k_index, top_k_weights, down)
    experts, hidden, _ = down.shape
    differentiable = needs_gradient(x, top_k_weights, gate_up_bias, down_bias)
    if (fusable := is_fusable(segments, down)) and not differentiable and adapter is None:
        if (backend := plain_backend(down, x)) and top_k_index.numel():
            layer = Experts(segments[0], down, experts, gate_up_bias, down_bias, activation, weight_on_input)
            return backend.fused_moe(x, layer, top_k_index, top_k_weights)
        return _fused_moe(
            *(x, top_k_index, top_k_weights, segments[0].operands, segments[0].key, down.operands, down.key),
            *(max(layer_experts or 0, experts), gate_up_bias, down_bias, weight_on_input),
            *activation.arguments,
        )

    def stages(x: Tensor, shares: Tensor) -> Tensor:
        return _by_stages(x, bank, top_k_index, shares, activation, weight_on_input, adapter or NO_ADAPTER)

    if adapter is not None:
        adapter.check(x, (experts, sum(segment.shape[1] for segment in segments), hidden), down.shape)
    elif fusable:
        layer = Experts(segments[0], down, experts, gate_up_bias, down_bias, activation, weight_on_input)
        if has_fused_gradient(x, top_k_index, layer):
            return FusedGradient.apply(x, top_k_weights, top_k_index, layer, stages)
    elif not differentiable and can_fuse([bank]):
        return fused_banks(x, [bank], top_k_index, top_k_weights, experts, activation, weight_on_input)
    return stages(x, top_k_weights)


def _by_stages(
    x: Tensor,
    bank: Bank,
    index: Tensor,
    shares: Tensor,
    activation: Activation,
    weight_on_input: bool,
    adapter: Adapter,
) -> Tensor:
    differentiable = needs_gradient(x, shares, bank.gate_up_bias, bank.down_bias) or adapter.needs_gradient
    pairs = route(index, shares, bank.down.shape[0], weight_on_input, adapter)
    taken, given = working_dtypes(x.dtype, bank.down, differentiable or weight_on_input)
    rows = pairs.gather(x, taken)
    projected = pairs.project(rows, bank.gate_up, bank.gate_up_bias, given)
    inner = activation(pairs.adapt(projected, rows, adapter.gate_up)).to(taken)
    results = pairs.project(inner, [bank.down], bank.down_bias, given)
    return pairs.combine(pairs.adapt(results, inner, adapter.down)).to(x.dtype)


def is_fusable(gate_up: Sequence[PackedWeight], down: PackedWeight) -> bool:
    """Whether every back end's fused kernel can run these weights."""
    plain = len(gate_up) == 1 and gate_up[0].columns is None and down.columns is None
    return plain and down.shape[2] > 0 and gate_up[0].spec.backend == down.spec.backend


def check_experts(gate_up: Sequence[PackedWeight], down: PackedWeight, activation: Activation) -> None:
    """Refuses weights that do not make a layer."""
    check_weight("down", down, "EHI")
    (experts, hidden, intermediate), device, rows = down.shape, down.device, 0
    shape = experts, intermediate * (2 if activation.gated else 1), hidden
    for segment in gate_up:
        check_weight("gate_up", segment, "ENH")
        if segment.device != device:
            raise QmoeError(f"gate_up is on {segment.device} but down is on {device}")
        rows += segment.shape[1]
    if rows != shape[1] or any(segment.shape[::2] != shape[::2] for segment in gate_up):
        found = " and ".join(str(list(segment.shape)) for segment in gate_up)
        raise QmoeError(
            f"down of shape {list(down.shape)} needs gate_up of shape {list(shape)}, found {found}"
        )


def check_biases(
    down: PackedWeight, gate_up_bias: Tensor | None, down_bias: Tensor | None, activation: Activation
) -> None:
    (experts, hidden, intermediate), device = down.shape, down.device
    check_tensor("gate_up_bias", gate_up_bias, (experts, intermediate * (1 + activation.gated)), device)
    check_tensor("down_bias", down_bias, (experts, hidden), device)


def _kernel(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_operands: list[Tensor],
    gate_up_key: str,
    down_operands: list[Tensor],
    down_key: str,
    layer_experts: int,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weight_on_input: bool,
    function: str,
    gated: bool,
    constants: list[float],
) -> Tensor:
    gate_up = PackedWeight.from_operands(gate_up_operands, gate_up_key)
    down = PackedWeight.from_operands(down_operands, down_key)
    if not top_k_index.numel() or 0 in down.shape:
        return x.new_zeros(x.shape)
    rest = gate_up_bias, down_bias, activation_from(function, gated, *constants), weight_on_input
    layer = Experts(gate_up, down, layer_experts, *rest)
    return get_backend(down.spec.backend).fused_moe(x, layer, top_k_index, top_k_weights)


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


_fused_moe = define("fused_moe", _kernel, _fake)
