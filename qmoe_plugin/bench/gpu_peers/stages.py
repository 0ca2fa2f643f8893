"""What the peers' adapters share: the stages of a layer around a library's two matmuls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels import Activation, QuantizedTensor, Scheme, quantize
from qmoe_kernels.codes import E4M3_MAX
from qmoe_kernels.compat import allow_recompiles
from qmoe_plugin.bench.layer import DTYPE, Batch, Call, Contender, Layer

Ready = Callable[[Batch], Call]
Weights = tuple[QuantizedTensor, QuantizedTensor]
Stage = Callable[[Tensor], Tensor]


def size_of(layer: Layer, *tensors: Tensor | None) -> int:
    """The bytes of all experts, given tensors of the distinct ones."""
    return layer.shape.experts * sum(tensor[0].nbytes for tensor in tensors if tensor is not None)


def expand(layer: Layer, distinct: Tensor) -> Tensor:
    """Every expert's copy of a tensor. Through bytes, since torch cannot index its 8-bit floats."""
    rows = distinct.reshape(len(distinct), -1).contiguous().view(torch.uint8)
    return rows[layer.source].view(distinct.dtype).view(-1, *distinct.shape[1:])


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Past the limit, a function would silently run uncompiled, and slow the peer.
    allow_recompiles(256)
    return torch.compile(function, dynamic=True, disable=not torch.cuda.is_available())


def to_fp8(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and one scale for each run along the last axis."""
    scale = groups.abs().amax(-1).float().clamp(min=1e-12) / E4M3_MAX
    return (groups / scale[..., None]).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scale


def padded_groups(index: Tensor, height: int) -> dict[str, Tensor]:
    """Pairs by expert, each expert's filled up to whole tiles with a pair that does not exist."""
    ids, order = index.flatten().sort(stable=True)
    experts, counts = ids.unique_consecutive(return_counts=True)
    runs = [F.pad(run, (0, -len(run) % height), value=len(ids)) for run in order.split(counts.tolist())]
    pairs = torch.cat(runs).int()
    owners = experts.repeat_interleave((counts + height - 1) // height).int()
    return {"sorted_ids": pairs, "expert_ids": owners, "num_tokens_padded": pairs.new_tensor([len(pairs)])}


def weighted_on_output(layer: Layer, batch: Batch) -> Batch:
    """The same work, for a library that can apply the router's weights only to the results."""
    if not layer.shape.weight_on_input:
        return batch
    # Such models choose one expert for each token.
    return Batch((batch.x * batch.weights).to(DTYPE), batch.index, torch.ones_like(batch.weights))


def _activate(projected: Tensor, activation: Activation, bias: Tensor | None, experts: Tensor) -> Tensor:
    return activation(projected.float() + (0 if bias is None else bias[experts])).to(DTYPE)


def _weigh(results: Tensor, places: Tensor, shares: Tensor, bias: Tensor | None, index: Tensor) -> Tensor:
    return (
        ((results[places].float() + (0 if bias is None else bias[index])) * shares[..., None])
        .sum(1)
        .to(DTYPE)
    )


def around(layer: Layer, batch: Batch, order: Tensor, first: Stage, second: Stage) -> Call:
    """The layer around two matmuls whose rows are the token-expert pairs in `order`."""
    experts, places = batch.index.flatten()[order], order.argsort().view(batch.index.shape)
    batch = weighted_on_output(layer, batch)

    def call() -> Tensor:
        inner = compiled(_activate)(first(batch.x), layer.shape.activation, layer.gate_up_bias, experts)
        return compiled(_weigh)(second(inner), places, batch.weights, layer.down_bias, batch.index)

    return call


def on_our_codes(name: str, layer: Layer, scheme: Scheme, load: Callable[[Weights], Ready]) -> Contender:
    """For a library that takes qmoe's codes and scales. `load` is given a new copy of all experts."""
    gate_up, down = quantize(layer.gate_up, scheme), quantize(layer.down, scheme)
    real, size = (gate_up.dequantize(), down.dequantize()), size_of(layer, gate_up.codes, down.codes)
    return Contender(name, *real, lambda: load((gate_up[layer.source], down[layer.source])), size)
