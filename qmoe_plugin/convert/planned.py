"""A source weight as it will be written: kept, carried over with its codes, or quantized when it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qmoe_kernels import QuantizedTensor, Scheme, quantize
from qmoe_kernels.codes import E4M3_MAX
from qmoe_kernels.quantizers import InputMoments, quantize_together
from qmoe_kernels.quantizers.driver import check_finite
from qmoe_kernels.quantizers.rounding import has_tensor_scale, largest_element, round_up
from qmoe_kernels.quantizers.search import is_searched
from qmoe_kernels.schemes import FP8_TENSOR, NVFP4, Element, ScaleCode, Shift
from qmoe_plugin.checkpoint import StoredWeight
from qmoe_plugin.checkpoint.fields import word_count
from qmoe_plugin.checkpoint.matrix import take_part
from qmoe_plugin.checkpoint.stored import values_of
from qmoe_plugin.checkpoint.writers.base import with_offset
from qmoe_plugin.loading.builder import naming
from qmoe_plugin.loading.fused import Fused

STATIC_INPUT_SCHEMES = (FP8_TENSOR, NVFP4)
"""Activation schemes whose tensor-wide scale is stored, and so has to be calibrated."""

_SHAPE_OR_TENSOR_SCALES = 16


def stored_bytes(scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
    """The size of a matrix on disk, where float scales have `dtype`. It may be a few bytes less."""
    rows, width = shape
    if scheme.is_float:
        return rows * width * dtype.itemsize
    down, across = scheme.grid(rows, width)
    scale = 1 if scheme.scale_code in (ScaleCode.E4M3, ScaleCode.E8M0) else dtype.itemsize
    if scheme.shift is Shift.OFFSET:
        return rows * scheme.row_bytes(width) + 2 * down * across * scale
    zeros = 4 * word_count(rows, scheme.bits) * across if scheme.shift is Shift.ZERO_POINT else 0
    return rows * scheme.row_bytes(width) + down * across * scale + zeros + _SHAPE_OR_TENSOR_SCALES


def keeps_codes(source: Scheme, target: Scheme) -> bool:
    """Whether the target's codes and scales can be the source's."""
    general = {Shift.SYMMETRIC: (Shift.ZERO_POINT, Shift.OFFSET), Shift.ZERO_POINT: (Shift.OFFSET,)}
    return target in (source, *(replace(source, shift=shift) for shift in general.get(source.shift, ())))


@dataclass(frozen=True)
class Rounding:
    """How new codes are made. `dtype` is the model's, and `fp8_scale_dtype` that of E4M3's on disk."""

    device: torch.device
    dtype: torch.dtype
    fp8_scale_dtype: torch.dtype
    search: bool

    def scale_dtype(self, scheme: Scheme) -> torch.dtype:
        return self.fp8_scale_dtype if scheme.element is Element.E4M3 else self.dtype


@dataclass(frozen=True)
class PlannedWeight:
    """A `StoredWeight` in its new scheme.

    Attributes:
        carried: whether the source's codes stay as they are.
        fixed_peak: what a tensor-wide scale is set for, if not the peak of `fused`.
    """

    source: StoredWeight
    scheme: Scheme
    input_scheme: Scheme | None
    carried: bool
    rounding: Rounding
    fused: Fused
    fixed_peak: float | None = None
    act_order: bool = False

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    @property
    def nbytes(self) -> int:
        if not self.carried:
            return stored_bytes(self.scheme, self.shape, self.rounding.scale_dtype(self.scheme))
        if self.scheme.is_float:
            return self.source.nbytes
        # Carried scales keep their dtype, which only the source's size tells.
        single = self.source.nbytes + _SHAPE_OR_TENSOR_SCALES >= stored_bytes(
            self.source.scheme, self.shape, torch.float32
        )
        return stored_bytes(self.scheme, self.shape, torch.float32 if single else torch.float16)

    @property
    def is_rounded(self) -> bool:
        return not self.carried and not self.scheme.is_float

    @property
    def needs_input_scale(self) -> bool:
        inherited = self.carried and self.input_scheme == self.source.input_scheme
        return self.input_scheme in STATIC_INPUT_SCHEMES and not inherited

    def read(self, rows: range | None = None, columns: range | None = None) -> QuantizedTensor:
        return take_part(self.make(), rows, columns).to("cpu")

    def make(self, input_peak: float = 0.0) -> QuantizedTensor:
        """The weight, rounded without data. Static activation scales are set for `input_peak`."""
        with naming(self.name):
            source = self.source.read()
            made = self._carry(source) if self.carried else self._round(source)
        return self.with_activations(made, source, input_peak)

    @property
    def peak(self) -> float | None:
        """What its tensor-wide scale is set for, if it has one."""
        return (self.fixed_peak or self.fused.peak) if has_tensor_scale(self.scheme) else None

    def with_activations(
        self, made: QuantizedTensor, source: QuantizedTensor, input_peak: float
    ) -> QuantizedTensor:
        """`made`, declaring the activations that the plan gives it."""
        input_scale = source.input_scale if self.input_scheme in STATIC_INPUT_SCHEMES else None
        if self.needs_input_scale:
            assert self.input_scheme is not None
            reach = largest_element(self.input_scheme) * (E4M3_MAX if self.input_scheme == NVFP4 else 1)
            dtype = torch.float32 if self.input_scheme == NVFP4 else self.rounding.fp8_scale_dtype
            input_scale = round_up(torch.tensor(input_peak / reach), dtype) * (input_peak > 0)
        return replace(made, input_scheme=self.input_scheme, input_scale=input_scale)

    def _carry(self, source: QuantizedTensor) -> QuantizedTensor:
        if self.scheme.shift is source.scheme.shift:
            return source
        if self.scheme.shift is Shift.OFFSET:
            return with_offset(source)
        zero = torch.full(self.scheme.grid(*self.shape), 2 ** (self.scheme.bits - 1), dtype=torch.uint8)
        return replace(source, scheme=self.scheme, zero=zero)

    def _round(self, source: QuantizedTensor) -> QuantizedTensor:
        scheme, rounding = self.scheme, self.rounding
        if scheme.is_float:
            return QuantizedTensor.from_float(source.dequantize(rounding.dtype))
        values, importance = values_of(source.to(rounding.device)), None
        if rounding.search and len(self.fused.weights) > 1 and is_searched(scheme):
            importance = self.fused.importance(self.source, values)
        return quantize(
            values,
            scheme,
            search=rounding.search,
            importance=importance,
            scale_dtype=rounding.dtype,
            peak=self.peak,
        )


def round_for_inputs(
    weights: Sequence[PlannedWeight],
    inputs: Sequence[InputMoments],
    input_peaks: Sequence[float],
    changed: Mapping[str, Tensor],
) -> list[QuantizedTensor]:
    """As `make`, but for the least error on each one's inputs. The weights have one scheme and shape.

    `changed` has values to round in place of the source's, by name.
    """
    scheme, rounding, sources, values = weights[0].scheme, weights[0].rounding, [], []
    for weight in weights:
        with naming(weight.name):
            sources.append(weight.source.read())
            is_changed = weight.name in changed
            values.append(changed[weight.name] if is_changed else values_of(sources[-1].to(rounding.device)))
            check_finite(values[-1])
    made = quantize_together(values, scheme, inputs, rounding.dtype, [weight.peak for weight in weights])
    return list(map(PlannedWeight.with_activations, weights, made, sources, input_peaks))
