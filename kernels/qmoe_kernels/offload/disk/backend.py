"""The CPU's kernels, on experts that arrive from disk in waves."""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qmoe_kernels.cpu import library, ops
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.offload.backend import Offloaded
from qmoe_kernels.offload.disk.shelf import DiskShelf
from qmoe_kernels.offload.shelf import place_of, resident_copy
from qmoe_kernels.packed import PackedWeight
from qmoe_kernels.protocol.groups import groups
from qmoe_kernels.protocol.operands import Experts

_Numbers = ctypes.POINTER(ctypes.c_int64)
_in_waves = library.function("qmoe_fused_moe_in_waves", ops.MOE_SIGNATURE + "p")


class _Supply:
    """Gives the kernel its waves. An exception cannot pass through the kernel, so `error` keeps it."""

    waves: Iterator[list[int]]
    error: BaseException | None = None

    def __init__(self) -> None:
        self.callback = ctypes.CFUNCTYPE(None, _Numbers, _Numbers)(self._next)

    def _next(self, experts: "ctypes.Array[ctypes.c_int64]", count: "ctypes.Array[ctypes.c_int64]") -> None:
        try:
            for place, expert in enumerate(next(self.waves)):
                experts[place] = expert
            count[0] = place + 1
        except BaseException as error:
            self.error = error


def _step(shelf: DiskShelf, ids: np.ndarray, logits: np.ndarray | None, *arguments: object) -> None:
    wanted, supply = np.zeros(shelf.experts + 1, bool), _Supply()
    # The kernel refuses ids that are out of range. The two that mean no expert land on the last.
    wanted[ids % len(wanted)] = True
    recording = library.recorder.set(None)
    try:
        with shelf.cache.serving() as pool:
            if shelf.foresight is not None:
                shelf.foresight.learn(wanted)
            ahead = shelf.following
            guesses = (
                () if logits is None else ahead.foresight.guess(logits[0], ids.shape[1], ahead.policy.held)
            )
            supply.waves = pool.waves(shelf, wanted[:-1], (0, 1), guesses)
            try:
                _in_waves(*arguments, supply.callback)
            except QmoeError as error:
                raise supply.error or error from None
            next(supply.waves, None)
    finally:
        library.recorder.reset(recording)


def _values_at(tensor: Tensor) -> np.ndarray:
    """Whatever the tensor holds when this is read. A recording would take `numpy` for a branch on values."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return np.ndarray(tensor.shape, f"{'f' if tensor.is_floating_point() else 'i'}{tensor.itemsize}", memory)


def _locate(weight: PackedWeight) -> tuple[int, int, int | None]:
    shelf, part = place_of(weight)
    return shelf.located[part]


class Disk(Offloaded):
    name = DiskShelf.backend

    def fused_moe(self, x: Tensor, layer: Experts, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        ids, shelf = top_k_index.contiguous(), self.shelf_of(layer)
        foresight = shelf.following and shelf.following.foresight
        logits = None if foresight is None else ops.matmul(x[-1:].float(), foresight.router, None)

        def kernel(*arguments: object) -> None:
            values = _values_at(ids), None if logits is None else _values_at(logits)
            step = functools.partial(_step, shelf, *values, *arguments)
            if (record := library.recorder.get()) is not None:
                record(step)
            step()

        return ops.fused_moe(x, layer, ids, top_k_weights, kernel, _locate)

    def project_groups(
        self, x: Tensor, weight: PackedWeight, offsets: Tensor, expert_ids: Tensor, bias: Tensor | None
    ) -> Tensor:
        shelf, part = place_of(weight)
        if weight.shape[0] != shelf.experts:
            return self.kernels.project_groups(x, resident_copy(weight), offsets, expert_ids, bias)
        runs, wanted = defaultdict(list), np.zeros(shelf.experts, bool)
        for rows, expert in groups(offsets, expert_ids, len(x), shelf.experts):
            runs[expert].append(rows)
            wanted[expert] = True
        spec = replace(shelf.specs[part], shape=(1, *weight.spec.shape[1:]))
        out, key, first = x.new_zeros(len(x), weight.shape[1]), spec.encode(), offsets.new_zeros(1)
        with shelf.cache.serving() as pool:
            for expert in (expert for wave in pool.waves(shelf, wanted, (part,)) for expert in wave):
                matrix = PackedWeight(spec, key, pool.matrix(shelf, part, expert), spec.shape)
                own_bias = None if bias is None else bias[expert : expert + 1]
                for rows in runs[expert]:
                    edges = torch.tensor([0, rows.stop - rows.start], device=x.device)
                    out[rows] = self.kernels.project_groups(x[rows], matrix, edges, first, own_bias)
        return out


BACKEND = Disk()
