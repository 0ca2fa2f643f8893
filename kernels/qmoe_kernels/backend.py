"""What a back end provides, and which one a device gets."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Protocol, cast

import torch
from torch import Tensor

from qmoe_kernels.activation import Activation
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.tensor import QuantizedTensor

if TYPE_CHECKING:
    from qmoe_kernels.packed import PackedWeight, WeightSpec

BACKENDS = ("reference", "cpu", "triton")


class Backend(Protocol):
    """The module `qmoe_kernels.<name>`.

    The ops have checked shapes, dtypes and devices, applied column maps and dealt with empty shapes before
    they call it. Activations are float32, bfloat16 or float16 and may have any strides; results have their
    dtype and are contiguous. Biases and router weights have any of those dtypes. Ids and offsets are int32
    or int64. An expert id of -1, or equal to the number of experts, means no expert.
    """

    def describe(self, spec: "WeightSpec", device: torch.device) -> str:
        """The kernel that such a weight gets, for logs."""

    def quantizes_input(self, weight: QuantizedTensor, forced: bool) -> bool:
        """Whether to use the weight's `input_scheme`: where native, or if `forced` wherever possible."""

    def pack(self, weight: QuantizedTensor, spec: "WeightSpec") -> list[Tensor]:
        """Contiguous tensors in the kernels' layout, each starting with the weight's leading axes.

        `weight` has neither `columns` nor `input_scale`. Shapes follow from `spec` alone. Float weights
        are not copied.
        """

    def unpack(self, weight: "PackedWeight") -> QuantizedTensor:
        """The inverse of `pack`, bit for bit."""

    def embedding(self, ids: Tensor, weight: "PackedWeight", dtype: torch.dtype) -> Tensor:
        """ids [M], weight [N, K] -> [M, K]."""

    def matmul(self, x: Tensor, weight: "PackedWeight", bias: Tensor | None) -> Tensor:
        """x [M, K], weight [N, K], bias [N] -> [M, N]."""

    def grouped_matmul(
        self, x: Tensor, weight: "PackedWeight", offsets: Tensor, expert_ids: Tensor, bias: Tensor | None
    ) -> Tensor:
        """x [M, K], weight [E, N, K], offsets [Z + 1], expert_ids [Z], bias [E, N] -> [M, N].

        Rows in no group, or in a group with no expert, are zero.
        """

    def fused_moe(
        self,
        x: Tensor,
        gate_up: "PackedWeight",
        down: "PackedWeight",
        top_k_index: Tensor,
        top_k_weights: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        activation: Activation,
        weight_on_input: bool,
        layer_experts: int,
    ) -> Tensor:
        """x [T, H], gate_up [E, 2I or I, H], down [E, H, I], routing [T, k] -> [T, H].

        The two weights may have different schemes, `float` among them. Tokens chose among
        `layer_experts`, of which these are some or all.
        """


@functools.cache
def get_backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise QmoeError(f"unknown back end {name!r}; use one of {', '.join(BACKENDS)}")
    return cast(Backend, importlib.import_module(f"qmoe_kernels.{name}"))


@functools.cache
def get_library(name: str) -> ModuleType:
    """The wider set of ops, as `composed` defines them. Only Triton has kernels of its own for them."""
    return importlib.import_module("qmoe_kernels.triton" if name == "triton" else "qmoe_kernels.composed")


_chosen: ContextVar[str | None] = ContextVar("backend", default=None)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Make a back end the default for every device."""
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def default_backend(device: torch.device) -> str:
    """The back end for a device, unless `use_backend` or the variable `QMOE_BACKEND` names another."""
    chosen = _chosen.get() or os.environ.get("QMOE_BACKEND")
    return chosen or {"cpu": "cpu", "cuda": "triton"}.get(device.type, "reference")
