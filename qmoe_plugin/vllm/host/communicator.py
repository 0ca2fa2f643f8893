"""Collectives through shared memory, and the uneven ones that vLLM's CPU communicator lacks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from qmoe_kernels.cpu.shared_ranks import SharedRanks
from qmoe_kernels.tensor import FLOAT_DTYPES


class HostCommunicator(CpuCommunicator):
    """Tensor-parallel ranks meet twice in each layer, and gloo's sockets would take longer than the layer."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.shared = SharedRanks.join(self.cpu_group) if self.unique_name.startswith("tp") else None

    def all_reduce(self, input_: Tensor) -> Tensor:
        if self.shared is None or input_.dtype not in FLOAT_DTYPES:
            return super().all_reduce(input_)
        return self.shared.all_reduce(input_)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        if self.shared is None:
            return super().all_gather(input_, dim)
        dim %= input_.ndim
        return self.shared.all_gather(input_).movedim(0, dim).flatten(dim, dim + 1)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        """Concatenates every rank's tensor, where rank `r` holds `sizes[r]` along `dim`."""
        if isinstance(input_, Tensor):
            return self._gather(input_, dim, sizes)
        return [self._gather(tensor, dim, sizes) for tensor in input_]

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
        """Sums over ranks, and leaves rank `r` its `sizes[r]` along `dim`."""
        sizes = sizes or [input_.shape[dim] // self.world_size] * self.world_size
        mine = sizes[self.rank_in_group]
        parts = self._exchange(input_.movedim(dim, 0), sizes, [mine] * self.world_size)
        return parts.unflatten(0, (self.world_size, mine)).sum(0).movedim(0, dim).contiguous()

    def _gather(self, tensor: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        rows = tensor.movedim(dim, 0)
        even = [len(rows)] * self.world_size
        copies = rows.expand(self.world_size, *rows.shape).flatten(0, 1)
        return self._exchange(copies, even, sizes or even).movedim(0, dim)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        output = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group=self.device_group)
        return output


@contextmanager
def idle_pollers() -> Iterator[None]:
    """For groups of one rank. Each has a thread that would interrupt the kernels 100 times a second."""
    tasks = Path("/proc/self/task")
    before = set(tasks.iterdir())
    yield
    for task in set(tasks.iterdir()) - before:
        with suppress(OSError):
            if (task / "comm").read_text().strip() == "gloo_tcp_loop":
                os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
