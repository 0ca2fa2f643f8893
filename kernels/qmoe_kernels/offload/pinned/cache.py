"""Slots on a GPU, in front of pinned host memory.

A step that cannot need more experts than its bank has slots runs in those. A larger one is gathered in a
transit area. With two of those, a prompt's next bank arrives on a second stream while this one computes.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from qmoe_kernels.offload import policy
from qmoe_kernels.offload.cache import Banks, ExpertCache, Kind, bytes_of
from qmoe_kernels.offload.pinned.shelf import ALIGNMENT, PinnedShelf
from qmoe_kernels.offload.shelf import BankSource, Small, put_away
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.triton.launching.launch import target_of
from qmoe_kernels.triton.launching.target import Parameters
from qmoe_kernels.triton.passes import caching

_BANKS_FOR_TWO_TRANSITS = 4
"""With a smaller budget, a second transit area would leave too little for slots."""

_BLOCKS_AHEAD = 32
"""They keep half a megabyte in flight, which fills the bus and leaves the processors to the other stream."""

_MOST_FIELDS = 16


@dataclass(frozen=True)
class _Policy(Parameters):
    use: int = policy.USE
    decay_bits: int = policy.DECAY_BITS
    protected: int = policy.PROTECTED


_POLICY = _Policy()


class PinnedCache(ExpertCache):
    """Without a GPU it runs in Triton's interpreter, where nothing is pinned and there is one stream."""

    tiers = "GPU memory", "pinned host memory"

    @staticmethod
    def least_budget(layers: Sequence[Sequence[Kind]]) -> int:
        """One layer. A bank may be padded otherwise than its sample."""
        return max(map(bytes_of, layers)) * 33 // 32 + (len(layers) + 1) * _MOST_FIELDS * ALIGNMENT

    def _put(self, name: str, banks: Banks) -> list[tuple[PinnedShelf, Small]]:
        return [_shelve(bank) for bank in banks()]

    def open(self) -> None:
        shelves, on_gpu = self.shelves, self.device.type == "cuda"
        size = max(shelf.bytes_for(shelf.experts) for shelf in shelves)
        self._transits = 1 + (self.budget >= _BANKS_FOR_TWO_TRANSITS * size)
        fixed = self._transits * size + sum(shelf.padding for shelf in shelves)
        self.nbytes = fixed + self._share_out(self.budget - fixed)
        most, areas = max(shelf.experts for shelf in shelves), []
        for _ in range(self._transits):
            memory = torch.zeros(size, dtype=torch.uint8, device=self.device)
            areas.append((memory, memory.new_zeros(1 + most, dtype=torch.int32)))
        for number, shelf in enumerate(shelves):
            shelf.cache = self
            shelf.open(number, *areas[number % len(areas)])
        self._next = dict(itertools.pairwise(shelves))
        self._second = torch.cuda.Stream(self.device) if on_gpu else None
        self._unjoined: torch.cuda.Stream | None = None
        self._last: torch.cuda.Stream | None = None

    def finish(self) -> None:
        """Wait until nothing moves."""
        if self._second is not None:
            torch.cuda.synchronize(self.device)

    def close(self) -> None:
        """Unpin the store now, and not whenever it is collected. The cache cannot be used again."""
        for shelf in self.shelves:
            shelf.unpin()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Around each op. It follows the last one, and what that sent ahead, whatever their streams."""
        with self.lock:
            if self._second is None:
                yield
                return
            stream, capturing = (
                torch.cuda.current_stream(self.device),
                torch.cuda.is_current_stream_capturing(),
            )
            # A capture may wait for nothing outside it, and begins with the device idle.
            for other in () if capturing else (self._last, self._unjoined):
                if other is not None and other != stream:
                    stream.wait_stream(other)
            self._last, self._unjoined = None if capturing else stream, None
            try:
                yield
            finally:
                # A graph may end after any layer, and must have joined every stream by then.
                if capturing and self._unjoined is not None:
                    stream.wait_stream(self._unjoined)
                    self._unjoined = None

    def bring(self, shelf: PinnedShelf, ids: Tensor, flags: int, blocks: int = 0) -> Tensor:
        """Start to move the experts in `ids` to their slots or to transit, as for `caching.plan`."""
        renumbered = caching.plan(ids, shelf.tables, shelf.slots, shelf.number, flags, _POLICY)
        most = shelf.experts if flags & caching.EVERY_EXPERT else min(ids.numel(), shelf.experts)
        # Hits move within the device, which takes more blocks to keep busy than the bus does.
        blocks = blocks or target_of(self.device).processors * (1 if flags & caching.IN_PLACE else 4)
        caching.move(shelf.places, shelf.tables.moves, max(min(blocks, most * shelf.pieces), 1))
        return renumbered

    def send_ahead(self, shelf: PinnedShelf) -> None:
        """Gather all of the bank after this one. That is only a hint: its own plan finds what has come."""
        if self._transits == 1 or (following := self._next.get(shelf)) is None:
            return
        arguments = following, following.tables.moves, caching.EVERY_EXPERT, _BLOCKS_AHEAD
        if self._second is None:
            self.bring(*arguments)
            return
        self._second.wait_stream(torch.cuda.current_stream(self.device))
        self._unjoined = self._second
        with torch.cuda.stream(self._second):
            self.bring(*arguments)


def _shelve(bank: BankSource) -> tuple[PinnedShelf, Small]:
    made: list[PinnedShelf] = []

    def put(specs: list[WeightSpec], first: int, weights: Sequence[PackedWeight]) -> Small:
        if not made:
            made.append(PinnedShelf(specs, bank.layer_experts, weights))
        for stacks, weight in zip(made[0].stored, weights, strict=True):
            for stack, tensor in zip(stacks, weight.tensors, strict=True):
                stack[first : first + len(tensor)] = tensor
        return {}

    _, small = put_away(bank, put)
    return made[0], small
