"""The GPU's cache of experts, on random layers of Qwen3-30B's shape with half of their size as the budget.

    python benchmarks/offload_gpu.py [--tiny] [--json FILE]

It fails unless they give the resident layers' bits, called directly and from a captured graph. It times the
misses of decoding beside a plain copy from pinned memory, and a prompt.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from qmoe_kernels.offload.pinned.backend import PROMPT_ROWS
from qmoe_kernels.offload.pinned.cache import PinnedCache
from qmoe_kernels.offload.shelf import BankSource, Run
from qmoe_kernels.selfcheck import check
from qmoe_kernels.triton.passes.caching import IN_PLACE, LEARN
from qmoe_kernels.triton.tuning.timing import device_seconds
from qmoe_layers import ExpertBank, QuantExperts
from qmoe_plugin.evaluate.offloaded import bus_rate

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
TARGET = 0.8


def build(layers: int, experts: int, hidden: int, inner: int) -> tuple[PinnedCache, list, list]:
    cache, resident, cached = PinnedCache(DEVICE, 0), [], []
    for number in range(layers):
        shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
        floats = (
            torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) / shape[2] ** 0.5 for shape in shapes
        )
        resident.append(QuantExperts.from_float(*floats, "int4-g64"))
        (gate_up,), down = resident[-1].banks[0].weights
        bank = BankSource(experts, experts, [Run([gate_up, down], {})])
        (((gate_up, down), _),) = cache.store(str(number), partial(list, [bank]))
        cached.append(QuantExperts([ExpertBank([gate_up], down)], experts))
    cache.budget = layers * experts * cache.shelves[0].expert_bytes // 2
    cache.open()
    return cache, resident, cached


def captured(call: Callable[[], object]) -> Callable[[], object]:
    """Without a GPU, the call itself."""
    if not ON_GPU:
        return call
    graph, _ = torch.cuda.CUDAGraph(), call()
    with torch.cuda.graph(graph):
        result = call()
    return lambda: (graph.replay(), result)[1]


def through(layers: list[QuantExperts], *inputs: Tensor) -> Tensor:
    return torch.stack([layer(*inputs) for layer in layers])


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="small enough for Triton's interpreter")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    torch.manual_seed(0)
    layers, experts, top_k, hidden, inner = (3, 6, 1, 128, 64) if options.tiny else (16, 128, 8, 2048, 768)
    cache, resident, cached = build(layers, experts, hidden, inner)
    check(cached[0].trials(torch.bfloat16, top_k))
    prompt = 4 if options.tiny else PROMPT_ROWS * experts // top_k

    def routing(tokens: int) -> Tensor:
        return torch.rand(tokens, experts, device=DEVICE).topk(top_k).indices.int()

    def batch(tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=DEVICE)
        return x, routing(tokens), torch.rand(tokens, top_k, device=DEVICE)

    for tokens in (1, prompt) if options.tiny else (1, 4, 64, prompt, 1):
        inputs = batch(tokens)
        direct = partial(through, cached, *inputs)
        for call in (direct, captured(direct)) * (1 if options.tiny else 20):
            inputs[1].copy_(routing(tokens))
            if not torch.equal(call(), through(resident, *inputs)):
                sys.exit(f"offloaded experts differ from resident ones for {tokens} tokens")

    ids, moved, seconds = routing(1), 0, 0.0
    step = captured(lambda: [cache.bring(shelf, ids, LEARN | IN_PLACE) for shelf in cache.shelves])
    for _ in range(2 if options.tiny else 100):
        ids.copy_(routing(1))
        cache.finish()
        before = cache.traffic
        seconds += seconds_once(step)
        moved += cache.traffic.since(before).bytes_moved
    figures = {"misses": moved / seconds, "copy": bus_rate(DEVICE) if ON_GPU else None}
    for tokens in (1, prompt) if options.tiny else (1, prompt, 8 * prompt):
        for name, each in (("resident", resident), ("offloaded", cached)):
            figures[f"{name} {tokens}"] = device_seconds(
                captured(partial(through, each, *batch(tokens))), DEVICE
            )
        times = (figures[f"{name} {tokens}"] * 1e3 for name in ("offloaded", "resident"))
        print(f"{tokens} tokens, repeated: " + "{:.2f} ms, and {:.2f} ms resident".format(*times))
    if options.json:
        options.json.write_text(json.dumps(figures))
    share = (
        f", {moved / seconds / figures['copy']:.0%} of a plain copy (target {TARGET:.0%})" if ON_GPU else ""
    )
    print(f"the same bits; misses move at {moved / seconds / 1e9:.1f} GB/s{share}")


def seconds_once(call: Callable[[], object]) -> float:
    """A second call would find no misses."""
    if not ON_GPU:
        return device_seconds(call, DEVICE)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    stop.record()
    torch.cuda.synchronize()
    return start.elapsed_time(stop) / 1000


if __name__ == "__main__":
    main()
