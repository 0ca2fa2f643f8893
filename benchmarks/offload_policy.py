"""Hit rates of the expert cache's policy, beside LRU and the optimum, on the routing of a real model.

python benchmarks/offload_policy.py MODEL [--text FILE]... [--routing FILE.npy]
"""

import argparse
import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoTokenizer

import qmoe_plugin as qmoe
from qmoe_kernels.offload.policy import DECAY_BITS, Policy
from qmoe_layers import QuantExperts

TOKENS = 256
"""Of each request."""
REQUESTS = 16
SHARES = (0.25, 0.5, 0.75)
CLIENTS = (1, 4)


def default_texts() -> list[str]:
    """A licence, a manual and a program."""
    licence = Path(__file__).resolve().parent.parent / "LICENSE"
    manual = topics["execmodel"] + topics["objects"] + topics["compound"]
    return [licence.read_text(), manual, inspect.getsource(argparse)]


@torch.inference_mode()
def record(path: str, texts: list[str]) -> np.ndarray:
    """[layers, requests, tokens, experts]: whether the token went to the expert. Texts take turns."""
    model, tokenizer = qmoe.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    runs = [torch.tensor(tokenizer.encode(text)).split(TOKENS)[:-1] for text in texts]
    requests = [run[turn] for turn in range(REQUESTS) for run in runs if turn < len(run)][:REQUESTS]
    seen: list[torch.Tensor] = []

    def note(layer: QuantExperts, arguments: tuple[torch.Tensor, ...]) -> None:
        seen.append(torch.zeros(TOKENS, layer.num_experts, dtype=torch.bool).scatter(1, arguments[1], True))

    for layer in model.modules():
        if isinstance(layer, QuantExperts):
            layer.register_forward_pre_hook(note)
    for ids in requests:
        model.base_model(ids[None])
    return torch.stack(seen).unflatten(0, (len(requests), -1)).transpose(0, 1).numpy()


def ours(steps: np.ndarray, slots: int, decay_bits: int = DECAY_BITS, admit_all: bool = False) -> int:
    policy, hits = Policy(steps.shape[1], slots, decay_bits), 0
    for wanted in steps:
        hits += (wanted & policy.held).sum()
        policy.step(wanted, admit_all and wanted.sum() <= slots)
    return hits


def _keeping_the_best(steps: np.ndarray, slots: int, merits: np.ndarray) -> int:
    held, hits = np.zeros(steps.shape[1], bool), 0
    for wanted, merit in zip(steps, merits, strict=True):
        hits += (wanted & held).sum()
        held |= wanted
        candidates = held.nonzero()[0]
        held[candidates[(-merit[candidates]).argsort(kind="stable")[slots:]]] = False
    return hits


def lru(steps: np.ndarray, slots: int) -> int:
    times = np.arange(1, len(steps) + 1)[:, None]
    return _keeping_the_best(steps, slots, np.maximum.accumulate(steps * times))


def lfu(steps: np.ndarray, slots: int) -> int:
    return _keeping_the_best(steps, slots, steps.cumsum(0))


def optimum(steps: np.ndarray, slots: int) -> int:
    """Belady's: it knows the future, and keeps what is needed soonest."""
    times = np.where(steps, np.arange(len(steps))[:, None], len(steps))
    soonest = np.minimum.accumulate(times[::-1])[::-1]
    return _keeping_the_best(steps, slots, -np.roll(soonest, -1, 0))


POLICIES: dict[str, Callable[[np.ndarray, int], int]] = {
    "qmoe": ours,
    "qmoe, admitting every miss that fits": partial(ours, admit_all=True),
    **{
        f"a decay of 1/{2**bits}": partial(ours, decay_bits=bits)
        for bits in (2, 3, 4, 5, 6)
        if bits != DECAY_BITS
    },
    "LFU": lfu,
    "LRU": lru,
    "optimum": optimum,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a quantized checkpoint")
    parser.add_argument("--text", type=Path, action="append", help="in place of the default texts")
    parser.add_argument("--routing", type=Path, help="keeps the recording, for the next run")
    options = parser.parse_args()
    if options.routing and options.routing.exists():
        routing = np.load(options.routing)
    else:
        routing = record(options.model, [path.read_text() for path in options.text or ()] or default_texts())
        if options.routing:
            np.save(options.routing, routing)
    layers, requests, _, experts = routing.shape
    cases = [(clients, share) for clients in CLIENTS for share in SHARES]
    print(f"{layers} layers of {experts} experts, {requests} requests of {TOKENS} tokens")
    print("| clients, share of the experts |", *(f"{clients}, {share:.0%} |" for clients, share in cases))
    for name, policy in POLICIES.items():
        rates = []
        for clients, share in cases:
            batches = routing[:, : requests // clients * clients].reshape(layers, clients, -1, experts).any(1)
            rates.append(sum(policy(steps, round(share * experts)) for steps in batches) / batches.sum())
        print(f"| {name} |", *(f"{rate:.1%} |" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
