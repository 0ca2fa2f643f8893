"""Slots in RAM, in front of a file for each layer.

RAM is a pool of buffers, each the size of some matrix. A matrix is read into any free one. It keeps that if
its expert has a slot, and otherwise gives it back after use, so nothing is ever copied.
"""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.offload.cache import Banks, ExpertCache, Kind
from qmoe_kernels.offload.disk import files
from qmoe_kernels.offload.disk.reads import DEPTH, Reads, open_reads
from qmoe_kernels.offload.disk.shelf import DiskShelf, aligned_bytes, kept_of, matrix_bytes
from qmoe_kernels.offload.shelf import Small, put_away, row_bytes
from qmoe_kernels.packed import PackedWeight, WeightSpec

TRANSIT = 8
"""The buffers of each size that are no expert's slot, where the budget allows."""

Matrix = tuple[DiskShelf, int, int]
"""A shelf, a part and an expert."""


class DiskCache(ExpertCache):
    """Its files are in `folder`. Those made from the same `source` are used again; None keeps no file.

    A read that fails raises. With `on_failure`, that is called instead and the op gives zeros, which the
    caller must then throw away.
    """

    tiers = "RAM", "disk"

    def __init__(self, device: torch.device, budget: int, folder: Path, source: str | None) -> None:
        super().__init__(device, budget)
        self.folder, self.source = folder, source
        self.on_failure: Callable[[str], None] | None = None
        self._reads: Reads | None = None
        self._process = 0
        self._pending: dict[int, Matrix] = {}
        self._buffers: dict[int, range] = {}

    @staticmethod
    def least_budget(layers: Sequence[Sequence[Kind]]) -> int:
        kinds = [kind for layer in layers for kind in layer]
        kept = sum(kind.count * x.nbytes for kind in kinds for x in kept_of(kind.sample).values())
        weights = [weight for kind in kinds for weight in kind.sample]
        # Input scales or act-order may keep gate and up apart in a bank, though they join in its sample.
        may_part = any(weight.spec.input_scheme or weight.columns is not None for weight in weights)
        return (kept + sum({matrix_bytes(weight.spec) for weight in weights})) * (1 + may_part)

    def _put(self, name: str, banks: Banks) -> list[tuple[DiskShelf, Small]]:
        path = self.folder / name
        try:
            if not (file := self._find(path)):
                self.folder.mkdir(parents=True, exist_ok=True)
                with nullcontext() if self.source is None else files.taking_turns(path):
                    file = self._find(path) or self._write(path, banks)
        except OSError as error:
            raise QmoeError(
                f"the experts cannot be written to {path}: {error}. Make room there, or set QMOE_CACHE_DIR"
            ) from None
        made = []
        for number, (keys, layer_experts, start) in enumerate(file.facts["banks"]):
            own = [name for name in file.tensors if name.startswith(f"{number}/")]
            small = {name.partition("/")[2]: file.tensors.pop(name) for name in own}
            made.append(
                (DiskShelf([*map(WeightSpec.decode, keys)], layer_experts, file, start, small), small)
            )
        return made

    def _find(self, path: Path) -> files.LayerFile | None:
        return None if self.source is None else files.find(path, self.source)

    def _write(self, path: Path, banks: Banks) -> files.LayerFile:
        described, tensors = [], {}
        with files.drafting(path, self.source is not None) as draft:
            for number, bank in enumerate(banks()):
                start = draft.tell()
                specs, small = put_away(bank, lambda _, __, weights: _append(draft, weights))
                described.append(([spec.encode() for spec in specs], bank.layer_experts, start))
                tensors |= {f"{number}/{name}": tensor for name, tensor in small.items()}
            return files.finish(draft, path, {"source": self.source, "banks": described}, tensors)

    def open(self) -> None:
        shelves = self.shelves
        kept = sum(tensor.nbytes for shelf in shelves for tensor in shelf.kept.values())
        sizes = {size for shelf in shelves for size in shelf.sizes}
        fitting = (self.budget - kept) // sum(sizes)
        self._transit = max(min(-(-fitting // 2), TRANSIT), 1)
        transit = self._transit * sum(sizes)
        pooled = transit + self._share_out(self.budget - kept - transit)
        counts = Counter(dict.fromkeys(sizes, self._transit))
        for shelf in shelves:
            shelf.cache = self
            shelf.empty()
            for size in shelf.sizes:
                counts[size] += shelf.slots
        self._memory, self.nbytes = aligned_bytes(pooled), kept + pooled
        start = self._memory.data_ptr()
        for size, count in counts.items():
            self._buffers[size] = range(start, start := start + size * count, size)
        self.recover()

    def recover(self) -> None:
        """From any state: end all reads, and free every buffer that is not a whole matrix in its slot."""
        if self._reads is not None and self._process == os.getpid():
            self._reads.close()
        self._reads, self._process, taken = None, 0, set()
        self._pending.clear()
        for shelf in self.shelves:
            shelf.addresses[:, ~shelf.policy.held] = 0
            taken.update(shelf.addresses.ravel().tolist())
        self._free = {
            size: [x for x in reversed(every) if x not in taken] for size, every in self._buffers.items()
        }

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Around each op."""
        with self.lock:
            if self._process != os.getpid():  # A fork inherits no reads.
                self.recover()
                direct = all(shelf.file.direct for shelf in self.shelves)
                self._reads, self._process = open_reads(direct), os.getpid()
            try:
                yield
            except BaseException as error:
                self.recover()
                if self.on_failure is None or not isinstance(error, files.ReadError):
                    raise
                self.on_failure(str(error))

    def matrix(self, shelf: DiskShelf, part: int, expert: int) -> list[Tensor]:
        """The tensors of one expert of the current wave, as a stack."""
        start = shelf.addresses.item(part, expert) - self._memory.data_ptr()
        return shelf.tensors(
            part, range(expert, expert + 1), self._memory[None, start : start + shelf.sizes[part]]
        )

    def waves(self, shelf: DiskShelf, wanted: np.ndarray, parts: Sequence[int]) -> Iterator[list[int]]:
        """For each part in turn, the wanted experts, as they arrive. Each wave stays in RAM until the next.

        Hits come first, but the last part comes in order. A step begins with part 0.
        """
        experts = wanted.nonzero()[0].tolist()
        if parts[0] == 0:
            for expert in shelf.policy.step(wanted).tolist():
                for part in range(len(shelf.sizes)):
                    self._release(shelf, part, expert)
        at, held = shelf.addresses.item, shelf.policy.held.item
        missing = deque((shelf, part, expert) for part in parts for expert in experts if not at(part, expert))
        if parts[0] == 0:
            misses = sum(part == 0 for _, part, _ in missing)
            shelf.hits, shelf.misses = shelf.hits + len(experts) - misses, shelf.misses + misses
        for part in parts:
            due = deque(experts if part == parts[-1] else sorted(experts, key=lambda x: not at(part, x)))
            while due:
                self._advance(missing, wait=False)
                while not at(part, due[0]):
                    self._advance(missing, wait=True)
                # While reads wait for buffers, a wave takes only half of them, so that the disk stays busy.
                wave, passing = [], max(self._transit // 2, 1) if missing else len(due)
                while due and passing and at(part, due[0]):
                    wave.append(due.popleft())
                    passing -= not held(wave[-1])
                yield wave
                for expert in wave:
                    if not held(expert):
                        self._release(shelf, part, expert)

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
            shelf.addresses[part, expert] = address
            shelf.bytes_moved += result
        while missing and len(self._pending) < DEPTH:
            shelf, part, expert = missing[0]
            if not (free := self._free[size := shelf.sizes[part]]):
                break
            self._pending[address := free.pop()] = missing.popleft()
            try:
                self._reads.start(shelf.file.descriptor, shelf.offset(part, expert), size, address)
            except OSError as error:
                shelf.file.check_read(size, -(error.errno or 1))


def _append(draft: BinaryIO, weights: Sequence[PackedWeight]) -> Small:
    for matrices in zip(*(row_bytes(weight.tensors[0]).numpy() for weight in weights), strict=True):
        for matrix in matrices:
            draft.write(matrix)
            draft.write(bytes(-len(matrix) % files.BLOCK))
    files.settle(draft)
    return kept_of(weights)
