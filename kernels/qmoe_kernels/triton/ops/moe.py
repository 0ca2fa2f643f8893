"""A layer of experts: gate and up with the activation, down, and the weighted sum.

Rows between the launches are numbered by token-expert pair, so that nothing is ever permuted. Few pairs
take those three launches. Many are first sorted by expert, and quantized activations are quantized ahead.
"""

import functools
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qmoe_kernels.activation import Activation
from qmoe_kernels.packed import WeightSpec
from qmoe_kernels.protocol.operands import FP8_GROUP, Experts
from qmoe_kernels.triton import vendor
from qmoe_kernels.triton.launching.launch import cdiv, target_of
from qmoe_kernels.triton.launching.target import Target
from qmoe_kernels.triton.layouts.packing import operand, plain_operand
from qmoe_kernels.triton.loop import schedulers
from qmoe_kernels.triton.loop.inputs import Input
from qmoe_kernels.triton.loop.kernel import Plan
from qmoe_kernels.triton.loop.plans import Tiling, make_plan
from qmoe_kernels.triton.loop.products import most_slots, output, read_input, run
from qmoe_kernels.triton.passes.sorting import sort_pairs
from qmoe_kernels.triton.passes.sums import Weighting, add_up
from qmoe_kernels.triton.primitives.numbers import numbers
from qmoe_kernels.triton.tuning.choices import Choice, Problem
from qmoe_kernels.triton.tuning.tiling import (
    Work,
    choose_tiling,
    height_for,
    heights_near,
    invariant_tiling,
    neighbours,
)

FEW_PAIRS = 256
SCANNED_PAIRS = 1024
"""The most pairs that blocks look through for themselves."""

Routing = Literal["single", "scanned", "sorted"]


class LayerTiling(NamedTuple):
    """How pairs find their slots, and each projection's tiles, which are equally tall."""

    routing: Routing
    gate_up: Tiling
    down: Tiling

    def __str__(self) -> str:
        return f"{self.routing}; {self.gate_up}; {self.down}"


class MoeProblem(Problem):
    """Weights with those keys, for some or all of a layer's `layer_experts`, and the call's settings."""

    def __init__(
        self,
        keys: tuple[str, str],
        dtype: torch.dtype,
        top_k: int,
        layer_experts: int,
        activation: Activation,
        biases: tuple[torch.dtype | None, ...],
        weight_on_input: bool,
        device: torch.device,
        target: Target,
    ) -> None:
        settings = dtype, top_k, layer_experts, activation, biases, weight_on_input
        name = " ".join(map(str, ("experts", *keys, *settings)))
        super().__init__(name, [WeightSpec.decode(key) for key in keys], device, target)
        self.dtype, self.top_k, self.layer_experts, self.activation = dtype, top_k, layer_experts, activation
        self.plans = functools.cache(self._plans)

    def _works(self, tokens: int, routing: Routing) -> list[Work]:
        pairs, experts = tokens * self.top_k, self.layer_experts
        busy = cdiv(min(pairs, experts) * self.specs[0].shape[0], experts)
        copyable = routing == "sorted"
        return [
            Work(spec, self.dtype, self.target, cdiv(pairs, experts), busy, copyable=copyable)
            for spec in self.specs
        ]

    def _routings(self, tokens: int, height: int) -> list[Routing]:
        """Those that can serve, the rule's first."""
        pairs, experts = tokens * self.top_k, self.layer_experts
        if height > 32 or pairs > SCANNED_PAIRS * 16 // max(height, 16):
            return ["sorted"]
        if tokens == 1:
            return ["single"]
        if 4 * pairs <= experts:
            return ["single", "scanned"]
        return ["scanned", "single" if pairs <= experts else "sorted"]

    def _tiled(self, tokens: int, height: int, routing: Routing | None = None) -> LayerTiling:
        routing = routing or self._routings(tokens, height)[0]
        first, second = (choose_tiling(work, height) for work in self._works(tokens, routing))
        if routing == "scanned":
            first = first._replace(
                pairs=next(n for n in (FEW_PAIRS, SCANNED_PAIRS) if tokens * self.top_k <= n)
            )
        return LayerTiling(routing, first, second)

    def candidates(self, tokens: int) -> list[Choice]:
        works = self._works(tokens, "sorted")
        height = min(
            choose_tiling(work).rows if height_for(work) > 64 else height_for(work) for work in works
        )
        rule = self._tiled(tokens, height)
        works = self._works(tokens, rule.routing)
        heights = [rows for rows in heights_near(works[0], height) if rows in heights_near(works[1], height)]
        firsts, seconds = ([*neighbours(work, tiling)] for work, tiling in zip(works, rule[1:], strict=True))
        # Vendors' kernels need a sort and a gather around them, which only many rows repay.
        offered = vendor.MOE if self.device.type == "cuda" and height > 16 else {}
        found = [
            rule,
            *(name for name, each in offered.items() if each.suits(*self.specs, self.dtype, self.target)),
            *(LayerTiling(rule.routing, *pair) for pair in zip(firsts, seconds, strict=False)),
            *(self._tiled(tokens, rows) for rows in heights),
            *(self._tiled(tokens, height, routing) for routing in self._routings(tokens, height)[1:]),
            *(rule._replace(gate_up=tiling) for tiling in firsts),
            *(rule._replace(down=tiling) for tiling in seconds),
        ]
        return [*dict.fromkeys(found)]

    def invariant(self) -> Choice:
        tilings = [invariant_tiling(work) for work in self._works(1, "sorted")]
        height = min(tiling.rows for tiling in tilings)
        return LayerTiling("sorted", *(tiling._replace(rows=height) for tiling in tilings))

    def crowd(self, choice: LayerTiling | str) -> int:
        if isinstance(choice, str) or choice.routing == "sorted":
            return cdiv(4 * SCANNED_PAIRS, self.top_k) + 1
        return max((choice.gate_up.pairs or FEW_PAIRS) // self.top_k, 1)

    def _plans(self, tiling: LayerTiling) -> tuple[Plan, Plan]:
        (gate_up, down), (routing, first, second) = self.specs, tiling
        later = schedulers.single if routing == "single" else schedulers.listed
        columns = first.channels // (1 + self.activation.gated)
        hands_over = second.coded and down.input_scheme == FP8_GROUP and columns == FP8_GROUP.block_k
        # A launch may read the ids early if one of ours, which has waited for them, comes before it.
        early = routing == "single" and self.target.has_dependent_launch
        return make_plan(
            *(gate_up, self.dtype, self.target, first, schedulers.scanned if routing == "scanned" else later),
            activation=self.activation,
            early=early and first.coded,
            requantize=FP8_GROUP if hands_over else None,
        ), make_plan(down, self.dtype, self.target, second, later, early=early)


_problem = functools.cache(MoeProblem)


def moe_problem(layer: Experts, dtype: torch.dtype, top_k: int) -> MoeProblem:
    gate_up, down, layer_experts, first, second, activation, weight_on_input = layer
    biases = None if first is None else first.dtype, None if second is None else second.dtype
    settings, device = (dtype, top_k, layer_experts, activation, biases, weight_on_input), down.device
    return _problem((gate_up.key, down.key), *settings, device, target_of(device))


def _route(index: Tensor, experts: int, tiling: LayerTiling) -> tuple[schedulers.Pairs, int]:
    """The route, and the most slots that it can have."""
    pairs, height = index.numel(), tiling.gate_up.rows
    if tiling.routing == "single":
        return schedulers.Pairs(numbers(index), None, experts, index.shape[1]), pairs
    slots = most_slots(pairs, experts, height)
    table = index.new_empty((1 + slots, 1 + height), dtype=torch.int32)
    route = schedulers.Pairs(numbers(index), table, experts, index.shape[1])
    if tiling.routing == "sorted":
        sort_pairs(route, table, pairs)
    return route, slots


def fused_moe(x: Tensor, layer: Experts, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    gate_up, down, _, gate_up_bias, down_bias, _, weight_on_input = layer
    (tokens, top_k), (experts, hidden, intermediate) = top_k_index.shape, down.shape
    problem = moe_problem(layer, x.dtype, top_k)
    tiling, pairs = problem.choose(tokens), tokens * top_k
    if isinstance(tiling, str):
        return vendor.MOE[tiling].run(x, layer, top_k_index, top_k_weights)
    first, second = problem.plans(tiling)
    route, slots = _route(top_k_index, experts, tiling)
    by_pair = schedulers.Pairs(route.ids, route.table, experts, 1)

    shares, coded = top_k_weights if weight_on_input else None, tiling.gate_up.coded
    if coded and (weight_on_input or gate_up.spec.has_input_scale):
        source, route = read_input(x, gate_up, coded, top_k_index, top_k, shares), by_pair
    else:
        source = read_input(x, gate_up, coded, shares=shares)
    inner = output(x, (pairs, intermediate), torch.uint8 if first.requantize else None, gate_up_bias)
    if first.requantize:
        inner = inner._replace(scales=x.new_empty(FP8_GROUP.grid(pairs, intermediate), dtype=torch.float32))
    run(first, source, operand(gate_up), inner, route, slots, pairs, experts)

    if first.requantize:
        source = Input(plain_operand(inner.data, inner.scales))
    else:
        source = read_input(
            inner.data, down, tiling.down.coded, top_k_index if down.spec.has_input_scale else None
        )
    # One expert's result may pass float16's range when the weighted sum does not.
    parts = output(
        x, (tokens, top_k, hidden), None if x.dtype == torch.bfloat16 else torch.float32, down_bias
    )
    run(second, source, operand(down), parts, by_pair, slots, pairs, experts)

    weighting = Weighting(None if weight_on_input else numbers(top_k_weights), None, route.ids, experts)
    warps = 4 if tiling.routing == "sorted" else 1
    return add_up(parts.data, output(x, (tokens, hidden), None), by=weighting, warps=warps)
