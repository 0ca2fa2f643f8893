"""How much of this machine's free memory a model's experts can have."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from qmoe_plugin.evaluate.footprint import ENGINE_BYTES, LEAST_TOKENS, memory_of
from qmoe_plugin.loading.offload import Room

AMPLE_TOKENS = 16384
"""A budget that qmoe chooses leaves the KV cache room for this many, or for the longest sequence."""

_CONTEXT_BYTES = 500_000_000
"""What the driver takes of a GPU for a process."""


class KvCache(NamedTuple):
    """In bytes: what it must have, and what it should."""

    least: int
    ample: int

    @classmethod
    def of(cls, token_bytes: int | None, longest: int = 0) -> "KvCache":
        return cls(
            min(LEAST_TOKENS, longest or LEAST_TOKENS) * (token_bytes or 0),
            max(AMPLE_TOKENS, longest * 9 // 8) * (token_bytes or 0),
        )


def free_host_memory(ranks: int = 1) -> int:
    """For each of that many processes, some of which may have loaded already. Swap counts."""
    sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/meminfo").read_text()))
    total, available, swap = (
        1024 * int(sizes.get(name, 0)) for name in ("MemTotal", "MemAvailable", "SwapFree")
    )
    limit = memory_of(torch.device("cpu"))
    whole = total + swap if limit >= total else limit
    return min((available or total) + swap, (whole - min(ENGINE_BYTES // 2, whole // 8)) // ranks)


def free_gpu_memory(device: torch.device, share: float) -> int:
    """For a process that may take that `share` of the whole."""
    (free, total), used = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    allowed = int(share * total)
    return min(free + torch.cuda.memory_reserved(device), allowed - min(_CONTEXT_BYTES, allowed // 4)) - used


def room_for_experts(
    device: torch.device, rest: int, kv: KvCache, share: float = 1.0, ranks: int = 1
) -> Room:
    """The `rest` of the weights are yet to be loaded, and the machine runs that many `ranks`."""
    host = free_host_memory(ranks)
    if device.type != "cuda":
        return Room(host - rest, (host - rest - kv.least) * 2 // 3, host)
    if getattr(torch.cuda.get_device_properties(device), "is_integrated", False):
        return Room(sys.maxsize, sys.maxsize, host)  # Its memory is the host's, so offloading gains nothing.
    left = free_gpu_memory(device, share) - rest
    budget = left - ENGINE_BYTES - min(kv.ample, max(left // 2, kv.least))
    return Room(left - min(ENGINE_BYTES // 2, left // 4) - kv.least, budget, host * 9 // 10)
