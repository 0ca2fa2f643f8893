"""How fast a model would decode when served here, from its headers and a brief timing of this machine.

A step reads each active weight once, at the rate of its scheme's kernel, and makes a fixed number of small
calls for the engine and for each layer. Only those numbers of calls are constants. Every time is measured.
"""

import functools
import itertools
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from qmoe_kernels import PackedWeight, Scheme, fused_moe, grouped_matmul, pack, quantize
from qmoe_plugin.checkpoint.config import text_config
from qmoe_plugin.checkpoint.contents import Contents
from qmoe_plugin.checkpoint.roles import Role, is_head, role_of
from qmoe_plugin.checkpoint.unused import is_unused
from qmoe_plugin.evaluate.footprint import serving_device, top_k_of

_ENGINE_CALLS, _LAYER_CALLS = 2100, 100
"""On a CPU, what the server and one replayed layer add to a step, as so many calls of a tiny torch op."""
_LAYER_LAUNCHES = 16
"""On a GPU, the kernels of one layer."""

_HIDDEN, _INTERMEDIATE, _AT_ONCE = 1024, 512, 32
_UNCACHED_BYTES = 256 << 20
_TOWERS = ("vision", "visual", "audio")


@dataclass(frozen=True)
class Step:
    """Decoding one token of one short sequence. `expert_bytes` is what it reads of routed experts."""

    seconds: float
    expert_bytes: int

    def tokens_per_second(self, missed: float = 0.0, fetch_rate: float = math.inf) -> float:
        """If the share `missed` of its experts must first be fetched, at `fetch_rate` bytes a second."""
        return 1 / (self.seconds + missed * self.expert_bytes / fetch_rate)


def decode_step(model: Contents) -> Step | None:
    """With the whole model in memory, on the device that would serve it. None if its top-k is unknown."""
    top_k = top_k_of(model)
    if model.experts and top_k < 1:
        return None
    weights: Counter[tuple[Scheme, bool]] = Counter()
    nbytes: Counter[bool] = Counter()
    has_head = any(map(is_head, model.weights))
    for name, matrices in model.modules().items():
        is_looked_up = has_head and role_of(name) is Role.EMBEDDING and not is_head(name)
        if is_looked_up or is_unused(name, model.config) or any(tower in name for tower in _TOWERS):
            continue
        is_routed = name not in model.weights
        share = min(top_k / len(matrices), 1) if is_routed else 1
        for matrix in matrices:
            weights[matrix.scheme, is_routed] += round(share * math.prod(matrix.shape))
            nbytes[is_routed] += round(share * matrix.nbytes)
    layers = text_config(model.config).get("num_hidden_layers")
    layers = layers if isinstance(layers, int) else len(model.experts)
    if serving_device().type == "cuda":
        byte, launch = _gpu_seconds()
        return Step(nbytes.total() * byte + layers * _LAYER_LAUNCHES * launch, nbytes[True])
    is_cached = sum(matrix.nbytes for matrix in model.matrices()) < _UNCACHED_BYTES // 16
    kernels = sum(
        count * _weight_seconds(scheme, is_cached, torch.get_num_threads())[is_routed]
        for (scheme, is_routed), count in weights.items()
    )
    return Step(kernels + (_ENGINE_CALLS + layers * _LAYER_CALLS) * _call_seconds(), nbytes[True])


def decode_rate(model: Contents) -> float | None:
    """Tokens a second, with the whole model in memory."""
    step = decode_step(model)
    return None if step is None else round(step.tokens_per_second(), 2)


def median_seconds(call: Callable[[], object], repeats: int = 15) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


@functools.cache
def _call_seconds() -> float:
    x = torch.ones(8, device="cpu")
    return median_seconds(lambda: [x + x for _ in range(100)], 51) / 100


@functools.cache
def _weight_seconds(scheme: Scheme, is_cached: bool, threads: int) -> tuple[float, float]:
    """The CPU's time for each weight of a linear layer, and of a layer of experts."""
    size, noise = 3 * _HIDDEN * _INTERMEDIATE, torch.Generator().manual_seed(0)
    turns = 1 if is_cached else math.ceil(_UNCACHED_BYTES * 8 / ((scheme.bits or 16) * size * _AT_ONCE))

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=noise, dtype=torch.bfloat16, device="cpu")

    def stack(*shape: int) -> PackedWeight:
        return pack(quantize(random(1, *shape), scheme)[torch.zeros(turns * _AT_ONCE, dtype=torch.int64)])

    gate_up, down, x = stack(2 * _INTERMEDIATE, _HIDDEN), stack(_HIDDEN, _INTERMEDIATE), random(1, _HIDDEN)
    chosen = itertools.cycle(torch.arange(turns * _AT_ONCE).split(_AT_ONCE))
    rows, offsets, shares = x.repeat(_AT_ONCE, 1), torch.arange(_AT_ONCE + 1), random(1, _AT_ONCE)
    routed = median_seconds(lambda: fused_moe(x, gate_up, down, next(chosen)[None], shares))
    dense = median_seconds(lambda: grouped_matmul(rows, gate_up, offsets, next(chosen)))
    return dense / (_AT_ONCE * size * 2 / 3), routed / (_AT_ONCE * size)


@functools.cache
def _gpu_seconds() -> tuple[float, float]:
    """The time to read a byte, and that of a small kernel in a graph."""
    memory, graph = torch.ones(_UNCACHED_BYTES // 4, device="cuda"), torch.cuda.CUDAGraph()
    small = memory[: 16 * _HIDDEN]
    small.sum()
    with torch.cuda.graph(graph):
        for _ in range(100):
            small.sum()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return median_seconds(lambda: float(memory.sum())) / memory.nbytes, median_seconds(replay) / 100
