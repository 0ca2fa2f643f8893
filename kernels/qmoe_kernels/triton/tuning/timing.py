"""How long a call keeps its device busy."""

import time
from collections.abc import Callable
from statistics import median

import torch

from qmoe_kernels.compat import idle_gpu

_ROUNDS = 9
_HEAD_START_CYCLES = 2_000_000


def device_seconds(call: Callable[[], object], device: torch.device) -> float:
    """On a GPU, as in a captured graph whose weights come from memory.

    The device idles until the host has queued the whole call, and reads twice its cache just before.
    """
    if device.type != "cuda":
        begun = time.perf_counter()
        call()
        return time.perf_counter() - begun
    with torch.cuda.device(device):
        other = torch.empty(2 * torch.cuda.get_device_properties(device).L2_cache_size // 4, device=device)
        rounds = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_ROUNDS)]
        for start, stop in rounds:
            idle_gpu(_HEAD_START_CYCLES)
            other.sum()
            start.record()
            call()
            stop.record()
        torch.cuda.synchronize()
    return median(start.elapsed_time(stop) for start, stop in rounds) / 1000
