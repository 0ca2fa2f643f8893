"""The stages of a layer of experts, each as an op of its own. Gradients pass through them all."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe_kernels.compat import assert_on_device
from qmoe_kernels.ops.adapter import NO_ADAPTER, Adapter, Factors
from qmoe_kernels.ops.grouped_matmul import grouped_matmul
from qmoe_kernels.packed import UNPACKED, PackedWeight
from qmoe_kernels.protocol.backend import get_backend


class Pairs(NamedTuple):
    """Token-expert pairs, sorted by expert. Between `gather` and `combine`, each has a row.

    `order` [T, k] holds the pairs' places in the routing. Expert e has the rows `offsets[e]:offsets[e + 1]`.
    `shares` [T * k, 1] are the router's weights, and zero for a pair with no expert. `runs` are like
    `offsets`, with each expert's rows divided further, by their tokens' adapters.
    """

    order: Tensor
    offsets: Tensor
    shares: Tensor
    weight_on_input: bool
    runs: Tensor

    def gather(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Each pair's token."""
        rows = x.to(dtype)[self.order.flatten() // self.order.shape[1]]
        return (rows * self.shares).to(dtype) if self.weight_on_input else rows

    def project(
        self, rows: Tensor, segments: Sequence[PackedWeight], bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Each row times its expert's segments, side by side."""
        heights = [segment.shape[1] for segment in segments]
        biases = [None] * len(segments) if bias is None else bias.split(heights, dim=1)
        parts = [
            grouped_matmul(rows, segment, self.offsets, bias=part, out_dtype=dtype)
            for segment, part in zip(segments, biases, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def adapt(self, results: Tensor, rows: Tensor, factors: Factors | None) -> Tensor:
        """The `results` of projecting `rows`, plus an adapter's terms, in float32."""
        return results.float() if factors is None else results.float() + factors.terms(rows, self.runs)

    def combine(self, results: Tensor) -> Tensor:
        """Each token's weighted sum, in float32."""
        weighted = results.float() if self.weight_on_input else results.float() * self.shares
        return weighted[self.order.flatten().argsort()].view(*self.order.shape, results.shape[1]).sum(1)


def route(
    top_k_index: Tensor,
    top_k_weights: Tensor,
    experts: int,
    weight_on_input: bool,
    adapter: Adapter = NO_ADAPTER,
) -> Pairs:
    in_range = (top_k_index >= -1) & (top_k_index <= experts)
    assert_on_device(in_range.all(), "an expert id is out of range")
    keys = top_k_index if adapter.choices is None else top_k_index * adapter.slots + adapter.choices[:, None]
    keys, order = keys.flatten().sort(stable=True)
    groups = experts * adapter.slots
    runs = torch.searchsorted(keys, torch.arange(groups + 1, device=keys.device, dtype=keys.dtype))
    shares = torch.where((keys >= 0) & (keys < groups), top_k_weights.flatten()[order].float(), 0.0)
    offsets = runs[:: adapter.slots].contiguous()
    return Pairs(order.view(top_k_index.shape), offsets, shares[:, None], weight_on_input, runs)


@torch.compiler.assume_constant_result
def _slow_in_float32(backend: str) -> bool:
    return backend != UNPACKED and get_backend(backend).slow_in_float32


def working_dtypes(dtype: torch.dtype, down: PackedWeight, needs_range: bool) -> tuple[torch.dtype, ...]:
    """Of what each projection takes and gives. Float16 lacks the range for that, and for gradients.

    Unless it `needs_range`, a back end that is slow in float32 takes float16, as its fused kernel does.
    """
    wide = torch.float32 if dtype == torch.float16 else dtype
    return dtype if _slow_in_float32(down.spec.backend) and not needs_range else wide, wide
