"""The method: contenders take turns, on weights that come from memory, and every output is checked."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice, product
from statistics import median

import torch
from torch import Tensor

from qmoe_kernels import QmoeError, Scheme
from qmoe_plugin.bench.contenders import ours
from qmoe_plugin.bench.layer import Batch, Call, Contender, Layer, Peer, Routing, left_out_on_error
from qmoe_plugin.bench.machine import Machine, Work
from qmoe_plugin.bench.results import LARGEST_ERROR, Result, Timing
from qmoe_plugin.bench.shapes import LayerShape

_MOST_COPIES = 32
_LEAST_ROUNDS = 3
_CHECKED_TOKENS = 4

Copies = list[Callable[[Batch], Call]]


@dataclass(frozen=True)
class Benchmark:
    """Each number of tokens and routing is timed for about `seconds`. With `eager`, nothing is replayed."""

    machine: Machine
    peers: Sequence[Peer]
    tokens: Sequence[int]
    routings: Sequence[Routing]
    seconds: float = 1.0
    eager: bool = False


def measure(benchmark: Benchmark, shape: LayerShape, scheme: Scheme) -> Iterator[Result]:
    machine = benchmark.machine
    activations = 4 * max(benchmark.tokens) * shape.top_k * (shape.projected + shape.hidden)
    machine.check_fits(
        shape.name, activations + shape.expert_weights * max(32, shape.experts * scheme.bits / 8)
    )
    torch.manual_seed(0)
    layer = Layer.random(shape, machine.device)
    contenders = [ours(layer, scheme), *(found for peer in benchmark.peers for found in peer(layer, scheme))]
    counts = [min(math.ceil(machine.rotation_bytes / each.nbytes), _MOST_COPIES) for each in contenders]
    weights = sum(each.nbytes * count for each, count in zip(contenders, counts, strict=True))
    machine.check_fits(f"{shape.name} with its peers", weights + activations * len(contenders))
    loaded = [(each, [each.load() for _ in range(n)]) for each, n in zip(contenders, counts, strict=True)]
    for count, routing in product(benchmark.tokens, benchmark.routings):
        yield _race(benchmark, layer, scheme, loaded, count, routing)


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


def _in_turn(calls: Sequence[Call]) -> Tensor:
    for call in calls[:-1]:
        call()
    return calls[-1]()


@dataclass(frozen=True)
class _Entrant:
    """A contender, readied for one batch. Each of its `turns` runs the layer `layers` times."""

    name: str
    error: float
    turns: Iterator[Work]
    layers: int
    seconds: list[float] = field(default_factory=list)


def _enter(
    benchmark: Benchmark, layer: Layer, contender: Contender, copies: Copies, batches: list[Batch]
) -> _Entrant:
    # A large batch touches much memory by itself, and its graphs are costly to keep.
    pairs = islice(product(batches, copies), max(2, 256 // len(batches[0].x)))
    calls = [ready(each) for each, ready in pairs]
    error = _error(layer, contender, batches[0], calls[0]())
    for call in calls[1:]:
        call()
    if benchmark.eager or not contender.capturable:
        return _Entrant(contender.name, error, cycle(calls), 1)
    layers, endless = benchmark.machine.captured_layers, cycle(calls)
    groups = [list(islice(endless, layers)) for _ in range(math.ceil(len(calls) / layers))]
    replays = [benchmark.machine.capture(partial(_in_turn, group)) for group in groups]
    return _Entrant(contender.name, error, cycle(replays), layers)


def _race(
    benchmark: Benchmark,
    layer: Layer,
    scheme: Scheme,
    loaded: Sequence[tuple[Contender, Copies]],
    tokens: int,
    routing: Routing,
) -> Result:
    machine, shape, batch = benchmark.machine, layer.shape, layer.batch(tokens, routing)
    batches = _rotations(batch, shape.experts)
    entrants = [_enter(benchmark, layer, *loaded[0], batches)]
    if not (error := entrants[0].error) <= LARGEST_ERROR:
        raise QmoeError(f"qmoe's {scheme} output on {shape.name} is off by {error:.0%}; run `qmoe doctor`")
    for peer, copies in loaded[1:]:
        with left_out_on_error(f"{peer.name} at {tokens} tokens"):
            entrants.append(_enter(benchmark, layer, peer, copies, batches))

    bandwidths: list[float] = []
    peaks: list[float] = []
    deadline = time.perf_counter() + benchmark.seconds
    while len(entrants[0].seconds) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        for each in entrants:
            bandwidths.append(machine.bandwidth())
            peaks.append(machine.peak(scheme))
            turns = list(islice(each.turns, max(1, 16 // (tokens * each.layers))))
            each.seconds.extend(seconds / each.layers for seconds in machine.time(turns))

    timings = [Timing(each.name, median(each.seconds), each.error) for each in entrants]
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
