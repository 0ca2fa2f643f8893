"""Guessing a layer's experts one layer early, so that the disk has work while attention runs.

The residual stream changes little in a layer, so a router ranks much the same experts first for the input of
the layer before. A guess changes only what is read when, never a result.
"""

import numpy as np
from torch import Tensor

from qmoe_kernels.packed import pack
from qmoe_kernels.quantizers import quantize

_RANKS = 16
_TRUSTED, _MEMORY = 0.6, 32
"""A rank is followed while that share of about its last so many guesses were right."""


class Foresight:
    """For the experts of one bank, whose rows of the `router` are given."""

    def __init__(self, router: Tensor) -> None:
        self.router = pack(quantize(router, "int8-g64"), "cpu")
        self._trust = [_TRUSTED] * _RANKS
        self._open: list[tuple[int, int]] = []

    def guess(self, logits: np.ndarray, top_k: int, held: np.ndarray) -> list[int]:
        """The likely misses, likeliest first."""
        ranked = enumerate((-logits).argsort()[: min(top_k, _RANKS)].tolist())
        self._open = [(rank, expert) for rank, expert in ranked if not held.item(expert)]
        return [expert for rank, expert in self._open if self._trust[rank] >= _TRUSTED]

    def learn(self, wanted: np.ndarray) -> None:
        """From the step that the last guess was for."""
        for rank, expert in self._open:
            self._trust[rank] += (wanted.item(expert) - self._trust[rank]) / _MEMORY
        self._open = []
