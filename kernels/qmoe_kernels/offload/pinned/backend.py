"""The GPU's kernels, on experts that a cache brings from host memory.

They are given the resident weight's key, so they make the same choices and run the same binaries.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from qmoe_kernels.activation import Activation
from qmoe_kernels.offload.backend import Offloaded
from qmoe_kernels.offload.pinned.shelf import PinnedShelf
from qmoe_kernels.offload.shelf import place_of, resident_copy
from qmoe_kernels.packed import PackedWeight
from qmoe_kernels.protocol.groups import group_ids
from qmoe_kernels.protocol.operands import Experts, Masked
from qmoe_kernels.protocol.options import DEFAULTS, CallOptions
from qmoe_kernels.triton.ops.moe import moe_problem
from qmoe_kernels.triton.passes.caching import EVERY_EXPERT, IN_PLACE, LEARN

PROMPT_ROWS = 32
"""With this many rows for each expert, a step needs nearly all, so they can be sent ahead."""


def over(weight: PackedWeight, stacks: list[list[Tensor]]) -> PackedWeight:
    """The resident weight, but for where its tensors lie."""
    shelf, part = place_of(weight)
    operands = [*stacks[part], *weight.operands[1:]]
    return replace(weight, spec=shelf.specs[part], key=shelf.keys[part], operands=operands)


def _by_slot(layer: Experts, shelf: PinnedShelf) -> Experts:
    """Biases and input scales stay on the device, in the experts' order."""

    def ordered(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor[shelf.tables.state[2]]

    gate_up, down = (over(weight, shelf.in_slots) for weight in layer[:2])
    for weight in (gate_up, down):
        if (scale := ordered(weight.input_scale)) is not None:
            weight.operands[-1] = scale
    biases = ordered(layer.gate_up_bias), ordered(layer.down_bias)
    return Experts(gate_up, down, layer.layer_experts, *biases, layer.activation, layer.weight_on_input)


@contextmanager
def _gathered(weight: PackedWeight, ids: Tensor, rows: int, forward: bool = True) -> Iterator[PackedWeight]:
    """The weight in transit, with at least the experts in `ids`. The whole layer has that many `rows`."""
    shelf, part = place_of(weight)
    if weight.shape[0] != shelf.experts:
        yield resident_copy(weight)
        return
    begins, is_prompt = forward and part == 0, rows >= PROMPT_ROWS * shelf.layer_experts
    with shelf.cache.serving():
        shelf.cache.bring(shelf, ids, LEARN * begins | EVERY_EXPERT * is_prompt)
        if begins and is_prompt:
            shelf.cache.send_ahead(shelf)
        yield over(weight, shelf.in_transit)


class Pinned(Offloaded):
    name = PinnedShelf.backend

    def fused_moe(self, x: Tensor, layer: Experts, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        shelf, (tokens, top_k) = self.shelf_holding(layer.gate_up, layer.down), top_k_index.shape
        whole = Experts(over(layer.gate_up, shelf.in_transit), over(layer.down, shelf.in_transit), *layer[2:])
        fits = min(tokens * top_k, shelf.experts) <= shelf.slots
        # A vendor's kernel takes a stack of every expert.
        if fits and not isinstance(moe_problem(whole, x.dtype, top_k).choose(tokens), str):
            with shelf.cache.serving():
                slots = shelf.cache.bring(shelf, top_k_index, LEARN | IN_PLACE)
                return self.kernels.fused_moe(x, _by_slot(layer, shelf), slots, top_k_weights)
        with _gathered(layer.gate_up, top_k_index, tokens * top_k):
            return self.kernels.fused_moe(x, whole, top_k_index, top_k_weights)

    def grouped_matmul(
        self,
        x: Tensor,
        weight: PackedWeight,
        offsets: Tensor,
        expert_ids: Tensor | None,
        bias: Tensor | None,
        options: CallOptions = DEFAULTS,
        transposed: bool = False,
    ) -> Tensor:
        ids = torch.where(offsets.diff() > 0, group_ids(offsets, expert_ids), -1)
        with _gathered(weight, ids, len(x), not transposed) as resident:
            return self.kernels.grouped_matmul(x, resident, offsets, expert_ids, bias, options, transposed)

    project_groups = grouped_matmul

    def masked_matmul(
        self,
        out: Tensor,
        batches: Masked,
        weight: PackedWeight,
        bias: Tensor | None,
        activation: Activation | None,
        options: CallOptions,
    ) -> None:
        ids = torch.where(batches.counts > 0, torch.arange(len(batches.counts), device=out.device), -1)
        with _gathered(weight, ids, batches.expected * place_of(weight)[0].layer_experts) as resident:
            self.kernels.masked_matmul(out, batches, resident, bias, activation, options)


BACKEND = Pinned()
