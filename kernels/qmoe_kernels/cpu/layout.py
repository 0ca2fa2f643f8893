"""Packing weights into bands of 16 rows. csrc/format.h describes the layout."""

import ctypes
import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.cpu import library, pages
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.schemes import AFFINE_BITS, BLOCK_ALIGNMENT, Element, ScaleCode, Scheme, Shift
from qmoe_kernels.tensor import QuantizedTensor

_BAND = 16
_MAX_SPAN = 128
_CACHE_LINE = 64

# The enumerations of csrc/format.h. Float scales are numbered by their dtype.
_ELEMENTS = {Element.FLOAT: 0, Element.UINT: 1, Element.E4M3: 2, Element.E2M1: 3}
_SCALE_CODES = {ScaleCode.E4M3: 3, ScaleCode.E8M0: 4, ScaleCode.NONE: 5}
_SHIFTS = {Shift.NONE: 0, Shift.OFFSET: 1, Shift.SYMMETRIC: 2, Shift.ZERO_POINT: 3}
_WIDTHS = {Element.FLOAT: (0,), Element.UINT: AFFINE_BITS, Element.E4M3: (8,), Element.E2M1: (4,)}

PRODUCTS = ("float32", "bfloat16", "int16", "int8")
"""`Product` in csrc/products.h."""

_pack = library.function("qmoe_pack", "ppppp")
_unpack = library.function("qmoe_unpack", "ppppp")
_measure_powers = library.function("qmoe_measure_powers", "pp")
_product = library.function("qmoe_product", "piip")


class Format(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("element", "scale", "shift", "bits", "matrices", "rows", "columns", "block_n", "block_k"),
            *("span", "scale_bytes", "header_bytes", "band_bytes", "power_bytes", "weight_only"),
        )
    )


def _span(scheme: Scheme) -> int:
    """The longest run of columns, up to the kernels' limit, that never crosses a block's edge."""
    return next(span for span in range(_MAX_SPAN, 0, -BLOCK_ALIGNMENT) if scheme.block_k % span == 0)


@functools.cache
def format_of(spec: WeightSpec) -> Format:
    scheme, (*lead, rows, columns) = spec.scheme, spec.shape
    shiftable = scheme.element is Element.UINT and scheme.scale_code is ScaleCode.FLOAT
    if scheme.bits not in _WIDTHS[scheme.element] or (scheme.shift is not Shift.NONE and not shiftable):
        raise QmoeError(f"the CPU kernels cannot run {scheme!r}")
    is_float = scheme.is_float or scheme.scale_code is ScaleCode.FLOAT
    scale_bytes = spec.scale_dtype.itemsize if is_float or scheme.scale_code is not ScaleCode.NONE else 0
    header_bytes = _BAND * (
        scale_bytes + {Shift.OFFSET: scale_bytes, Shift.ZERO_POINT: 1}.get(scheme.shift, 0)
    )
    span = _span(scheme)
    code_bytes = _BAND * scheme.row_bytes(columns + -columns % BLOCK_ALIGNMENT)
    spans = math.ceil(columns / span)
    has_powers = rows > 0 and scheme.element in (Element.UINT, Element.E2M1)
    return Format(
        _ELEMENTS[scheme.element],
        library.DTYPES[spec.scale_dtype] if is_float else _SCALE_CODES[scheme.scale_code],
        _SHIFTS[scheme.shift],
        scheme.bits,
        math.prod(lead),
        rows,
        columns,
        scheme.block_n or max(rows, 1),
        scheme.block_k or max(columns, 1),
        span,
        scale_bytes,
        header_bytes,
        spans * header_bytes + code_bytes,
        math.ceil(spans * span / _CACHE_LINE) * _CACHE_LINE * has_powers,
        spec.quantize_activations is False,
    )


def packed_shape(spec: WeightSpec) -> tuple[int, ...]:
    if spec.scheme.is_float:
        return spec.shape
    form = format_of(spec)
    return *spec.shape[:-2], 2, math.ceil(form.rows / (2 * _BAND)) * form.band_bytes + form.power_bytes


def product_of(spec: WeightSpec, dtype: torch.dtype) -> str:
    """What activations of `dtype` are multiplied in, by a model's experts or linear layers."""
    out = torch.empty((), dtype=torch.int64, device="cpu")
    _product(*_addresses(spec), library.DTYPES[dtype], True, out.data_ptr())
    return PRODUCTS[int(out)]


def describe(spec: WeightSpec, device: torch.device) -> str:
    wide, narrow = product_of(spec, torch.float16), product_of(spec, torch.bfloat16)
    return f"C++ {library.isa()}, {wide} products" + f" ({narrow} for bfloat16)" * (narrow != wide)


def _addresses(spec: WeightSpec, *tensors: Tensor | None) -> list[int | None]:
    return [ctypes.addressof(format_of(spec)), *(None if t is None else t.data_ptr() for t in tensors)]


def pack(weight: QuantizedTensor, spec: WeightSpec) -> list[Tensor]:
    """The two streams of bands [..., 2, bytes] or the float values, then the row scale if there is one."""
    if weight.device.type not in ("cpu", "meta"):
        raise QmoeError(f"the CPU kernels cannot run a weight on {weight.device}")
    packed, shape = weight.codes, packed_shape(spec)
    if packed.is_meta or 0 in shape:
        packed = packed.new_empty(shape)
    elif spec.scheme.is_float:
        packed = packed.contiguous()
    else:
        write_bands(weight, spec, packed := pages.allocate(math.prod(shape)).view(shape))
    return [packed] if weight.row_scale is None else [packed, weight.row_scale.contiguous()]


def write_bands(weight: QuantizedTensor, spec: WeightSpec, packed: Tensor) -> None:
    """Fill contiguous bytes of `packed_shape` from a quantized weight on the CPU."""
    fields = {name: tensor.contiguous() for name, tensor in weight.tensors().items()}
    shifts = fields.get("offset", fields.get("zero"))
    _pack(*_addresses(spec, packed, fields["codes"], fields.get("scale"), shifts))
    _measure_powers(*_addresses(spec, packed))


def unpack(weight: PackedWeight) -> QuantizedTensor:
    spec, packed = weight.spec, weight.tensors[0].contiguous()
    if packed.ndim > len(spec.shape):
        # Version 0.1.0 pickled the bands without their powers, as [..., 2, ceil(N / 32), bytes].
        packed = F.pad(packed.flatten(-2), (0, format_of(spec).power_bytes))
    scheme, (*lead, rows, columns) = spec.scheme, spec.shape
    row_scale = weight.tensors[1] if spec.has_row_scale else None
    if scheme.is_float:
        return QuantizedTensor(scheme, spec.shape, packed, row_scale=row_scale)

    def blocks(present: bool, dtype: torch.dtype) -> Tensor | None:
        return packed.new_zeros((*lead, *scheme.grid(rows, columns)), dtype=dtype) if present else None

    codes = packed.new_empty((*lead, rows, scheme.row_bytes(columns)))
    scale = blocks(scheme.scale_code is not ScaleCode.NONE, spec.scale_dtype)
    zero = blocks(scheme.shift is Shift.ZERO_POINT, torch.uint8)
    offset = blocks(scheme.shift is Shift.OFFSET, spec.scale_dtype)
    if packed.is_cpu and packed.numel():
        _unpack(*_addresses(spec, packed, codes, scale, offset if zero is None else zero))
    return QuantizedTensor(scheme, spec.shape, codes, scale, zero, offset, row_scale)
