"""Slots in RAM, in front of a file for each layer."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

import torch

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.offload.cache import Banks, ExpertCache, Kind
from qmoe_kernels.offload.disk import files
from qmoe_kernels.offload.disk.pool import Pool
from qmoe_kernels.offload.disk.shelf import DiskShelf, kept_of, matrix_bytes
from qmoe_kernels.offload.shelf import Small, put_away, row_bytes
from qmoe_kernels.packed import PackedWeight, WeightSpec

TRANSIT = 8
"""The buffers of each size that are no expert's slot. A small budget has fewer, a large one twice that."""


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

    @staticmethod
    def least_budget(layers: Sequence[Sequence[Kind]]) -> int:
        kinds = [kind for layer in layers for kind in layer]
        kept = sum(kind.experts * x.nbytes for kind in kinds for x in kept_of(kind.sample).values())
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
        described, tensors = [], Small()
        with files.drafting(path, self.source is not None) as draft:
            for number, bank in enumerate(banks()):
                start = draft.tell()
                specs, small = put_away(bank, lambda _, __, weights: _append(draft, weights))
                described.append(([spec.encode() for spec in specs], bank.layer_experts, start))
                tensors |= {f"{number}/{name}": tensor for name, tensor in small.items()}
            return files.finish(draft, path, {"source": self.source, "banks": described}, tensors)

    def open(self) -> None:
        shelves = self.shelves
        routers = sum(shelf.foresight.router.nbytes for shelf in shelves if shelf.foresight)
        kept = sum(tensor.nbytes for shelf in shelves for tensor in shelf.kept.values())
        record = sum({size for shelf in shelves for size in shelf.sizes})
        if foresees := 16 * routers <= self.budget - kept - record:
            kept += routers
        fitting = (self.budget - kept) // record
        transit = max(min((fitting + 1) // 2, TRANSIT), min(fitting // 8, 2 * TRANSIT), 1)
        self._share_out(self.budget - kept - transit * record)
        for shelf, following in itertools.zip_longest(shelves, shelves[1:]):
            shelf.cache, shelf.following = self, following
            shelf.foresight = shelf.foresight if foresees else None
            shelf.empty()
        self.pool = Pool(shelves, transit)
        self.nbytes = kept + self.pool.memory.nbytes

    @contextmanager
    def serving(self) -> Iterator[Pool]:
        """Around each op."""
        with self.lock:
            try:
                yield self.pool
            except BaseException as error:
                self.pool.stop()
                if self.on_failure is None or not isinstance(error, files.ReadError):
                    raise
                self.on_failure(str(error))


def _append(draft: BinaryIO, weights: Sequence[PackedWeight]) -> Small:
    for matrices in zip(*(row_bytes(weight.tensors[0]).numpy() for weight in weights), strict=True):
        for matrix in matrices:
            draft.write(matrix)
            draft.write(bytes(-len(matrix) % files.BLOCK))
    files.settle(draft)
    return kept_of(weights)
