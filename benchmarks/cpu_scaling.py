"""How a 4-bit MoE layer's time grows with threads and tokens, and its memory with tokens. Linux only.

python benchmarks/cpu_scaling.py granite qwen3-30b gpt-oss
"""

import ctypes
import re
import sys
from pathlib import Path
from statistics import median

import torch

from qmoe_kernels import get_scheme
from qmoe_plugin.bench.contenders import ours
from qmoe_plugin.bench.layer import Call, Layer, Routing
from qmoe_plugin.bench.machine import Cpu
from qmoe_plugin.bench.shapes import get_shape

ROUNDS = 7


def peak_mebibytes(call: Call) -> float:
    def high_water() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = high_water()
    call()
    return high_water() - before


def main(*shapes: str) -> None:
    machine = Cpu()
    for name in shapes:
        layer = Layer.random(get_shape(name), machine.device)
        ready = ours(layer, get_scheme("int4-g64")).load()
        for routing in Routing:
            few, many = (ready(layer.batch(tokens, routing)) for tokens in (50, 500))
            rounds = []
            for _ in range(ROUNDS):
                torch.set_num_threads(1)
                (alone,) = machine.time([many])
                torch.set_num_threads(2)
                together, short = machine.time([many, few])
                rounds.append((alone / together, together / short))
            threads, tokens = map(median, zip(*rounds, strict=True))
            print(
                f"{name}, {routing} routing: two threads are {threads:.2f} times one; 500 tokens take "
                f"{tokens:.1f} times as long as 50, and {peak_mebibytes(many):.1f} MiB "
                f"against {peak_mebibytes(few):.1f}"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
