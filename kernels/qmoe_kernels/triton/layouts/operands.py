"""A matrix as a kernel sees it: an `Operand` of pointers and strides, and a compile-time `OperandFormat`."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from qmoe_kernels.quantizers.rounding import largest_element
from qmoe_kernels.schemes import MXFP4, Element, ScaleCode, Scheme, Shift
from qmoe_kernels.triton.launching.target import Parameters, Target
from qmoe_kernels.triton.layouts import paired, plain
from qmoe_kernels.triton.primitives import codes

STEP = 128
"""The columns of a quantized matrix that one pass of the main loop takes."""

DTYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.uint8: tl.uint8,
}

_ONE_BLOCK = 1 << 30


class Operand(NamedTuple):
    """Matrices [..., rows, columns]. `width` counts a row's stored items, and `outer` scales whole rows.

    In the paired layout a stride counts steps of one band, and a row stride is that of a band.
    """

    codes: Tensor
    scales: Tensor | None
    outer: Tensor | None
    width: int
    matrix_stride: int
    row_stride: int
    column_stride: int
    scale_matrix_stride: int = 0
    scale_row_stride: int = 0
    scale_column_stride: int = 0


@dataclass(frozen=True, eq=False)
class OperandFormat(Parameters):
    """How to read an operand.

    Attributes:
        read: gives one step of some rows as floats of the dtype `work`.
        locate: gives the address of each row's codes for a step.
        decode: the element code's decoder, for this layout.
        depth: the columns in a step. `ragged` says that the last step is partial.
        as_fp8: codes are loaded as FP8, without which they would pass through registers on their way.
        group: the columns of a step that share a scale.
        block_rows, block_steps: the rows and the steps that share their scales.
        late: `read` leaves the scales, one to a row, to be applied to the product.
        carrier, unit, bias, gain: a paired code is laid into a float of the dtype `carrier`, and is worth
            `(float * unit) * gain - bias`. The gain is left for the sums. `folded` scales include the unit.
        pair_scales: decodes two byte scales at once.
        encode_element, encode_scale, largest, has_outer: how activations are quantized to this format.
    """

    target: Target
    read: Any
    locate: Any
    decode: Any
    bits: int
    work: tl.dtype
    depth: int = STEP
    ragged: bool = False
    packing: int = 1
    as_fp8: bool = False

    decode_scale: Any = None
    scale_dtype: tl.dtype = tl.float32
    group: int = STEP
    block_rows: int = 1
    block_steps: int = 1
    late: bool = False

    carrier: tl.dtype = tl.float16
    unit: float = 1.0
    bias: float = 0.0
    gain: float = 1.0
    folded: bool = False
    pair_scales: Any = None
    low_bits: int = 0
    has_zero: bool = False
    has_offset: bool = False

    encode_element: Any = None
    encode_scale: Any = None
    largest: float = 0.0
    has_outer: bool = False

    @property
    def scaled(self) -> bool:
        return self.decode_scale is not None

    @property
    def entries(self) -> int:
        return 1 + (self.has_zero or self.has_offset)

    @property
    def scale_words(self) -> int:
        return STEP // self.group * self.entries * self.scale_dtype.primitive_bitwidth // 32


class _ElementCode(NamedTuple):
    decode_paired: Any
    decode: Any
    encode: Any
    exponent_bias: int | None


_ELEMENTS = {
    Element.FLOAT: _ElementCode(None, codes.decode_float, None, None),
    Element.UINT: _ElementCode(paired.decode_uint, None, None, None),
    Element.E4M3: _ElementCode(paired.decode_e4m3, codes.decode_e4m3, codes.encode_e4m3, 7),
    Element.E2M1: _ElementCode(paired.decode_e2m1, codes.decode_e2m1, codes.encode_e2m1, 1),
}
_SCALES = {
    ScaleCode.NONE: (None, None),
    ScaleCode.FLOAT: (codes.decode_float, codes.encode_float_scale),
    ScaleCode.E4M3: (codes.decode_e4m3, codes.encode_e4m3_scale),
    ScaleCode.E8M0: (codes.decode_e8m0, codes.encode_e8m0_scale),
}
_PAIR_SCALES = {ScaleCode.E4M3: paired.pair_e4m3, ScaleCode.E8M0: paired.pair_e8m0}


def field_widths(bits: int) -> list[int]:
    """The paired layout cuts a code into fields whose widths are powers of two, low bits first."""
    return [width for width in (8, 4, 2, 1) if bits & width]


def is_lifted(scheme: Scheme) -> bool:
    """Whether the paired layout raises each row's scales, so that they carry the codes' unit.

    That saves one product in two. The row scale undoes it. Only a block that is 2^127 times smaller than
    the largest in its row can underflow.
    """
    return scheme == MXFP4


def paired_grid(scheme: Scheme, scale_dtype: torch.dtype) -> tuple[int, int]:
    """The columns of a step, and the steps, that share a scale in the paired layout.

    A row's scales for one step fill whole words, since Triton prefetches nothing smaller.
    """
    entries = 2 if scheme.shift in (Shift.OFFSET, Shift.ZERO_POINT) else 1
    group = math.gcd(scheme.block_k, STEP, STEP * entries * scale_dtype.itemsize // 4)
    return group, 1 if scheme.block_k % STEP else scheme.block_k // STEP or _ONE_BLOCK


@functools.cache
def plain_format(
    scheme: Scheme,
    width: int,
    target: Target,
    work: torch.dtype = torch.float32,
    depth: int = STEP,
    as_fp8: bool = False,
) -> OperandFormat:
    element, (decode_scale, encode_scale) = _ELEMENTS[scheme.element], _SCALES[scheme.scale_code]
    return OperandFormat(
        target,
        plain.read,
        plain.locate,
        element.decode,
        scheme.bits,
        DTYPES[work],
        depth,
        ragged=width % depth != 0,
        packing=2 if scheme.bits == 4 else 1,
        as_fp8=as_fp8 and scheme.element is Element.E4M3 and not target.has_fnuz,
        decode_scale=decode_scale,
        scale_dtype=tl.float32 if scheme.scale_code is ScaleCode.FLOAT else tl.uint8,
        group=math.gcd(scheme.block_k, STEP),
        block_rows=scheme.block_n or _ONE_BLOCK,
        block_steps=max(scheme.block_k // STEP, 1) if scheme.block_k else _ONE_BLOCK,
        encode_element=element.encode,
        encode_scale=encode_scale,
        largest=largest_element(scheme),
        has_outer=scheme.scale_code in (ScaleCode.NONE, ScaleCode.E4M3) and not scheme.is_float,
    )


@functools.cache
def paired_format(
    scheme: Scheme, scale_dtype: torch.dtype, target: Target, work: torch.dtype, late: bool
) -> OperandFormat:
    element = _ELEMENTS[scheme.element]
    carrier = tl.bfloat16 if work == torch.bfloat16 or scheme.element is Element.E2M1 else tl.float16
    pair_scales = _PAIR_SCALES.get(scheme.scale_code) if work == torch.bfloat16 else None
    carried = pair_scales is paired.pair_e4m3
    bias = 2.0 ** (scheme.bits - 1) if scheme.shift is Shift.SYMMETRIC else 0.0
    # The gain keeps the unit, or the largest folded scale, within bfloat16's range.
    if element.exponent_bias is not None:
        worth, gain = 2.0 ** (carrier.exponent_bias - element.exponent_bias), 256.0 if carried else 1.0
    elif carrier == tl.bfloat16:
        worth, gain = 2.0**133, 64.0
    else:
        worth, gain, bias = 1.0, 1.0, bias + 1024
    group, block_steps = paired_grid(scheme, scale_dtype)
    return replace(
        plain_format(scheme, STEP, target, work),
        read=paired.read,
        locate=paired.locate,
        decode=element.decode_paired,
        scale_dtype=DTYPES[scale_dtype],
        group=group,
        block_steps=block_steps,
        late=late,
        carrier=carrier,
        unit=worth / gain,
        gain=gain,
        folded=carried or is_lifted(scheme),
        pair_scales=pair_scales,
        bias=bias,
        low_bits=field_widths(scheme.bits)[0],
        has_zero=scheme.shift is Shift.ZERO_POINT,
        has_offset=scheme.shift is Shift.OFFSET,
    )
