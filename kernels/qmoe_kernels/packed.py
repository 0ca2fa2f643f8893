"""A weight in the layout of one back end's kernels."""

import ast
import functools
import math
import operator
import pickle
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from qmoe_kernels.backends import OFFLOADED, default_backend, load_backend
from qmoe_kernels.compat import tensors_come_last, write_count
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.schemes import Element, ScaleCode, Scheme, Shift
from qmoe_kernels.tensor import QuantizedTensor

UNPACKED = "unpacked"
"""In place of a back end: the operands are a `QuantizedTensor`'s own tensors."""


@dataclass(frozen=True)
class WeightSpec:
    """Everything about a packed weight except its values.

    `shape` is the stored shape. `scale_dtype` is the dtype of scales and offsets, or of float values.
    `quantize_activations` is as for `pack`, but it is `True` just if the kernels do use `input_scheme`.
    """

    backend: str
    scheme: Scheme
    shape: tuple[int, ...]
    scale_dtype: torch.dtype
    has_row_scale: bool = False
    input_scheme: Scheme | None = None
    has_input_scale: bool = False
    quantize_activations: bool | None = None

    @classmethod
    def of(
        cls, weight: QuantizedTensor, backend: str, quantize_activations: bool | None = None
    ) -> "WeightSpec":
        return cls(
            backend,
            weight.scheme,
            tuple(weight.stored_shape),
            weight.scale_dtype,
            weight.row_scale is not None,
            weight.input_scheme,
            weight.input_scale is not None,
            quantize_activations,
        )

    def encode(self) -> str:
        """The spec as text, which is how it crosses a torch op's boundary. `torch.compile` can trace this."""
        schemes = [
            f"{part.element.value},{part.bits},{part.scale_code.value},{part.block_n},{part.block_k},{part.shift.value}"
            if part is not None
            else ""
            for part in (self.scheme, self.input_scheme)
        ]
        shape = ",".join([str(operator.index(size)) for size in self.shape])
        flags = [str(flag) for flag in (self.has_row_scale, self.has_input_scale, self.quantize_activations)]
        return ";".join([self.backend, *schemes, shape, str(self.scale_dtype), *flags])

    @staticmethod
    @functools.cache
    def decode(text: str) -> "WeightSpec":
        def scheme(element: str, bits: str, code: str, block_n: str, block_k: str, shift: str) -> Scheme:
            return Scheme(
                Element(element), int(bits), ScaleCode(code), int(block_n), int(block_k), Shift(shift)
            )

        backend, weights, inputs, shape, dtype, *flags = text.split(";")
        has_row_scale, has_input_scale, quantize_activations = map(ast.literal_eval, flags)
        return WeightSpec(
            backend,
            scheme(*weights.split(",")),
            tuple(map(int, shape.split(","))),
            getattr(torch, dtype.removeprefix("torch.")),
            has_row_scale,
            scheme(*inputs.split(",")) if inputs else None,
            has_input_scale,
            quantize_activations,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.1.0 pickled `quantize_activations` as one or two flags."""
        used, forbidden = state.pop("quantize_input", False), state.pop("weight_only", False)
        vars(self).update({"quantize_activations": used or (False if forbidden else None)} | state)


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
        weight = cls(spec, key, operands, spec.shape)
        return _pack_once(weight) if spec.backend == UNPACKED else weight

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
        return load_backend(self.spec.backend).describe(self.spec, self.device)

    def __getitem__(self, index: int) -> "PackedWeight":
        """One entry of the first leading axis, without a copy."""
        spec = replace(self.spec, shape=self.spec.shape[1:])
        columns = None if self.columns is None else self.columns[index]
        operands = [tensor[index] for tensor in self.operands]
        return PackedWeight(spec, spec.encode(), operands, self.shape[1:], columns)

    def flatten(self) -> "PackedWeight":
        """The same weight as [matrices, N, K], without a copy."""
        lead, count = len(self.shape) - 2, math.prod(self.shape[:-2])
        spec = replace(self.spec, shape=(count, *self.spec.shape[-2:]))
        columns = None if self.columns is None else self.columns.reshape(count, spec.shape[2])
        operands = [tensor.view(count, *tensor.shape[lead:]) for tensor in self.operands]
        return PackedWeight(spec, spec.encode(), operands, (count, *self.shape[-2:]), columns)

    def unpack(self) -> QuantizedTensor:
        """The `QuantizedTensor` that was packed."""
        return replace(
            load_backend(self.spec.backend).unpack(self),
            shape=self.shape,
            input_scheme=self.spec.input_scheme,
            input_scale=self.input_scale,
            columns=self.columns,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the portable weight, which is packed again for the device that it is loaded on."""
        weight, backend = self.unpack(), OFFLOADED.get(self.spec.backend, self.spec.backend)
        chosen = None if backend == default_backend(self.device) else backend
        stored = pickle.dumps(weight) if tensors_come_last() else weight
        return _unpickle, (stored, chosen, self.spec.quantize_activations)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Version 0.1.0 pickled the packed tensors."""
        fresh = PackedWeight(**state[1]).repacked()
        for name in state[1]:
            setattr(self, name, getattr(fresh, name))

    def repacked(self) -> "PackedWeight":
        """In today's layout, from the layout of any release."""
        if tensors_come_last():
            raise QmoeError("save this pickle again in torch's default format, with the qmoe that wrote it")
        weight = replace(self, key=self.spec.encode()).unpack()
        return pack(weight, self.spec.backend, self.spec.quantize_activations)


def _unpickle(stored: QuantizedTensor | bytes, backend: str | None, quantize: bool | None) -> PackedWeight:
    return pack(pickle.loads(stored) if isinstance(stored, bytes) else stored, backend, quantize)


Weight = PackedWeight | QuantizedTensor | Tensor
"""What the ops take as a weight."""


def pack(
    weight: QuantizedTensor | Tensor, backend: str | None = None, quantize_activations: bool | None = None
) -> PackedWeight:
    """Lay a weight out for the kernels of its device, or for the named back end.

    By default activations are quantized as the weight declares, where the device does that natively, and
    the CPU's MoE kernel may round them to int8. `quantize_activations=False` forbids both. `True` follows the
    declaration also where a back end only emulates it.
    """
    if isinstance(weight, Tensor):
        weight = QuantizedTensor.from_float(weight)
    backend = OFFLOADED.get(backend, backend) if backend else default_backend(weight.device)
    kernels = load_backend(backend)
    if quantize_activations is not False:
        used = weight.input_scheme is not None and kernels.quantizes_input(weight, bool(quantize_activations))
        quantize_activations = used or None
    spec = WeightSpec.of(weight, backend, quantize_activations)
    operands = kernels.pack(replace(weight, shape=spec.shape, input_scale=None, columns=None), spec)
    if weight.input_scale is not None:
        operands = [*operands, weight.input_scale.contiguous()]
    return PackedWeight(spec, spec.encode(), operands, tuple(weight.shape), weight.columns)


def as_packed(weight: Weight) -> PackedWeight:
    """A `QuantizedTensor` is packed on first use, and keeps that copy until its tensors change.

    Packing cannot be traced, so under `torch.compile` it is left to the op, at run time.
    """
    if isinstance(weight, PackedWeight):
        return weight
    if isinstance(weight, Tensor):
        weight = QuantizedTensor.from_float(weight)
    spec = WeightSpec.of(weight, UNPACKED)
    operands = [tensor for name, tensor in weight.tensors().items() if name != "columns"]
    loose = PackedWeight(spec, spec.encode(), operands, tuple(weight.shape), weight.columns)
    return (
        loose
        if torch.compiler.is_compiling()
        else replace(_pack_once(loose), shape=loose.shape, columns=loose.columns)
    )


def from_fields(spec: WeightSpec, tensors: list[Tensor]) -> QuantizedTensor:
    """A weight from its own tensors, in field order."""
    present = {
        "codes": True,
        "scale": spec.scheme.scale_code is not ScaleCode.NONE,
        "zero": spec.scheme.shift is Shift.ZERO_POINT,
        "offset": spec.scheme.shift is Shift.OFFSET,
        "row_scale": spec.has_row_scale,
    }
    fields = dict(zip(filter(present.get, present), tensors, strict=True))
    return QuantizedTensor(spec.scheme, spec.shape, **fields)  # type: ignore[arg-type]


_packed_copies = WeakIdKeyDictionary()


def _pack_once(loose: PackedWeight) -> PackedWeight:
    """The copy is kept for as long as the codes live."""
    codes, spec = loose.operands[0], loose.spec
    places = [(part.data_ptr(), part.stride(), write_count(part)) for part in loose.operands]
    state = default_backend(loose.device), loose.key, places
    if (known := _packed_copies.get(codes)) is not None and known[0] == state:
        return known[1]
    # Aliases keep the addresses from being reused, without keeping the codes alive.
    aliases = replace(loose, operands=[part.detach() for part in loose.operands])
    weight = from_fields(spec, aliases.tensors)
    packed = pack(replace(weight, input_scheme=spec.input_scheme, input_scale=aliases.input_scale))
    if not spec.scheme.is_float:
        _packed_copies[codes] = state, packed, aliases
    return packed
