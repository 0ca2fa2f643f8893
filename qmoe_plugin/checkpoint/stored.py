"""What a checkpoint holds, whatever its dialect. Nothing is read from disk until `read` is called."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from qmoe_kernels import QmoeError, QuantizedTensor, Scheme
from qmoe_plugin.checkpoint.raw import DerivedTensor, RawTensor

StoredTensor = RawTensor | DerivedTensor
"""A tensor that is not a weight matrix: a norm, a bias, a KV-cache scale, a convolution."""


class StoredWeight(Protocol):
    """One matrix [N, K], quantized or float."""

    @property
    def name(self) -> str:
        """The module's name in a float checkpoint of the family, without `.weight`.

        An expert's projection is `<block>.experts.<number>.gate_proj`, `up_proj` or `down_proj`.
        """

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def scheme(self) -> Scheme: ...

    @property
    def input_scheme(self) -> Scheme | None: ...

    @property
    def nbytes(self) -> int:
        """Its size on disk, scales included."""

    @property
    def act_order(self) -> bool:
        """Whether `read` may give a weight with a column map."""

    def read(self, rows: range | None = None, columns: range | None = None) -> QuantizedTensor:
        """The matrix or a part of it, on the CPU. Only that part comes from disk, where the layout allows.

        The result equals `take_columns(take_rows(whole, rows), columns)`. Either range may be empty.
        """


@dataclass(frozen=True)
class StoredProjection:
    """One projection of every expert in a layer.

    Attributes:
        name: `<block>.experts.gate_proj`, `up_proj` or `down_proj`.
        bias: [E, N].
        stored_as: the module that holds the first expert on disk, such as `<block>.experts.0.w1`.
    """

    name: str
    weights: Sequence[StoredWeight]
    bias: StoredTensor | None = None
    stored_as: str = ""


@dataclass(frozen=True)
class StoredExperts:
    """A layer's routed experts, named `<block>.experts`. Ungated experts have no `gate`."""

    name: str
    gate: StoredProjection | None
    up: StoredProjection
    down: StoredProjection

    @property
    def projections(self) -> list[StoredProjection]:
        """Gate, if there is one, up and down."""
        return [projection for projection in (self.gate, self.up, self.down) if projection is not None]


def values_of(weight: QuantizedTensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The real weight. A quantized one is decoded to `dtype`; a float one is neither cast nor copied."""
    return weight.codes if weight.scheme.is_float else weight.dequantize(dtype)


def read_values(stored: StoredTensor) -> Tensor:
    """Read a tensor, and refuse to pass NaN on."""
    if (values := stored.read()).is_floating_point() and values.isnan().any():
        raise QmoeError(f"{stored.name} holds NaN; the weights are damaged")
    return values
