"""Which kernels a layer runs for each range of tokens: the rule's, unless tuning has chosen others."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any

import torch

from qmoe_kernels.packed import WeightSpec
from qmoe_kernels.protocol.options import is_batch_invariant
from qmoe_kernels.triton.launching.launch import setting
from qmoe_kernels.triton.launching.target import Target

RANGES = tuple(2**power for power in range(15))
"""The most tokens of each range. The last also takes all larger batches."""

Choice = Hashable
"""A tiling of qmoe's kernels, or the name of a vendor's. Its `str` tells it from the others."""

_tried: ContextVar[Choice] = ContextVar("tried", default=None)


def trying(choice: Choice) -> contextlib.AbstractContextManager[Choice]:
    """Run every layer with that choice, which is for batches up to the end of its range."""
    return setting(_tried, choice)


class Problem(ABC):
    """A kind of layer on a device. `name` says all that its choice of kernels depends on, tokens apart."""

    def __init__(self, name: str, specs: list[WeightSpec], device: torch.device, target: Target) -> None:
        self.name, self.specs, self.device, self.target = name, specs, device, target
        self.title = " and ".join(f"{spec.scheme} {list(spec.shape)}" for spec in specs)
        self.chosen: dict[int, Choice] = {}
        self._invariant: Choice = None

    @abstractmethod
    def candidates(self, tokens: int) -> list[Choice]:
        """For the range that ends at `tokens`, the rule's first."""

    @abstractmethod
    def invariant(self) -> Choice:
        """The choice that gives a token the same bits in every batch."""

    @abstractmethod
    def crowd(self, choice: Any) -> int:
        """A batch with which that choice fills the device several times, as a race may need to show."""

    def choose(self, tokens: int) -> Any:
        if (tried := _tried.get()) is not None:
            return tried
        if is_batch_invariant():
            self._invariant = self._invariant or self.invariant()
            return self._invariant
        end = min(1 << (tokens - 1).bit_length(), RANGES[-1])
        if end not in self.chosen:
            self.chosen[end] = self.candidates(end)[0]
        return self.chosen[end]
