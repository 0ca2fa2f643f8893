"""A random MoE layer, batches for it, and what it means to compete on it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from qmoe_kernels import Scheme
from qmoe_plugin.bench.shapes import LayerShape

DTYPE = torch.bfloat16
_DISTINCT_EXPERTS = 2


class Routing(StrEnum):
    EVEN = "even"
    SKEWED = "skewed"  # the expert of rank r is chosen in proportion to 1 / r


@dataclass(frozen=True)
class Batch:
    """x [T, H] in bfloat16; index [T, k] in int32; weights [T, k] in float32."""

    x: Tensor
    index: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Layer:
    """`gate_up` and `down` hold only a few distinct experts, so that quantizing them is quick.

    Expert e has the values of `gate_up[source[e]]`, in memory of its own. Biases cover every expert.
    """

    shape: LayerShape
    gate_up: Tensor
    down: Tensor
    source: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    @classmethod
    def random(cls, shape: LayerShape, device: torch.device) -> "Layer":
        def normal(*size: int) -> Tensor:
            return (torch.randn(size, device=device) * size[-1] ** -0.5).to(DTYPE)

        return cls(
            shape,
            normal(_DISTINCT_EXPERTS, shape.projected, shape.hidden),
            normal(_DISTINCT_EXPERTS, shape.hidden, shape.intermediate),
            torch.arange(shape.experts, device=device) % _DISTINCT_EXPERTS,
            normal(shape.experts, shape.projected) if shape.biased else None,
            normal(shape.experts, shape.hidden) if shape.biased else None,
        )

    @property
    def device(self) -> torch.device:
        return self.down.device

    def batch(self, tokens: int, routing: Routing) -> Batch:
        shape, device = self.shape, self.device
        ranks = torch.randperm(shape.experts, device=device) + 1.0
        odds = 1 / ranks if routing is Routing.SKEWED else torch.ones_like(ranks)
        return Batch(
            torch.randn(tokens, shape.hidden, device=device).to(DTYPE),
            torch.multinomial(odds.expand(tokens, -1), shape.top_k).int(),
            torch.randn(tokens, shape.top_k, device=device).softmax(-1),
        )

    def run_experts(self, batch: Batch, expert_weights: Callable[[int], tuple[Tensor, Tensor]]) -> Tensor:
        """The layer as a loop over experts in plain torch, in the dtype of `batch.x`."""
        out = torch.zeros_like(batch.x)
        for expert in batch.index.unique().tolist():
            gate_up, down = expert_weights(expert)
            tokens, slots = (batch.index == expert).nonzero(as_tuple=True)
            rows, share = batch.x[tokens], batch.weights[tokens, slots, None].to(out.dtype)
            projected = (rows * share if self.shape.weight_on_input else rows) @ gate_up.T
            if self.gate_up_bias is not None:
                projected += self.gate_up_bias[expert]
            result = self.shape.activation(projected) @ down.T
            if self.down_bias is not None:
                result += self.down_bias[expert]
            out.index_add_(0, tokens, result if self.shape.weight_on_input else result * share)
        return out


Call = Callable[[], Tensor]
"""Runs the whole layer on one batch and gives [T, H]."""


@dataclass(frozen=True)
class Contender:
    """One implementation of a layer.

    Attributes:
        gate_up, down: the real values of the layer's distinct experts as this contender rounded them. Its
            output is checked against float32 arithmetic on these.
        load: makes one more copy of the weights, and gives a function that readies a batch for that copy.
            Only the resulting `Call` is timed.
        nbytes: the size of one copy.
        capturable: whether a call can be recorded and replayed, as in a CUDA graph.
    """

    name: str
    gate_up: Tensor
    down: Tensor
    load: Callable[[], Callable[[Batch], Call]]
    nbytes: int
    capturable: bool = True


Peer = Callable[[Layer, Scheme], Iterable[Contender]]
"""The contenders that a library has for a scheme: none, if it has no format of that size."""


@contextmanager
def left_out_on_error(name: str) -> Iterator[None]:
    """Whatever a peer raises, the others still race. The cause is printed."""
    try:
        yield
    except Exception as error:
        print(f"leaving out {name}: {type(error).__name__}: {error}", file=sys.stderr)
