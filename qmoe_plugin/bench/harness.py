"""The method: contenders take turns, on weights that come from memory, and every output is checked."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, product
from statistics import median

import torch
from torch import Tensor

from qmoe_kernels import QmoeError, Scheme
from qmoe_plugin.bench.contenders import ours
from qmoe_plugin.bench.layer import Batch, Call, Contender, Layer, Peer, Routing
from qmoe_plugin.bench.machine import Machine
from qmoe_plugin.bench.results import LARGEST_ERROR, Result, Timing
from qmoe_plugin.bench.shapes import LayerShape

_MOST_COPIES = 32
_LEAST_ROUNDS = 3
_CHECKED_TOKENS = 4

Copies = list[Callable[[Batch], Call]]


@dataclass(frozen=True)
class Plan:
    """Each number of tokens and routing is timed for about `seconds`. With `eager`, nothing is replayed."""

    machine: Machine
    peers: Sequence[Peer]
    tokens: Sequence[int]
    routings: Sequence[Routing]
    seconds: float = 1.0
    eager: bool = False


def measure(plan: Plan, shape: LayerShape, scheme: Scheme) -> Iterator[Result]:
    machine = plan.machine
    activations = 4 * max(plan.tokens) * shape.top_k * (shape.projected + shape.hidden)
    machine.check_fits(
        shape.name, activations + shape.expert_weights * max(32, shape.experts * scheme.bits / 8)
    )
    torch.manual_seed(0)
    layer = Layer.random(shape, machine.device)
    contenders = [ours(layer, scheme), *(found for peer in plan.peers for found in peer(layer, scheme))]
    counts = [min(math.ceil(machine.rotation_bytes / each.nbytes), _MOST_COPIES) for each in contenders]
    weights = sum(each.nbytes * count for each, count in zip(contenders, counts, strict=True))
    machine.check_fits(f"{shape.name} with its peers", weights + activations * len(contenders))
    loaded = [(each, [each.load() for _ in range(n)]) for each, n in zip(contenders, counts, strict=True)]
    for count, routing in product(plan.tokens, plan.routings):
        yield _race(plan, layer, scheme, loaded, count, routing)


def _rotations(batch: Batch, experts: int) -> list[Batch]:
    """The batch, renumbered as many times as fit, so that no two touch the same expert."""
    touched, places = batch.index.unique(return_inverse=True)
    names = torch.randperm(experts, device=touched.device, dtype=touched.dtype).split(len(touched))
    return [replace(batch, index=part[places]) for part in names if len(part) == len(touched)]


def _error(layer: Layer, contender: Contender, batch: Batch, out: Tensor) -> float:
    step = math.ceil(len(out) / _CHECKED_TOKENS)
    sample = Batch(batch.x[::step].float(), batch.index[::step], batch.weights[::step])
    weights = list(zip(contender.gate_up.float(), contender.down.float(), strict=True))
    expected = layer.run_experts(sample, lambda expert: weights[int(layer.source[expert])])
    return float((out[::step] - expected).norm() / expected.norm())


def _race(
    plan: Plan,
    layer: Layer,
    scheme: Scheme,
    loaded: Sequence[tuple[Contender, Copies]],
    tokens: int,
    routing: Routing,
) -> Result:
    machine, shape, batch = plan.machine, layer.shape, layer.batch(tokens, routing)
    batches = _rotations(batch, shape.experts)
    errors, turns = [], []
    for contender, copies in loaded:
        # A large batch touches much memory by itself, and its graphs are costly to keep.
        calls = [ready(each) for each, ready in islice(product(batches, copies), max(2, 256 // tokens))]
        errors.append(_error(layer, contender, batches[0], calls[0]()))
        for call in calls[1:]:
            call()
        turns.append(
            cycle([*map(machine.capture, calls)] if contender.capturable and not plan.eager else calls)
        )
    if not errors[0] <= LARGEST_ERROR:
        raise QmoeError(
            f"qmoe's {scheme} output on {shape.name} is off by {errors[0]:.0%}; run `qmoe doctor`"
        )

    bandwidths: list[float] = []
    peaks: list[float] = []
    samples: list[list[float]] = [[] for _ in loaded]
    deadline = time.perf_counter() + plan.seconds
    while len(samples[0]) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        for turn, times in zip(turns, samples, strict=True):
            bandwidths.append(machine.bandwidth())
            peaks.append(machine.peak(scheme))
            times += machine.time(list(islice(turn, max(1, 16 // tokens))))

    timings = [
        Timing(contender.name, median(times), error)
        for (contender, _), times, error in zip(loaded, samples, errors, strict=True)
    ]
    return Result(
        shape.name,
        scheme.name,
        tokens,
        routing.value,
        loaded[0][0].nbytes // shape.experts * len(batch.index.unique()),
        shape.flops(tokens),
        median(bandwidths),
        median(peaks),
        timings[0],
        timings[1:],
    )
