"""The CPU's kernels, on experts that arrive from disk in waves."""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qmoe_kernels.activation import Activation
from qmoe_kernels.cpu import library, moe, ops
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.offload.backend import Offloaded
from qmoe_kernels.offload.disk.pool import Pool
from qmoe_kernels.offload.disk.shelf import DiskShelf
from qmoe_kernels.offload.shelf import place_of, resident_copy
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.protocol.groups import groups
from qmoe_kernels.protocol.operands import Bank, Experts

_Numbers = ctypes.POINTER(ctypes.c_int64)
_in_waves = library.function("qmoe_fused_moe_in_waves", moe.SIGNATURE + "p")


class _Source(NamedTuple):
    """A bank's shelf, its `slots`, and the logits of the next layer's router, if that is read ahead."""

    shelf: DiskShelf
    slots: np.ndarray | None
    logits: np.ndarray | None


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


def _waves(pool: Pool, source: _Source, ids: np.ndarray) -> Iterator[list[int]]:
    shelf, slots, logits = source
    # The kernel refuses ids that are out of range. The two that mean no expert land on the last.
    wanted, ahead = np.zeros(shelf.experts + 1, bool), shelf.following
    wanted[ids % len(wanted) if slots is None else slots[(ids + 1) % len(slots)]] = True
    if shelf.foresight is not None:
        shelf.foresight.learn(wanted)
    guesses = () if logits is None else ahead.foresight.guess(logits[0], ids.shape[1], ahead.policy.held)
    return pool.waves(shelf, wanted[:-1], range(len(shelf.sizes)), guesses)


def _step(sources: Sequence[_Source], ids: np.ndarray, *arguments: object) -> None:
    supply, recording = _Supply(), library.recorder.set(None)
    try:
        with sources[0].shelf.cache.serving() as pool:
            supply.waves = (wave for source in sources for wave in _waves(pool, source, ids))
            try:
                _in_waves(*arguments, supply.callback)
            except QmoeError as error:
                raise supply.error or error from None
            next(supply.waves, None)
    finally:
        library.recorder.reset(recording)


def _values_at(tensor: Tensor) -> np.ndarray:
    """Whatever the tensor holds when this is read. A recording would take `numpy` for a branch on values."""
    memory = memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
    return np.ndarray(tensor.shape, f"{'f' if tensor.is_floating_point() else 'i'}{tensor.itemsize}", memory)


def _locate(weight: PackedWeight) -> tuple[int, int, int | None]:
    shelf, part = place_of(weight)
    return shelf.located[part]


class Disk(Offloaded):
    name = DiskShelf.backend

    def fused_moe(
        self,
        x: Tensor,
        layer: Experts,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        saved: Tensor | None = None,
    ) -> Tensor:
        bank = Bank([layer.gate_up], layer.down, layer.gate_up_bias, layer.down_bias)
        settings = layer.down.shape[0], layer.activation, layer.weight_on_input
        return self.fused_banks(x, [bank], top_k_index, top_k_weights, *settings, saved)

    def fuses_gradient(self, layer: Experts) -> bool:
        return self.kernels.fuses_gradient(layer)

    def fused_moe_forward(
        self, x: Tensor, layer: Experts, top_k_index: Tensor, top_k_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        return moe.forward(x, layer, top_k_index, top_k_weights, self.fused_moe)

    def fused_moe_backward(self, grad: Tensor, layer: Experts, *rest: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """On a copy of the whole bank, which is outside the budget."""
        whole = layer._replace(gate_up=resident_copy(layer.gate_up), down=resident_copy(layer.down))
        return self.kernels.fused_moe_backward(grad, whole, *rest)

    def fuses_banks(self, banks: Sequence[Sequence[WeightSpec]]) -> bool:
        return self.kernels.fuses_banks(banks)

    def fused_banks(
        self,
        x: Tensor,
        banks: Sequence[Bank],
        top_k_index: Tensor,
        top_k_weights: Tensor,
        experts: int,
        activation: Activation,
        weight_on_input: bool,
        saved: Tensor | None = None,
    ) -> Tensor:
        ids, waiting, sources, held = top_k_index.contiguous(), saved, [], []
        for bank in banks:
            shelf = self.shelf_holding(*bank.gate_up, bank.down)
            foresight = shelf.following and shelf.following.foresight
            held.append(None if foresight is None else ops.matmul(x[-1:].float(), foresight.router, None))
            sources.append(
                _Source(shelf, *(None if t is None else _values_at(t) for t in (bank.slots, held[-1])))
            )
        if any(len(bank.gate_up) > 1 for bank in banks):
            waiting = x.new_empty((ids.numel(), 2 * banks[0].down.shape[2]), dtype=torch.float32)

        def kernel(*arguments: object) -> None:
            step = functools.partial(_step, sources, _values_at(ids), *arguments)
            if (record := library.recorder.get()) is not None:
                record(step)
            step()

        settings = experts, activation, weight_on_input, waiting, moe.Kernel(kernel, _locate)
        return moe.fused_banks(x, banks, ids, top_k_weights, *settings)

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
