"""Which experts of a bank stay in fast memory: those used most often of late.

The host runs this as it is. The GPU runs the same arithmetic in a kernel, and is checked against it.
"""

import numpy as np

DECAY_BITS = 5
"""With each step, a score loses one part in `2**DECAY_BITS`."""

USE = 1 << 16
"""What a step adds to the score of each expert that it needs."""

PROTECTED = 1 << 30
"""Above any rank."""


class Policy:
    """`held` marks the experts that have one of the `slots`."""

    def __init__(self, experts: int, slots: int, decay_bits: int = DECAY_BITS) -> None:
        self.slots, self._decay_bits = slots, decay_bits
        self.scores, self.held = np.zeros(experts, np.int32), np.zeros(experts, bool)

    def step(self, wanted: np.ndarray, admit_all: bool = False) -> np.ndarray:
        """Take note of the experts that a step needs, and return those that lose their slots.

        No hit does. A miss gets a slot only if it outranks the holder, or with `admit_all`, for which there
        must be enough. Of equals, the newcomer goes first, and then the lower number.
        """
        self.scores += wanted * np.int32(USE) - (self.scores >> self._decay_bits)
        before, self.held = self.held, self.held | wanted
        candidates = self.held.nonzero()[0]
        if (excess := len(candidates) - self.slots) <= 0:
            return candidates[:0]
        ranks = 2 * self.scores + before + PROTECTED * (wanted if admit_all else wanted & before)
        dropped = candidates[ranks[candidates].argsort(kind="stable")[:excess]]
        self.held[dropped] = False
        return dropped[before[dropped]]
