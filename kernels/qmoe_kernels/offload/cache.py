"""What the two pairs of tiers have in common: the shelves of a model, and how they share a budget."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.offload.shelf import BankSource, Shelf, Small, Traffic
from qmoe_kernels.packed import PackedWeight

Banks = Callable[[], Iterable[BankSource]]
"""Reads a layer from its checkpoint."""


class Kind(NamedTuple):
    """A layer has that many `experts` like `sample`, which are the packed weights of one."""

    sample: Sequence[PackedWeight]
    experts: int

    @property
    def expert_bytes(self) -> int:
        return sum(tensor.nbytes for weight in self.sample for tensor in weight.tensors)


def bytes_of(layer: Sequence[Kind]) -> int:
    return sum(kind.experts * kind.expert_bytes for kind in layer)


class ExpertCache(ABC):
    """Takes at most `budget` bytes of a device. `store` each layer, in the order they run, then `open` it.

    Each bank has slots of its own. A miss that gets none passes through a *transit* area, which all share.
    """

    tiers: tuple[str, str]
    """The names of the fast memory and of the store."""

    def __init__(self, device: torch.device, budget: int) -> None:
        self.device, self.budget, self.nbytes = device, budget, 0
        self.lock = threading.RLock()
        self._layers: dict[str, list[Any]] = {}
        self._uncounted = Traffic()

    @staticmethod
    @abstractmethod
    def least_budget(layers: Sequence[Sequence[Kind]]) -> int:
        """One with which every step works."""

    @abstractmethod
    def _put(self, name: str, banks: Banks) -> Sequence[tuple[Shelf, Small]]: ...

    @abstractmethod
    def open(self) -> None:
        """Take the fast memory, and set `nbytes`."""

    @property
    def shelves(self) -> list[Any]:
        return [shelf for layer in self._layers.values() for shelf in layer]

    @property
    def traffic(self) -> Traffic:
        """It does not wait for the device."""
        return Traffic(*map(sum, zip(*(shelf.traffic for shelf in self.shelves), strict=True))).since(
            self._uncounted
        )

    def count_from_now(self) -> None:
        self._uncounted = Traffic()
        self._uncounted = self.traffic

    def store(self, name: str, banks: Banks) -> list[tuple[list[PackedWeight], Small]]:
        """Each bank's weights and notes. A layer that is stored again replaces the earlier values."""
        made = self._put(name, banks)
        shelves = [shelf for shelf, _ in made]
        running = self._layers.setdefault(name, shelves)
        if running is not shelves:
            if [shelf.specs for shelf in running] != [shelf.specs for shelf in shelves]:
                raise QmoeError("the new weights have another format than the running ones; restart instead")
            with self.lock:
                for old, new in zip(running, shelves, strict=True):
                    old.take_over(new)
        return [
            (shelf.weights(small, self.device), small)
            for shelf, (_, small) in zip(running, made, strict=True)
        ]

    def _share_out(self, room: int) -> int:
        """Give each shelf slots for the same share of its experts. Returns the bytes that they take."""
        if room < 0:
            raise QmoeError(f"these experts need a budget of at least {self.budget - room:,} bytes")
        shelves, taken = self.shelves, 0
        total = sum(shelf.experts * shelf.expert_bytes for shelf in shelves)
        for shelf in shelves:
            shelf.slots = min(shelf.experts * room // total, shelf.experts)
            taken += shelf.slots * shelf.expert_bytes
        for shelf in shelves:
            if shelf.slots < shelf.experts and taken + shelf.expert_bytes <= room:
                shelf.slots, taken = shelf.slots + 1, taken + shelf.expert_bytes
        return taken

    def __reduce__(self) -> NoReturn:
        raise QmoeError("a cache of experts cannot be copied or pickled")
