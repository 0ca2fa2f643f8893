"""What a back end provides. It must have the basic ops; the others are composed from those by default."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.activation import Activation
from qmoe_kernels.backends import load_backend
from qmoe_kernels.compat import is_unobserved
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.packed import UNPACKED, PackedWeight, WeightSpec, pack
from qmoe_kernels.protocol.groups import counted_rows, expert_of_rows, group_ids, groups
from qmoe_kernels.protocol.operands import Bank, Coded, Experts, Masked
from qmoe_kernels.protocol.options import DEFAULTS, CallOptions, apply_elementwise
from qmoe_kernels.quantizers.activations import quantize_rows
from qmoe_kernels.quantizers.affine import round_affine
from qmoe_kernels.schemes import Scheme
from qmoe_kernels.tensor import QuantizedTensor

_CHUNK = 1 << 22


class Backend(ABC):
    """A layout for weights, and the kernels that read it.

    The ops have checked shapes, dtypes and devices, applied column maps and dealt with empty shapes before
    they call it. Activations are float32, bfloat16 or float16 and may have any strides; results have their
    dtype and are contiguous. Biases and router weights have any of those dtypes. Ids and offsets are int32
    or int64. An expert id of -1, or equal to the number of experts, means no expert.
    """

    name: str

    compiles = False
    """Whether kernels are compiled on the device, for each shape, and so must be checked and tuned there."""

    slow_in_float32 = False

    takes_plain_calls = False
    """Whether the commonest calls may skip torch's dispatcher.

    `matmul`, `project_coarsely` and `dequantize` must then take any leading axes.
    """

    @abstractmethod
    def describe(self, spec: WeightSpec, device: torch.device) -> str:
        """The kernel that such a weight gets, for logs."""

    def quantizes_input(self, weight: QuantizedTensor, forced: bool) -> bool:
        """Whether to use the weight's `input_scheme`: where native, or if `forced` wherever possible."""
        return False

    @abstractmethod
    def pack(self, weight: QuantizedTensor, spec: WeightSpec) -> list[Tensor]:
        """Contiguous tensors in the kernels' layout, each starting with the weight's leading axes.

        `weight` has neither `columns` nor `input_scale`. Shapes follow from `spec` alone. Float weights
        are not copied.
        """

    @abstractmethod
    def unpack(self, weight: PackedWeight) -> QuantizedTensor:
        """The inverse of `pack`, bit for bit."""

    @abstractmethod
    def embedding(self, ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        """ids [M], weight [N, K] -> [M, K]."""

    @abstractmethod
    def project(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        """x [M, K], weight [N, K], bias [N] -> [M, N]."""

    @abstractmethod
    def project_groups(
        self, x: Tensor, weight: PackedWeight, offsets: Tensor, expert_ids: Tensor, bias: Tensor | None
    ) -> Tensor:
        """x [M, K], weight [E, N, K], offsets [Z + 1], expert_ids [Z], bias [E, N] -> [M, N].

        Rows in no group, or in a group with no expert, are zero.
        """

    @abstractmethod
    def fused_moe(self, x: Tensor, layer: Experts, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """x [T, H], routing [T, k] -> [T, H]."""

    def fuses_banks(self, banks: Sequence[Sequence[WeightSpec]]) -> bool:
        """Whether `fused_banks` takes these: for each bank, the segments of gate and up, and then down."""
        return False

    def fused_banks(
        self,
        x: Tensor,
        banks: Sequence[Bank],
        top_k_index: Tensor,
        top_k_weights: Tensor,
        experts: int,
        activation: Activation,
        weight_on_input: bool,
    ) -> Tensor:
        """`fused_moe` for a layer of so many `experts`. Those in no bank contribute nothing."""
        raise NotImplementedError

    def fuses_gradient(self, layer: Experts) -> bool:
        """Whether the next two take this layer."""
        return False

    def fused_moe_forward(
        self, x: Tensor, layer: Experts, top_k_index: Tensor, top_k_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`fused_moe`, and the values of gate and up that its backward pass needs."""
        raise NotImplementedError

    def fused_moe_backward(
        self, grad: Tensor, layer: Experts, top_k_index: Tensor, top_k_weights: Tensor, projected: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of x and of the router's weights."""
        raise NotImplementedError

    def project_coarsely(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        """`project`, which may round x as `fused_moe` does."""
        return self.matmul(x, weight, bias, DEFAULTS, False)

    def project_back(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """x [M, N], weight [N, K] -> [M, K]."""
        out = x.new_zeros(len(x), weight.shape[1], dtype=torch.float32)
        for rows in row_chunks(weight):
            out.addmm_(x[:, rows].float(), self.embedding(rows, weight, torch.float32))
        return out.to(x.dtype)

    def project_groups_back(
        self, x: Tensor, weight: PackedWeight, offsets: Tensor, expert_ids: Tensor
    ) -> Tensor:
        """The same for `project_groups`."""
        out = x.new_zeros(len(x), weight.shape[2])
        for rows, expert in groups(offsets, expert_ids, len(x), weight.shape[0]):
            out[rows] = self.project_back(x[rows], weight[expert])
        return out

    def matmul(
        self, x: Tensor, weight: PackedWeight, bias: Tensor | None, options: CallOptions, transposed: bool
    ) -> Tensor:
        """`project` with options, or `x @ weight + bias` if `transposed`."""
        if transposed:
            out = self.project_back(options.widen(x) if bias is None else x.float(), weight)
            return options.finish(out if bias is None else out + bias, x.dtype)
        if options == DEFAULTS:
            return self.project(x, weight, bias)
        return options.finish(self.project(options.widen(x), weight, bias), x.dtype)

    def grouped_matmul(
        self,
        x: Tensor,
        weight: PackedWeight,
        offsets: Tensor,
        expert_ids: Tensor | None,
        bias: Tensor | None,
        options: CallOptions,
        transposed: bool,
    ) -> Tensor:
        """The same for `project_groups`. A `transposed` call has no bias."""
        expert_ids = group_ids(offsets, expert_ids)
        if transposed:
            out = self.project_groups_back(options.widen(x), weight, offsets, expert_ids)
        else:
            out = self.project_groups(options.widen(x), weight, offsets, expert_ids, bias)
        out = options.finish(out, x.dtype)
        if options.epilogue is None:
            return out
        owners = expert_of_rows(len(x), offsets, expert_ids)[:, None]
        return out.masked_fill((owners < 0) | (owners >= weight.shape[0]), 0)

    def gather_matmul(
        self,
        x: Tensor,
        weight: PackedWeight,
        left: Tensor,
        right: Tensor,
        options: CallOptions,
        transposed: bool,
    ) -> Tensor:
        """x [B, M, K], weight [E, N, K], indices [G] -> [G, M, N]."""
        batches, rows, _ = x.shape
        if len(outside := left[(left < -1) | (left >= batches)]):
            raise QmoeError(f"left index {int(outside[0])} is out of range for {batches} batches")
        offsets, ids = torch.arange(len(left) + 1, device=x.device) * rows, torch.where(left < 0, -1, right)
        out = self.grouped_matmul(x[left].flatten(0, 1), weight, offsets, ids, None, options, transposed)
        return out.unflatten(0, (len(left), rows))

    def masked_matmul(
        self,
        out: Tensor,
        batches: Masked,
        weight: PackedWeight,
        bias: Tensor | None,
        activation: Activation | None,
        options: CallOptions,
    ) -> None:
        """Write the rows that exist to `out` [E, M, N], which may have any strides, and leave the others."""
        x, counts, _ = batches
        if len(outside := counts[(counts < 0) | (counts > x.shape[1])]):
            raise QmoeError(f"a count of {int(outside[0])} is out of range for {x.shape[1]} rows")
        live, offsets = counted_rows(counts, x.shape[1]), F.pad(counts.cumsum(0), (1, 0))
        if not len(rows := options.widen(x[live]) if activation is None else x[live].float()):
            return
        values = self.project_groups(rows, weight, offsets, group_ids(offsets, None), bias)
        if activation is not None:
            values = activation(values)
        if options.epilogue is not None:
            values = apply_elementwise(options.epilogue.function, values, live.flatten().nonzero().int())
        out[live] = values.to(out.dtype)

    def coded_matmul(
        self, a: Coded, b: Coded, schemes: tuple[Scheme, Scheme], width: int, options: CallOptions
    ) -> Tensor:
        """`a @ b.T` for two matrices, or for two batches of them. Codes may have any strides."""
        x, weight = (
            a.as_tensor(schemes[0], width).dequantize(),
            pack(b.as_tensor(schemes[1], width), self.name),
        )
        if x.ndim == 2:
            return self.matmul(x, weight, None, options, False)
        batches = torch.arange(len(x), device=x.device)
        return self.gather_matmul(x, weight, batches, batches, options, False)

    def quantize_activations(self, x: Tensor, scheme: Scheme, input_scale: Tensor | None) -> Coded:
        return Coded.of(quantize_rows(x.float(), scheme, input_scale))

    def quantize_affine(
        self, weight: Tensor, scheme: Scheme, scale: Tensor | None, offset: Tensor | None
    ) -> list[Tensor]:
        """Rows [R, K] -> codes, and the scales and offsets unless they are given."""
        return round_affine(weight, scheme, scale, offset)

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        """A weight of shape [E, N, K]."""
        out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        for index, target in enumerate(out):
            for rows in row_chunks(matrix := weight[index]):
                target[rows] = self.embedding(rows, matrix, dtype)
        return out


get_backend = cast(Callable[[str], Backend], load_backend)


def plain_backend(weight: PackedWeight, x: Tensor) -> Backend | None:
    """The weight's back end, if this call can do without an op, which for one token doubles its time."""
    if (
        not is_unobserved(x)
        or (name := weight.spec.backend) == UNPACKED
        or not x.numel()
        or 0 in weight.shape
    ):
        return None
    return backend if (backend := get_backend(name)).takes_plain_calls else None


def row_chunks(weight: PackedWeight) -> tuple[Tensor, ...]:
    """A matrix's row numbers, in runs that take little memory as floats."""
    rows, width = weight.shape
    return torch.arange(rows, device=weight.device).split(max(1, _CHUNK // width))
