"""The one form in which every dialect describes a stored matrix, and how a part of it is read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from qmoe_kernels import QmoeError, QuantizedTensor, Scheme
from qmoe_kernels.codes import decode_scales, pack_bits, unpack_bits
from qmoe_kernels.schemes import FP8_TENSOR, NVFP4, Element, ScaleCode, Shift
from qmoe_kernels.shards import from_grouped_columns, take_columns, take_rows
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.fields import (
    WORD_RUN,
    Fields,
    PackedOutputs,
    as_bytes,
    as_slice,
    read_streams,
    to_unsigned,
    word_count,
)
from qmoe_plugin.checkpoint.modules import expect
from qmoe_plugin.checkpoint.raw import RawTensor
from qmoe_plugin.checkpoint.values import finite, plausible, without_nan_codes

E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_SCALE_DTYPES = {
    ScaleCode.FLOAT: FLOAT_DTYPES,
    ScaleCode.E4M3: (torch.uint8, torch.float8_e4m3fn),
    ScaleCode.E8M0: E8M0_DTYPES,
}


@dataclass(frozen=True)
class Factor:
    """A float scale for a whole tensor or for each row, and how to make a multiplier of it."""

    values: RawTensor
    to_multiplier: Callable[[Tensor], Tensor] = torch.Tensor.float

    def check(self, rows: int) -> None:
        if self.values.dtype not in FLOAT_DTYPES or self._flat.shape not in ((), (rows,)):
            wanted = "one float" if rows == 1 else f"one float, or one for each of {rows} rows"
            raise QmoeError(f"{self.values.name}: expected {wanted}, found {self.values}")

    @property
    def _flat(self) -> RawTensor:
        return self.values.view(torch.squeeze)

    def read(self, rows: range) -> Tensor:
        flat = self._flat
        stored = flat[as_slice(rows)].read() if flat.shape else flat.read().repeat(len(rows))
        return finite(self.to_multiplier(stored.float()), flat.name)


@dataclass(frozen=True)
class StoredMatrix:
    """Where each term of a `QuantizedTensor` lies on disk. Building one checks every shape and dtype.

    Attributes:
        codes: [N, words], each row a bit stream in words of any size; or the codes in another packing.
        scale, offset: one for each block. E8M0 codes may stand in for float scales.
        zero: one for each block. A symmetric scheme may have them too, and they must then agree with it.
        groups: int32 [K], the block column of each input.
        scale_divides: whether `scale` holds divisors.
        signed, signed_zero: whether codes, and zero points, are in two's complement.
        fillers: stored tensors that the format has no use for. They must be empty or hold only zeros.
    """

    name: str
    shape: tuple[int, int]
    scheme: Scheme
    codes: RawTensor | Fields
    scale: RawTensor | None = None
    zero: Fields | None = None
    offset: RawTensor | None = None
    row_scale: Factor | None = None
    input_scheme: Scheme | None = None
    input_scale: Factor | None = None
    groups: RawTensor | None = None
    scale_divides: bool = False
    signed: bool = False
    signed_zero: bool = False
    fillers: tuple[RawTensor, ...] = ()

    def __post_init__(self) -> None:
        (rows, width), scheme = self.shape, self.scheme
        grid = scheme.grid(rows, width)
        if isinstance(self.codes, RawTensor) and not scheme.is_float:
            words = word_count(width, scheme.bits, self.codes.dtype.itemsize)
            expect(self.codes, (self.codes.dtype,), (rows, words))
        if self.scale:
            coded = E8M0_DTYPES if scheme.element is Element.E4M3 else ()
            expect(self.scale, dict.fromkeys(_SCALE_DTYPES[scheme.scale_code] + coded), grid)
            if self.offset:
                expect(self.offset, (self.scale.dtype,), grid)
        for fields, shape in ((self.codes, self.shape), (self.zero, grid)):
            if isinstance(fields, Fields):
                dtype = torch.int32 if isinstance(fields, PackedOutputs) else fields.words.dtype
                expect(fields.words, (dtype,), fields.shape_for(*shape))
        if self.groups:
            expect(self.groups, (torch.int32, torch.int64), (width,))
        if self.row_scale:
            self.row_scale.check(rows)
        if self.input_scale:
            self.input_scale.check(1)

    @property
    def sources(self) -> list[RawTensor]:
        """The stored tensors that it reads."""
        packed = [part.words for part in (self.codes, self.zero) if isinstance(part, Fields)]
        factors = [factor.values for factor in (self.row_scale, self.input_scale) if factor]
        plain = [x for x in (self.codes, self.scale, self.offset, self.groups) if isinstance(x, RawTensor)]
        return [*plain, *packed, *factors, *self.fillers]

    @property
    def nbytes(self) -> int:
        return sum(source.nbytes for source in self.sources)

    @cached_property
    def act_order(self) -> bool:
        if self.groups is None or not self.scheme.block_k:
            return False
        groups, count = self.groups.read(), self.scheme.grid(*self.shape)[1]
        if (groups == -1).all():  # How compressed-tensors says that there is no order.
            return False
        if groups.min() < 0 or groups.max() >= count:
            raise QmoeError(
                f"{self.groups.name} names groups {groups.min()} to {groups.max()}, expected 0 to {count - 1}"
            )
        return bool((groups != torch.arange(len(groups), device="cpu") // self.scheme.block_k).any())

    def read(self, rows: range | None = None, columns: range | None = None) -> QuantizedTensor:
        rows, columns = _within(self.name, rows, self.shape[0]), _within(self.name, columns, self.shape[1])
        # Read the enclosing window whose corner is on a block's and a word's edge, then trim it.
        top = rows.start - rows.start % (self.scheme.block_n or 1)
        left = columns.start - columns.start % math.lcm(self.scheme.block_k or 1, WORD_RUN)
        window_rows = range(top, rows[-1] + 1 if rows else rows.start)
        window_columns = range(left, min(columns.stop + -columns.stop % WORD_RUN, self.shape[1]))
        kept_columns = range(columns.start - left, columns.stop - left)
        codes = self._read_codes(window_rows, window_columns)
        if self.groups and self.act_order:
            terms = self._read_terms(window_rows, range(self.shape[1]))
            codes = unpack_bits(codes, self.scheme.bits, kept_columns.stop)[:, kept_columns.start :]
            groups = self.groups[as_slice(columns)].read()
            window = from_grouped_columns(self.scheme, codes, groups, input_scheme=self.input_scheme, **terms)
        else:
            shape = (len(window_rows), len(window_columns))
            terms = self._read_terms(window_rows, window_columns)
            window = QuantizedTensor(self.scheme, shape, codes, input_scheme=self.input_scheme, **terms)
            window = take_columns(window, kept_columns)
        part = take_rows(window, range(rows.start - top, rows.stop - top, rows.step))
        return plausible(part, self.sources[0].name if self.scheme.is_float else self.name)

    def _read_codes(self, rows: range, columns: range) -> Tensor:
        codes = self._read_stream(rows, columns)
        return to_unsigned(codes, self.scheme.bits, len(columns)) if self.signed else codes

    def _read_stream(self, rows: range, columns: range) -> Tensor:
        bits = self.scheme.bits
        if isinstance(self.codes, Fields):
            return pack_bits(self.codes.read(rows, columns).contiguous(), bits)
        if self.scheme.is_float:
            return self.codes[as_slice(rows), as_slice(columns)].read()
        stream = as_bytes(read_streams(self.codes, bits, rows, columns))
        codes = stream[:, : self.scheme.row_bytes(len(columns))].contiguous()
        return without_nan_codes(codes, self.codes.name) if self.scheme.element is Element.E4M3 else codes

    def _read_terms(self, rows: range, columns: range) -> dict[str, Tensor]:
        scheme, terms = self.scheme, {}
        down, across = _blocks(rows, scheme.block_n), _blocks(columns, scheme.block_k)
        blocks = as_slice(down), as_slice(across)
        if self.scale:
            terms["scale"] = _read_scales(self.scale[blocks], scheme.scale_code, self.scale_divides)
        if self.offset:
            terms["offset"] = finite(self.offset[blocks].read(), self.offset.name)
        if self.zero:
            zero = self.zero.read(down, across)
            zero = zero ^ 2 ** (scheme.bits - 1) if self.signed_zero else zero
            if scheme.shift is Shift.ZERO_POINT:
                terms["zero"] = zero
            else:
                _check_symmetric(self.zero, zero)
        for filler in self.fillers:
            if filler.read().float().any():
                raise QmoeError(f"{filler.name} is not all zeros, but {scheme} weights have no such term")
        if self.row_scale:
            terms["row_scale"] = self.row_scale.read(rows)
        if self.input_scheme in (FP8_TENSOR, NVFP4):
            # Zero asks for a dynamic scale, and lets an expert that was never calibrated stack with the rest.
            unset = torch.zeros((), dtype=torch.float32, device="cpu")
            terms["input_scale"] = self.input_scale.read(range(1))[0] if self.input_scale else unset
        return terms


@dataclass(frozen=True)
class StoredRows:
    """Some rows of a stored matrix, such as the gate half of a fused one."""

    name: str
    matrix: StoredMatrix
    rows: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.matrix.shape[1]

    @property
    def scheme(self) -> Scheme:
        scheme = self.matrix.scheme
        if scheme.block_n <= 1:
            return scheme
        return replace(
            scheme, block_n=math.gcd(scheme.block_n, self.rows.start) if self.rows.step == 1 else 1
        )

    @property
    def input_scheme(self) -> Scheme | None:
        return self.matrix.input_scheme

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes * len(self.rows) // max(self.matrix.shape[0], 1)

    @property
    def act_order(self) -> bool:
        return self.matrix.act_order

    def read(self, rows: range | None = None, columns: range | None = None) -> QuantizedTensor:
        return self.matrix.read(self.rows[as_slice(_within(self.name, rows, len(self.rows)))], columns)


@dataclass(frozen=True)
class DerivedWeight:
    """A matrix that is in memory, or is computed from stored ones. `compute` takes what `read` takes."""

    name: str
    shape: tuple[int, int]
    scheme: Scheme
    input_scheme: Scheme | None
    nbytes: int
    compute: Callable[[range | None, range | None], QuantizedTensor]
    act_order: bool = False

    def read(self, rows: range | None = None, columns: range | None = None) -> QuantizedTensor:
        return self.compute(rows, columns)


def take_part(weight: QuantizedTensor, rows: range | None, columns: range | None) -> QuantizedTensor:
    """What `StoredWeight.read` gives for these rows and columns of a weight in memory."""
    weight = weight if rows is None else take_rows(weight, rows)
    return weight if columns is None else take_columns(weight, columns)


def _within(name: str, run: range | None, length: int) -> range:
    if run is None:
        return range(length)
    if not run:
        start = min(run.start, length)
        return range(start, start)
    if run.start < 0 or run.step < 1 or run[-1] >= length:
        raise QmoeError(f"{name}: cannot read {run} along an axis of length {length}")
    return run


def _blocks(run: range, size: int) -> range:
    return range(run.start // size, -(-run.stop // size)) if size else range(1)


def _check_symmetric(stored: Fields, zero: Tensor) -> None:
    """Symmetric codes have one meaning. Writers store the middle as in GPTQ v1 or v2, or leave zeros."""
    middle, shift = 2 ** (stored.bits - 1), isinstance(stored, PackedOutputs) and stored.one_less
    if not any((zero == value).all() for value in (middle + shift, middle + shift - 1, shift)):
        raise QmoeError(
            f"{stored.words.name} holds the zero point {zero[zero != middle][0]}, but the config "
            f"declares symmetric weights, whose zero point is {middle}"
        )


def _read_scales(stored: RawTensor, code: ScaleCode, divide: bool) -> Tensor:
    scales = stored.read()
    if scales.dtype in FLOAT_DTYPES:
        return finite(scales.float().reciprocal() if divide else scales, stored.name)
    scales = scales.view(torch.uint8)
    if code is ScaleCode.E4M3:
        return without_nan_codes(scales, stored.name)
    if (scales == 0xFF).any():
        raise QmoeError(f"{stored.name} holds 0xFF, which is NaN in E8M0; the checkpoint is damaged")
    return decode_scales(scales, ScaleCode.E8M0) if code is ScaleCode.FLOAT else scales
