"""A bank of experts in the store, and the weights that stand for it in a model.

Such a weight's tensor is a *ticket*: a byte for each expert, whose storage leads back to the shelf. So it
crosses an op's boundary, is traced and is indexed as any packed weight, and nothing reads it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.packed import PackedWeight, WeightSpec

Small = dict[str, Tensor]
"""Tensors with a row for each expert, which stay in fast memory."""


class Run(NamedTuple):
    """Consecutive experts of a bank. Its `weights` are the segments of gate and up, then down."""

    weights: Sequence[PackedWeight]
    notes: Small


class BankSource(NamedTuple):
    """That many experts, of a layer that has `layer_experts`. One run at a time is in memory."""

    experts: int
    layer_experts: int
    runs: Iterable[Run]


class UnlikeRuns(QmoeError):
    """The runs of a bank were packed in different ways."""


class Traffic(NamedTuple):
    """An expert that a step needs counts once, however many of its tokens go there."""

    hits: int = 0
    misses: int = 0
    bytes_moved: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / (self.hits + self.misses or 1)

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(*(now - then for now, then in zip(self, earlier, strict=True)))


class Shelf(ABC):
    """`specs` are those of the bank's weights if they were resident. A *part* is a position among them."""

    backend: str
    expert_bytes: int
    """What a slot takes."""
    slots = 0

    def __init__(self, specs: Sequence[WeightSpec], layer_experts: int) -> None:
        self.specs, self.experts, self.layer_experts = list(specs), specs[0].shape[0], layer_experts
        self.keys = [spec.encode() for spec in specs]

    @property
    @abstractmethod
    def traffic(self) -> Traffic: ...

    @abstractmethod
    def read(self, part: int, experts: range) -> list[Tensor]:
        """A copy of what the kernels' `pack` gave, on the device. It passes the cache by."""

    @abstractmethod
    def take_over(self, new: Self) -> None:
        """Hold the values of a shelf with the same specs from now on, and empty the slots."""

    def weights(self, small: Small, device: torch.device) -> list[PackedWeight]:
        """What stands for the bank's weights. It takes their own tensors out of `small`."""
        made = []
        for part, spec in enumerate(self.specs):
            spec, ticket = (
                replace(spec, backend=self.backend),
                torch.zeros(self.experts, dtype=torch.uint8, device=device),
            )
            _places[ticket.untyped_storage()] = self, part
            shape = self.experts, *small.pop(f"{part}.shape")[0].tolist()
            scale, columns = (small.pop(f"{part}.{name}", None) for name in ("input_scale", "columns"))
            operands = [ticket] if scale is None else [ticket, scale.to(device)]
            columns = None if columns is None else columns.to(device)
            made.append(PackedWeight(spec, spec.encode(), operands, shape, columns))
        return made


_places = WeakIdKeyDictionary()


def place_of(weight: PackedWeight) -> tuple[Any, int]:
    """The shelf and the part that an offloaded weight stands for."""
    if (place := _places.get(weight.operands[0].untyped_storage())) is None:
        raise QmoeError(
            "the tensors of offloaded experts were copied or moved, which cuts them off their cache"
        )
    return place


def resident_copy(weight: PackedWeight) -> PackedWeight:
    """An offloaded weight, or one expert of it, in fast memory."""
    (shelf, part), ticket = place_of(weight), weight.operands[0]
    first, spec = int(ticket.storage_offset()), replace(weight.spec, backend=shelf.specs[part].backend)
    tensors = [
        x.view(*ticket.shape, *x.shape[1:]) for x in shelf.read(part, range(first, first + ticket.numel()))
    ]
    return replace(weight, spec=spec, key=spec.encode(), operands=[*tensors, *weight.operands[1:]])


def put_away(
    bank: BankSource, put: Callable[[list[WeightSpec], int, Sequence[PackedWeight]], Small]
) -> tuple[list[WeightSpec], Small]:
    """Call `put(specs, first expert, weights)` for each run. Returns the specs and all that is small."""
    kinds, pieces, first = set(), [], 0
    for weights, notes in bank.runs:
        count, small = weights[0].shape[0], dict(notes)
        specs = [replace(weight.spec, shape=(bank.experts, *weight.spec.shape[1:])) for weight in weights]
        for part, weight in enumerate(weights):
            shape = torch.tensor([weight.shape[1:]] * count, device="cpu")
            own = {"shape": shape, "input_scale": weight.input_scale, "columns": weight.columns}
            small |= {f"{part}.{name}": tensor for name, tensor in own.items() if tensor is not None}
        kinds.add((*specs, *(weight.shape[1:] for weight in weights), *small))
        if len(kinds) > 1:
            raise UnlikeRuns
        pieces.append(small | put(specs, first, weights))
        first += count
    if first != bank.experts:
        raise UnlikeRuns
    return specs, {name: torch.cat([piece[name].cpu() for piece in pieces]) for name in pieces[0]}


def row_bytes(tensor: Tensor) -> Tensor:
    """[experts, ...] -> uint8 [experts, bytes], without a copy."""
    return tensor.reshape(-1).view(torch.uint8).view(len(tensor), -1)
