"""`fused_banks`: a layer whose experts differ in format, or whose gate and up do, as one kernel."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels.activation import Activation, activation_from
from qmoe_kernels.ops.checks import check_routing
from qmoe_kernels.ops.library import define
from qmoe_kernels.packed import UNPACKED, PackedWeight, WeightSpec
from qmoe_kernels.protocol.backend import get_backend
from qmoe_kernels.protocol.operands import Bank


def can_fuse(banks: Sequence[Bank]) -> bool:
    """Whether their back end runs these banks together. They must each make a layer, of the same widths."""
    weights = [weight for bank in banks for weight in (*bank.gate_up, bank.down)]
    return all(weight.columns is None for weight in weights) and _can_fuse(_keys(banks))


def _keys(banks: Sequence[Bank]) -> str:
    return "\n".join([" ".join([weight.key for weight in (*bank.gate_up, bank.down)]) for bank in banks])


_known: dict[str, bool] = {}


@torch.compiler.assume_constant_result
def _can_fuse(keys: str) -> bool:
    if keys not in _known:
        specs = [[WeightSpec.decode(key) for key in line.split()] for line in keys.splitlines()]
        backend, *others = {spec.backend for bank in specs for spec in bank}
        _known[keys] = not others and backend != UNPACKED and get_backend(backend).fuses_banks(specs)
    return _known[keys]


def fused_banks(
    x: Tensor,
    banks: Sequence[Bank],
    top_k_index: Tensor,
    top_k_weights: Tensor,
    experts: int,
    activation: Activation,
    weight_on_input: bool,
) -> Tensor:
    """As `fused_moe`, for a layer of so many `experts` in banks that `can_fuse`. It has no gradients."""
    check_routing(x, top_k_index, top_k_weights, banks[0].down)
    weights = [weight.operands for bank in banks for weight in (*bank.gate_up, bank.down)]
    operands, counts = [part for parts in weights for part in parts], [len(parts) for parts in weights]
    rest = [part for bank in banks for part in (bank.gate_up_bias, bank.down_bias, bank.slots)]
    layer = operands, counts, _keys(banks), rest, experts, weight_on_input
    return _fused_banks(x, top_k_index, top_k_weights, *layer, *activation.arguments)


def _kernel(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    operands: list[Tensor],
    counts: list[int],
    keys: str,
    rest: list[Tensor | None],
    experts: int,
    weight_on_input: bool,
    function: str,
    gated: bool,
    constants: list[float],
) -> Tensor:
    if not top_k_index.numel():
        return x.new_zeros(x.shape)
    tensors, sizes = iter(operands), iter(counts)

    def weight(key: str) -> PackedWeight:
        return PackedWeight.from_operands(list(islice(tensors, next(sizes))), key)

    banks = []
    for number, line in enumerate(keys.splitlines()):
        *gate_up, down = map(weight, line.split())
        banks.append(Bank(gate_up, down, *rest[3 * number : 3 * number + 3]))
    settings = experts, activation_from(function, gated, *constants), weight_on_input
    return get_backend(down.spec.backend).fused_banks(x, banks, top_k_index, top_k_weights, *settings)


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


_fused_banks = define("fused_banks", _kernel, _fake)
