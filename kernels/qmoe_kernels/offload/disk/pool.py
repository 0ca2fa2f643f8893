"""The RAM of a cache: buffers, each the size of some matrix, and the reads that fill them.

A matrix is read into any free buffer. It keeps that if its expert has a slot, and otherwise gives it back
after use, so nothing is ever copied.
"""

import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from qmoe_kernels.offload.disk.reads import DEPTH, Reads, open_reads
from qmoe_kernels.offload.disk.shelf import DiskShelf, aligned_bytes

Matrix = tuple[DiskShelf, int, int]
"""A shelf, a part and an expert."""

_UNWANTED = -1
"""In place of the expert of a read that was guessed wrongly."""


class Pool:
    """Has a buffer for each part of each slot, and `transit` more of each size."""

    def __init__(self, shelves: Sequence[DiskShelf], transit: int) -> None:
        self._shelves, self._transit = shelves, transit
        counts = Counter({size: transit for shelf in shelves for size in shelf.sizes})
        for shelf in shelves:
            for size in shelf.sizes:
                counts[size] += shelf.slots
        self.memory = aligned_bytes(sum(size * count for size, count in counts.items()))
        self.memory.zero_()  # So that whatever sizes itself by the free memory sees that this is taken.
        start, self._buffers = self.memory.data_ptr(), {}
        for size, count in counts.items():
            self._buffers[size] = range(start, start := start + size * count, size)
        self._reads: Reads | None = None
        self._process, self._ahead, self._held_back = 0, 2, False

    def stop(self) -> None:
        """From any state: end all reads. The next step finds out anew which buffers are free."""
        if self._reads is not None and self._process == os.getpid():
            self._reads.close()
        self._reads, self._process = None, 0

    def _start(self) -> None:
        taken = set()
        for shelf in self._shelves:
            shelf.addresses[:, ~shelf.policy.held] = 0
            taken.update(shelf.addresses.ravel().tolist())
        self._free = {
            size: [x for x in reversed(every) if x not in taken] for size, every in self._buffers.items()
        }
        self._pending: dict[int, Matrix] = {}
        self._guessed: list[Matrix] = []
        self._reads = open_reads(all(shelf.file.direct for shelf in self._shelves), self.memory)
        self._process = os.getpid()

    def matrix(self, shelf: DiskShelf, part: int, expert: int) -> list[Tensor]:
        """The tensors of one expert of the current wave, as a stack."""
        start = shelf.addresses.item(part, expert) - self.memory.data_ptr()
        row = self.memory[None, start : start + shelf.sizes[part]]
        return shelf.tensors(part, range(expert, expert + 1), row)

    def waves(
        self, shelf: DiskShelf, wanted: np.ndarray, parts: Sequence[int], guesses: Sequence[int] = ()
    ) -> Iterator[list[int]]:
        """For each part in turn, the wanted experts, as they arrive. Each wave stays in RAM until the next.

        Hits come first, but the last part comes in order. A step begins with part 0. As its last reads end,
        those of the first few `guesses` begin, which are experts of the following shelf.
        """
        if self._process != os.getpid():  # A fork inherits no reads.
            self._start()
        experts, at = wanted.nonzero()[0].tolist(), shelf.addresses.item
        self._drop_guesses(shelf, wanted, parts)
        if parts[0] == 0:
            self._learn(shelf, wanted)
        held, coming = shelf.policy.held.item, set(self._pending.values())
        needed = ((shelf, part, expert) for part in parts for expert in experts if not at(part, expert))
        missing = deque(matrix for matrix in needed if matrix not in coming)
        for part in parts:
            due = deque(experts if part == parts[-1] else sorted(experts, key=lambda x: not at(part, x)))
            while due:
                wait = False
                while not wait or not at(part, due[0]):
                    self._advance(missing, wait)
                    if guesses and not missing and len(self._pending) < 2:
                        self._read_ahead(shelf.following, guesses)
                        guesses = ()
                    wait = True
                # While reads wait for buffers, a wave takes only half of them, so that the disk stays busy.
                wave, passing = [], max(self._transit // 2, 1) if missing else len(due)
                while due and passing and at(part, due[0]):
                    wave.append(due.popleft())
                    passing -= not held(wave[-1])
                yield wave
                for expert in wave:
                    if not held(expert):
                        self._release(shelf, part, expert)

    def _learn(self, shelf: DiskShelf, wanted: np.ndarray) -> None:
        hits = int(np.count_nonzero(shelf.addresses[0][wanted & shelf.policy.held]))
        shelf.hits, shelf.misses = shelf.hits + hits, shelf.misses + int(np.count_nonzero(wanted)) - hits
        for expert in shelf.policy.step(wanted).tolist():
            for part in range(len(shelf.sizes)):
                self._release(shelf, part, expert)

    def _read_ahead(self, shelf: DiskShelf, experts: Sequence[int]) -> None:
        """They leave a buffer of each size to whatever the next step needs first."""
        parts = range(len(shelf.sizes))
        most = (self._transit - 1) // max(map(shelf.sizes.count, shelf.sizes))
        chosen = experts[: min(self._ahead, most)]
        self._held_back = len(experts) > len(chosen) < most
        self._guessed = [
            (shelf, part, x) for part in parts for x in chosen if not shelf.addresses.item(part, x)
        ]
        self._advance(deque(self._guessed), wait=False)

    def _drop_guesses(self, shelf: DiskShelf, wanted: np.ndarray, parts: Sequence[int]) -> None:
        """All but those that this step uses. There should be just enough to keep the disk busy until now."""
        if self._guessed:
            self._advance(deque(), wait=False)
            is_late = len(self._pending) > len(shelf.sizes)
            self._ahead = max(self._ahead - 1, 1) if is_late else self._ahead + self._held_back
        for owner, part, expert in self._guessed:
            if not (owner is shelf and wanted.item(expert) and part in parts):
                self._release(owner, part, expert)
                for address, matrix in self._pending.items():
                    if matrix == (owner, part, expert):
                        self._pending[address] = owner, part, _UNWANTED
        self._guessed = []

    def _release(self, shelf: DiskShelf, part: int, expert: int) -> None:
        if address := shelf.addresses.item(part, expert):
            shelf.addresses[part, expert] = 0
            self._free[shelf.sizes[part]].append(address)

    def _advance(self, missing: deque[Matrix], wait: bool) -> None:
        """Take in the reads that are over, and start those that there is room for."""
        assert self._reads is not None
        for address, result in self._reads.finished(wait) if self._pending else ():
            shelf, part, expert = self._pending.pop(address)
            shelf.file.check_read(shelf.sizes[part], result)
            shelf.bytes_moved += result
            if expert == _UNWANTED:
                self._free[result].append(address)
            else:
                shelf.addresses[part, expert] = address
        while missing and len(self._pending) < DEPTH:
            shelf, part, expert = missing[0]
            if not (free := self._free[size := shelf.sizes[part]]):
                break
            self._pending[address := free.pop()] = missing.popleft()
            try:
                self._reads.start(shelf.file.descriptor, shelf.offset(part, expert), size, address)
            except OSError as error:
                shelf.file.check_read(size, -(error.errno or 1))
