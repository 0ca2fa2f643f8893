"""A screened output head beside the whole one, on a real model's hidden states.

    python benchmarks/screen.py [MODEL ...]

Every draw is also held against that from the whole head.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from qmoe_kernels import PackedWeight, matmul, pack, quantize
from qmoe_kernels.cpu.host_ops import sample
from qmoe_kernels.cpu.screen import Screen

MODELS = ("ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
KEEPS = {"greedy": 1, "temperature 1": 0, "top-k 20": 20}
TOKENS = 256
LAYERS = torch.ones(32 << 20)
"""Read before each call, as a model's layers would be, so that the head is not in the cache."""


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    LAYERS.sum()
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def time_ratio(head: PackedWeight, screen: Screen, scale: float, states: Tensor, keep: int) -> float:
    ours = whole = 0.0
    for position, x in zip(torch.arange(len(states))[:, None], states[:, None], strict=True):
        screened = screen.of(head, torch.tensor([keep]), torch.ones(1), position, position)
        (some, _), seconds = timed(partial(screened, x))
        every, whole_seconds = timed(partial(matmul, x, head, coarse=True))
        ours, whole, every = ours + seconds, whole + whole_seconds, every * scale
        drawn = [sample(logits, torch.tensor([keep > 0]), position, position) for logits in (some, every)]
        if drawn[0] != drawn[1] or not torch.equal(some.topk(keep).values, every.topk(keep).values):
            sys.exit(f"The screen changed the draw at position {position}.")
    return ours / whole


@torch.no_grad()
def main(names: list[str]) -> None:
    print(f"| | {' | '.join(KEEPS)} |\n|---|--:|--:|--:|")
    for name in names:
        model = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")
        ids = AutoTokenizer.from_pretrained(name).encode(topics["objects"])[:TOKENS]  # from Python's manual
        states = model.base_model(torch.tensor([ids])).last_hidden_state[0]
        scale = 1 / getattr(model.config, "logits_scaling", 1)
        for scheme in ("float", "int8-g64"):
            head = pack(quantize(model.lm_head.weight, scheme))
            screen = Screen(head, head.shape[0], scale)
            ratios = (f"{time_ratio(head, screen, scale, states, keep):.2f}" for keep in KEEPS.values())
            print(f"| {name}, {scheme} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODELS))
