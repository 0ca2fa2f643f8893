"""Placing threads and weights on a machine with several NUMA nodes."""

import os
from pathlib import Path

from torch import Tensor

from qmoe_kernels.cpu.library import function

_NODES = Path("/sys/devices/system/node")
_MOST_NODES = 63

_interleave = function("qmoe_interleave", "pii")


def nodes() -> dict[int, set[int]]:
    """The CPUs that this process may use, by their node."""
    found, allowed = {}, os.sched_getaffinity(0)
    for path in _NODES.glob("node*/cpulist"):
        runs = (run.partition("-") for run in path.read_text().strip().split(",") if run)
        cpus = {cpu for first, _, last in runs for cpu in range(int(first), int(last or first) + 1)}
        found[int(path.parent.name.removeprefix("node"))] = cpus & allowed
    return {node: cpus for node, cpus in sorted(found.items()) if cpus}


def bind_rank(rank: int, ranks: int) -> int | None:
    """If the machine's ranks divide evenly among like nodes, keep this one to its node, and say which.

    Threads that start later stay there too, and so does the memory that they first write.
    """
    found = nodes()
    if len(found) < 2 or ranks % len(found) or len({len(cpus) for cpus in found.values()}) > 1:
        return None
    node = list(found)[rank * len(found) // ranks]
    os.sched_setaffinity(0, found[node])
    return node


def spread(memory: Tensor) -> None:
    """Deal out untouched pages among this process's nodes, so that threads read from all of their memory.

    A policy that the process was started with, as by `numactl`, is left alone.
    """
    if len(found := nodes()) > 1 and max(found) < _MOST_NODES:
        _interleave(memory.data_ptr(), memory.nbytes, sum(1 << node for node in found))
