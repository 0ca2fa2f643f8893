"""A bank of experts in pinned host memory, and its slots on the device."""

import itertools
import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from qmoe_kernels.cpu import pages
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.offload.shelf import Shelf, Traffic
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.triton.passes.caching import PIECE, Places, Tables

ALIGNMENT = 256
"""Of each stack, as for a tensor of its own."""

_PORTABLE_AND_MAPPED = 3


def host_bytes(size: int) -> Tensor:
    """Whole pages that nothing else shares, so that they can be pinned."""
    size += -size % mmap.PAGESIZE
    memory = pages.allocate(size + mmap.PAGESIZE)
    return memory[-memory.data_ptr() % mmap.PAGESIZE :][:size]


_left_pinned: list[Tensor] = []


def _unpin(memory: Tensor, device: torch.device) -> None:
    if (
        torch.cuda.is_current_stream_capturing()
    ):  # The collector may run at any time, and a capture cannot wait.
        _left_pinned.append(memory)
    else:
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def _pin(memory: Tensor, device: torch.device, owner: object) -> Callable[[], object]:
    """Let kernels read it while `owner` lives, or until the result is called.

    torch's own pinned memory is rounded up to a power of two, which could nearly double the store.
    """
    if device.type != "cuda":
        return lambda: None
    with torch.cuda.device(device):
        status = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE_AND_MAPPED)
    if int(status):
        raise QmoeError(f"the driver would not pin {memory.nbytes:,} more bytes for experts: {status}")
    unpin = weakref.finalize(owner, _unpin, memory, device)
    unpin.atexit = False
    return unpin


class PinnedShelf(Shelf):
    """For the experts of `specs`, whose tensors are like those of `weights`.

    Attributes:
        stored: each part's tensors, in host memory.
        in_slots, in_transit: the same on the device. The first have a row for each slot.
    """

    backend = "offload.pinned"
    cache: Any

    def __init__(
        self, specs: Sequence[WeightSpec], layer_experts: int, weights: Sequence[PackedWeight]
    ) -> None:
        super().__init__(specs, layer_experts)
        self._device = weights[0].device
        self._fields = [[(x.dtype, x.shape[1:]) for x in weight.tensors] for weight in weights]
        self._sizes = [dtype.itemsize * math.prod(shape) for part in self._fields for dtype, shape in part]
        self.expert_bytes, self.pieces = sum(self._sizes), sum(-(-size // PIECE) for size in self._sizes)
        self.padding = ALIGNMENT * len(self._sizes)
        size = self.bytes_for(self.experts)
        self._host = host_bytes(size + ALIGNMENT)
        self.stored, self._shown = (
            self._stacks(self._host, self.experts),
            self._host[size:][:32].view(torch.int64),
        )
        self._shown.zero_()

    def _starts(self, count: int) -> list[int]:
        sizes = (count * size + -count * size % ALIGNMENT for size in self._sizes)
        return list(itertools.accumulate(sizes, initial=0))

    def bytes_for(self, count: int) -> int:
        return self._starts(count)[-1]

    def _stacks(self, memory: Tensor, count: int) -> list[list[Tensor]]:
        runs = (
            memory[start:][: count * size]
            for start, size in zip(self._starts(count), self._sizes, strict=False)
        )
        return [
            [next(runs).view(dtype).view(count, *shape) for dtype, shape in part] for part in self._fields
        ]

    def open(self, number: int, transit: Tensor, present: Tensor) -> None:
        """Take the slots. `number` tells this bank from the others that use `transit`."""
        self.unpin = _pin(self._host, self._device, self)
        slots = transit.new_zeros(max(self.bytes_for(self.slots), ALIGNMENT))
        self.number = number
        self.in_slots, self.in_transit = self._stacks(slots, self.slots), self._stacks(transit, self.experts)
        state, moves = present.new_empty(3, self.experts), present.new_zeros(1 + 3 * self.experts)
        self.tables = Tables(state, moves, present.new_zeros(4, dtype=torch.int64), self._shown, present)
        self.places = Places(
            self._host, slots, transit, present.new_empty(len(self._sizes), 4, dtype=torch.int64)
        )
        self.empty()

    @torch.inference_mode()
    def empty(self) -> None:
        """Write every table on the device anew, since an engine that sleeps may have discarded them."""
        whole, own = (
            [start // 16 for start in self._starts(count)[:-1]] for count in (self.experts, self.slots)
        )
        self.places.fields.copy_(torch.tensor([self._sizes, whole, own, whole], device="cpu").T)
        self.tables.state[0], self.tables.state[1:] = 0, -1
        self.tables.present.fill_(-1)
        self.tables.counts.copy_(self._shown)

    @property
    def traffic(self) -> Traffic:
        hits, misses, moved, _ = self._shown.tolist()
        return Traffic(hits, misses, moved * self.expert_bytes)

    def read(self, part: int, experts: range) -> list[Tensor]:
        return [x[experts.start : experts.stop].to(self._device, copy=True) for x in self.stored[part]]

    @torch.inference_mode()
    def take_over(self, new: Self) -> None:
        self.cache.finish()
        for old, values in zip(itertools.chain(*self.stored), itertools.chain(*new.stored), strict=True):
            old.copy_(values)
        self.empty()
