"""A weight in the layout of one back end's kernels."""

import functools
import json
from dataclasses import astuple, dataclass, replace

import torch
from torch import Tensor

from qmoe_kernels.backend import default_backend, get_backend
from qmoe_kernels.schemes import Element, ScaleCode, Scheme, Shift
from qmoe_kernels.tensor import QuantizedTensor


@dataclass(frozen=True)
class WeightSpec:
    """Everything about a packed weight except its values.

    `shape` is the stored shape. `scale_dtype` is the dtype of scales and offsets, or of float values.
    Kernels quantize activations, to `input_scheme`, only if `quantize_input` is set.
    """

    backend: str
    scheme: Scheme
    shape: tuple[int, ...]
    scale_dtype: torch.dtype
    has_row_scale: bool = False
    input_scheme: Scheme | None = None
    has_input_scale: bool = False
    quantize_input: bool = False

    @classmethod
    def of(cls, weight: QuantizedTensor, backend: str, quantize_input: bool = False) -> "WeightSpec":
        return cls(
            backend,
            weight.scheme,
            tuple(weight.stored_shape),
            weight.scale_dtype,
            weight.row_scale is not None,
            weight.input_scheme,
            weight.input_scale is not None,
            quantize_input,
        )

    def encode(self) -> str:
        """The spec as text, which is how it crosses a torch op's boundary."""
        return json.dumps(astuple(self), default=lambda dtype: str(dtype).removeprefix("torch."))

    @staticmethod
    @functools.cache
    def decode(text: str) -> "WeightSpec":
        def scheme(element: str, bits: int, code: str, block_n: int, block_k: int, shift: str) -> Scheme:
            return Scheme(Element(element), bits, ScaleCode(code), block_n, block_k, Shift(shift))

        backend, weights, shape, dtype, has_row_scale, inputs, *flags = json.loads(text)
        return WeightSpec(
            backend,
            scheme(*weights),
            tuple(shape),
            getattr(torch, dtype),
            has_row_scale,
            scheme(*inputs) if inputs else None,
            *flags,
        )


@dataclass(eq=False, slots=True)
class PackedWeight:
    """The result of `pack`.

    `operands` are the back end's tensors, then the input scale if there is one. `key` is the encoded spec.
    `shape` and `columns` are those of the `QuantizedTensor`.
    """

    spec: WeightSpec
    key: str
    operands: list[Tensor]
    shape: tuple[int, ...]
    columns: Tensor | None = None

    @classmethod
    def from_operands(cls, operands: list[Tensor], key: str) -> "PackedWeight":
        """The weight as a kernel sees it, inside an op."""
        spec = WeightSpec.decode(key)
        return cls(spec, key, operands, spec.shape)

    @property
    def tensors(self) -> list[Tensor]:
        """What the back end's `pack` returned."""
        return self.operands[:-1] if self.spec.has_input_scale else self.operands

    @property
    def input_scale(self) -> Tensor | None:
        return self.operands[-1] if self.spec.has_input_scale else None

    @property
    def device(self) -> torch.device:
        return self.operands[0].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.operands, self.columns) if tensor is not None)

    @property
    def kernel(self) -> str:
        return get_backend(self.spec.backend).describe(self.spec, self.device)

    def __getitem__(self, index: int) -> "PackedWeight":
        """One entry of the first leading axis, without a copy."""
        spec = replace(self.spec, shape=self.spec.shape[1:])
        columns = None if self.columns is None else self.columns[index]
        operands = [tensor[index] for tensor in self.operands]
        return PackedWeight(spec, spec.encode(), operands, self.shape[1:], columns)

    def unpack(self) -> QuantizedTensor:
        """The `QuantizedTensor` that was packed."""
        return replace(
            get_backend(self.spec.backend).unpack(self),
            shape=self.shape,
            input_scheme=self.spec.input_scheme,
            input_scale=self.input_scale,
            columns=self.columns,
        )


Weight = PackedWeight | QuantizedTensor | Tensor
"""What the ops take as a weight."""


def pack(
    weight: QuantizedTensor | Tensor, backend: str | None = None, quantize_activations: bool | None = None
) -> PackedWeight:
    """Lay a weight out for the kernels of its device, or for the named back end.

    By default activations are quantized as the weight declares, where the device does that natively.
    `quantize_activations=False` never quantizes them; `True` also does where a back end only emulates it.
    """
    if isinstance(weight, Tensor):
        weight = QuantizedTensor.from_float(weight)
    backend = backend or default_backend(weight.device)
    kernels = get_backend(backend)
    quantize_input = (
        weight.input_scheme is not None
        and quantize_activations is not False
        and kernels.quantizes_input(weight, bool(quantize_activations))
    )
    spec = WeightSpec.of(weight, backend, quantize_input)
    operands = kernels.pack(replace(weight, shape=spec.shape, input_scale=None, columns=None), spec)
    if weight.input_scale is not None:
        operands = [*operands, weight.input_scale.contiguous()]
    return PackedWeight(spec, spec.encode(), operands, tuple(weight.shape), weight.columns)


def as_packed(weight: Weight) -> PackedWeight:
    """A `QuantizedTensor` is packed on first use, and keeps that copy until its tensors change."""
    return weight if isinstance(weight, PackedWeight) else _pack_once(weight)


@torch.compiler.disable(reason="call qmoe_kernels.pack on the weight outside the compiled function")
def _pack_once(weight: QuantizedTensor | Tensor) -> PackedWeight:
    if isinstance(weight, Tensor):
        return pack(weight)
    versions = [0 if tensor.is_inference() else tensor._version for tensor in weight.tensors().values()]
    state = default_backend(weight.device), versions
    cache = vars(weight)
    if cache.get("_packed_state") != state:
        cache.update(_packed=pack(weight), _packed_state=state)
    return cache["_packed"]
