"""How fast a model would decode under a budget for its experts."""

import os
import tempfile
from dataclasses import dataclass

import torch

from qmoe_kernels import QmoeError
from qmoe_kernels.cache_folder import cache_folder
from qmoe_kernels.offload.disk.files import make_direct, settle
from qmoe_kernels.offload.disk.reads import open_reads
from qmoe_kernels.offload.disk.shelf import aligned_bytes
from qmoe_plugin.checkpoint.contents import Contents
from qmoe_plugin.checkpoint.unused import is_unused
from qmoe_plugin.evaluate.footprint import footprint_of, serving_device
from qmoe_plugin.evaluate.room import KvCache, room_for_experts
from qmoe_plugin.evaluate.speed import decode_step, median_seconds
from qmoe_plugin.sizes import megabytes

_SKEW = 2.2
"""With slots for a share s of the experts, Granite misses `(1 - s) ** _SKEW` of them on real text."""

_READ_BYTES, _READS = 2 << 20, 16
_COPY_BYTES = 256 << 20


@dataclass(frozen=True)
class OffloadedSpeed:
    """For one client. `fetch_rate` is in bytes a second, and `hit_rate` assumes routing like Granite's."""

    budget: int
    expert_bytes: int
    store: str
    fetch_rate: float
    hit_rate: float
    tokens_per_second: float
    tokens_per_second_if_routed_evenly: float


def offloaded_speed(model: Contents, budget: int | None) -> OffloadedSpeed | None:
    """By default, with the budget that this machine has room for. None if nothing would be offloaded."""
    asked = budget is not None
    layers = [
        [weight.nbytes for part in experts.projections for weight in part.weights]
        for name, experts in model.experts.items()
        if not is_unused(name, model.config)
    ]
    device, total = serving_device(), sum(map(sum, layers))
    if not total or (step := decode_step(model)) is None:
        return None
    on_gpu = device.type == "cuda"
    least = max(map(sum, layers)) if on_gpu else 3 * max(map(max, layers))
    if budget is None:
        rest = sum(weight.nbytes for weight in model.weights.values())
        budget = room_for_experts(device, rest, KvCache.of(footprint_of(model).kv_bytes_per_token)).budget
    elif budget < least:
        raise QmoeError(
            f"a budget of {megabytes(budget)} is too small: a step needs about {megabytes(least)}"
        )
    if not least <= budget < total:
        return None
    transit = least * (1 + (budget >= 4 * least)) if on_gpu else min(8 * least, budget // 2)
    try:
        share, rate = (budget - transit) / total, bus_rate(device) if on_gpu else disk_rate()
    except OSError as error:
        if asked:
            raise QmoeError(f"experts cannot be kept in {cache_folder()}: {error}") from None
        return None
    misses = (1 - share) ** _SKEW, 1 - share
    speeds = (round(step.tokens_per_second(missed, rate), 2) for missed in misses)
    store = "host memory" if on_gpu else "disk"
    return OffloadedSpeed(budget, total, store, round(rate), round(1 - misses[0], 3), *speeds)


def bus_rate(device: torch.device) -> float:
    """Of one large copy from pinned memory to a GPU."""
    source = torch.ones(_COPY_BYTES, dtype=torch.uint8, device="cpu").pin_memory()
    target = source.to(device)
    return _COPY_BYTES / median_seconds(lambda: target.copy_(source))


def disk_rate() -> float:
    """Of direct reads where the cache folder is, from a small file that has no name."""
    folder = cache_folder().absolute()
    memory = aligned_bytes(_READS * _READ_BYTES)
    with tempfile.TemporaryFile(dir=next(x for x in (folder, *folder.parents) if x.exists())) as file:
        file.write(os.urandom(_READ_BYTES) * _READS)
        settle(file)
        reads = open_reads(make_direct(file.fileno()), memory)

        def read_all() -> None:
            for start in range(0, memory.nbytes, _READ_BYTES):
                reads.start(file.fileno(), start, _READ_BYTES, memory.data_ptr() + start)
            done = 0
            while done < _READS:
                done += len(reads.finished(True))

        return memory.nbytes / median_seconds(read_all, 5)
