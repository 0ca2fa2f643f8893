"""What every writer shares. Unless a format says otherwise, each expert is a linear layer of its own."""

import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar

import torch
from torch import Tensor

from qmoe_kernels import QmoeError, QuantizedTensor
from qmoe_kernels.schemes import Shift
from qmoe_plugin.checkpoint.config import Config, text_config, without_quantization
from qmoe_plugin.checkpoint.contents import Contents
from qmoe_plugin.checkpoint.families import PROJECTION_OF, family_of
from qmoe_plugin.checkpoint.pruning import pruning_of
from qmoe_plugin.checkpoint.roles import Role, is_head, role_of
from qmoe_plugin.checkpoint.stored import StoredProjection, StoredTensor, StoredWeight, read_values
from qmoe_plugin.checkpoint.writers.guard import guard

_NUMBERED_NAMES = {name: numbered for numbered, name in PROJECTION_OF.items()}


@dataclass(frozen=True)
class Piece:
    """Tensors that go into one file together. `file` is the start of that file's name."""

    name: str
    nbytes: int
    read: Callable[[], dict[str, Tensor]]
    file: str = "model"


class Writer(ABC):
    """Lays one model out in one format. Nothing is read until a piece is.

    Attributes:
        integer_shift: the most general shift of its integer schemes, or None if it has no such scheme.
        has_activations: whether it can declare quantized activations.
        has_embeddings: whether all of its readers take a quantized embedding and head.
        has_tensor_scales: whether an NVFP4 matrix other than an expert's can have a tensor-wide scale.
        has_mixed_experts: whether a layer's experts can differ in scheme.
        has_pruning: whether its layers can have fewer experts than the config says.
        fp8_scale_dtype: the dtype in which it stores E4M3's float scales, if not the model's.
    """

    name: ClassVar[str]
    framework: ClassVar[str] = "pt"
    integer_shift: ClassVar[Shift | None] = None
    has_activations: ClassVar[bool] = True
    has_embeddings: ClassVar[bool] = False
    has_tensor_scales: ClassVar[bool] = True
    has_mixed_experts: ClassVar[bool] = False
    has_pruning: ClassVar[bool] = False
    fp8_scale_dtype: ClassVar[torch.dtype | None] = None

    def __init__(self, contents: Contents) -> None:
        self.contents, self.dtype = contents, contents.dtype
        self.family = family_of(text_config(contents.config))

    @abstractmethod
    def scheme_refusal(self, weight: StoredWeight) -> str | None:
        """Why the format cannot hold any weight with this one's schemes, if it cannot."""

    @abstractmethod
    def module_refusal(self, weight: StoredWeight) -> str | None:
        """Why it cannot hold them in a module of this name and shape, if it cannot."""

    @abstractmethod
    def encode(self, weight: QuantizedTensor) -> dict[str, Tensor]:
        """The tensors of a quantized module, by suffix."""

    @abstractmethod
    def settings(self) -> Config:
        """What the format adds to the config."""

    def refusal(self, weight: StoredWeight) -> str | None:
        """Why the format cannot hold this quantized weight, if it cannot."""
        if weight.act_order:
            return "it has no act-order"
        return self.scheme_refusal(weight) or self.module_refusal(weight)

    def check(self) -> None:
        """Refuse, from headers alone, what the format cannot hold."""
        if pruning_of(self.contents.config) and not self.has_pruning:
            raise QmoeError(f"{self.name} cannot say how many experts each layer has kept")
        for weight in self.quantized:
            if reason := self.refusal(weight):
                raise QmoeError(f"{self.name} cannot hold {weight.name} in {weight.scheme}: {reason}")

    def _require_alike(self, weights: Sequence[StoredWeight], reason: str) -> None:
        for first, weight in itertools.pairwise(weights):
            if (weight.scheme, weight.input_scheme) != (first.scheme, first.input_scheme):
                raise QmoeError(
                    f"{self.name} cannot hold {first.name} in {first.scheme} "
                    f"beside {weight.name} in {weight.scheme}: {reason}"
                )

    @cached_property
    def quantized(self) -> list[StoredWeight]:
        return [weight for weight in self.contents.matrices() if not weight.scheme.is_float]

    def config(self) -> Config:
        is_plain = not self.quantized and not pruning_of(self.contents.config)
        return without_quantization(self.contents.config) | (
            {} if is_plain else self.settings() | guard(self.contents)
        )

    def pieces(self) -> list[Piece]:
        """Everything to write, layer by layer."""
        pieces = [self._matrix(name, weight) for name, weight in self.contents.weights.items()]
        for name, tensor in self.contents.tensors.items():
            pieces.append(Piece(name, tensor_nbytes(tensor), partial(self._tensor, name, tensor)))
        pieces += [piece for part in self.contents.projections() for piece in self._projection(part)]
        return sorted(pieces, key=lambda piece: natural_order(piece.name))

    def expert_name(self, projection: StoredProjection, number: int | str) -> str:
        experts, _, role = projection.name.rpartition(".")
        numbered = _NUMBERED_NAMES[role]
        if projection.stored_as.endswith(f".{numbered}") or self.family.numbered:
            role = numbered
        return f"{experts}.{number}.{role}"

    def linear_layers(self) -> Iterator[tuple[str, StoredWeight]]:
        """Every matrix, under the name that it is written with."""
        yield from self.contents.weights.items()
        for projection in self.contents.projections():
            for number, weight in enumerate(projection.weights):
                yield self.expert_name(projection, number), weight

    def float_layers(self) -> list[str]:
        """The linear layers that a reader must be told to leave alone. A tied head is one of them."""
        names = [name for name, weight in self.linear_layers() if weight.scheme.is_float]
        names = [name for name in names if role_of(name) is not Role.EMBEDDING or is_head(name)]
        names += [] if any(map(is_head, self.contents.weights)) else ["lm_head"]
        return sorted(names, key=lambda name: (is_head(name), natural_order(name)))

    def _encode(self, weight: StoredWeight) -> dict[str, Tensor]:
        read = weight.read()
        try:
            return {"weight": read.codes} if read.scheme.is_float else self.encode(read)
        except QmoeError as error:
            raise QmoeError(f"{self.name} cannot hold {weight.name} in {weight.scheme}: {error}") from None

    def _matrix(self, name: str, weight: StoredWeight) -> Piece:
        return Piece(name, weight.nbytes, lambda: under(name, self._encode(weight)))

    def _tensor(self, name: str, tensor: StoredTensor) -> dict[str, Tensor]:
        return {name: read_values(tensor)}

    def _projection(self, projection: StoredProjection) -> Iterator[Piece]:
        names = [self.expert_name(projection, number) for number in range(len(projection.weights))]
        yield from map(self._matrix, names, projection.weights)
        if bias := projection.bias:
            yield Piece(projection.name, tensor_nbytes(bias), partial(_split_bias, names, bias))


def _split_bias(names: list[str], bias: StoredTensor) -> dict[str, Tensor]:
    return {f"{name}.bias": row for name, row in zip(names, read_values(bias), strict=True)}


def under(module: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}


def tensor_nbytes(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def natural_order(name: str) -> str:
    """A sort key that puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), name)


def tensor_scale(weight: QuantizedTensor) -> Tensor:
    """The one scale of all rows, float32 [1]."""
    if weight.row_scale is None:
        return torch.ones(1)
    if (weight.row_scale != weight.row_scale[0]).any():
        raise QmoeError("its rows have different tensor-wide scales")
    return weight.row_scale[:1].clone()


def static_input_scale(weight: QuantizedTensor) -> Tensor | None:
    """float32 [1], unless the activations' scale is dynamic or was never calibrated."""
    return weight.input_scale.reshape(1) if weight.input_scale else None


def with_offset(weight: QuantizedTensor) -> QuantizedTensor:
    """The same codes and scales, with the zero point as an offset. That is exact for symmetric weights."""
    assert weight.scale is not None
    zero = 2 ** (weight.scheme.bits - 1) if weight.zero is None else weight.zero
    offset = (-weight.scale.float() * zero).to(weight.scale.dtype)
    return replace(weight, scheme=replace(weight.scheme, shift=Shift.OFFSET), zero=None, offset=offset)
