"""Packing a weight for the kernels, and back.

Float weights, and weights that meet quantized activations, keep the plain layout. The others are paired:
codes become int32 [..., steps, N, 4 * bits] and scales int32 [..., steps, block rows, words], so that what
one pass of the main loop reads is contiguous. K is padded to whole steps with zero codes.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.codes import pack_bits, unpack_bits
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.scale_layout import swizzle_scales, unswizzle_scales
from qmoe_kernels.schemes import Element, ScaleCode, Scheme, Shift
from qmoe_kernels.tensor import QuantizedTensor
from qmoe_kernels.triton.operands import STEP, Operand, field_widths, paired_grid

_CHUNK = 1 << 24

_E2M1_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))
"""For each of the four codes in half a word, where its bits go."""

_SIGNED = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def is_plain(spec: WeightSpec) -> bool:
    return spec.scheme.is_float or spec.quantize_input


def _runs(scheme: Scheme, width: int) -> list[tuple[int, int, int, int]]:
    """Which of a half word's codes, the first bit in the code, the first bit in the half, and the count."""
    if scheme.element is Element.E2M1:
        return [(plane, bit, to, 1) for plane, bits in enumerate(_E2M1_BITS) for bit, to in enumerate(bits)]
    return [(plane, 0, plane * width, width) for plane in range(16 // width)]


def _pair(stream: Tensor, scheme: Scheme, columns: int) -> Tensor:
    """Rows of bit streams -> [rows, steps, words]."""
    codes = F.pad(unpack_bits(stream, scheme.bits, columns), (0, -columns % STEP)).to(torch.int16)
    fields = []
    for width in field_widths(scheme.bits):
        # The column's digits are: step, shift, a thread's word, the thread, and the half of the word.
        planes = codes.unflatten(1, (-1, 16 // width, width, 4, 2))
        runs = (
            (planes[:, :, plane] >> bit & 2**count - 1) << to
            for plane, bit, to, count in _runs(scheme, width)
        )
        fields.append(functools.reduce(torch.bitwise_or, runs).transpose(2, 3).flatten(2))
        codes = codes >> width
    return torch.cat(fields, 2).view(torch.int32)


def _unpair(words: Tensor, scheme: Scheme, columns: int) -> Tensor:
    rows, steps, _ = words.shape
    codes, done = words.new_zeros((rows, steps, STEP), dtype=torch.int16), 0
    for width in field_widths(scheme.bits):
        field = words[:, :, 4 * done : 4 * (done + width)].view(torch.int16)
        halves = field.unflatten(2, (4, width, 2)).transpose(2, 3)
        planes = codes.view(rows, steps, 16 // width, width, 4, 2)
        for plane, bit, to, count in _runs(scheme, width):
            planes[:, :, plane] |= (halves >> to & 2**count - 1) << done + bit
        done += width
    return pack_bits(codes.flatten(1)[:, :columns].to(torch.uint8), scheme.bits)


def _convert_rows(source: Tensor, target: Tensor, lead: int, convert: Callable[[Tensor], Tensor]) -> None:
    """Fill `target` from `source` a few rows at a time, so that working memory stays small."""
    if target.numel() == 0:
        return
    if lead:
        for matrix, result in zip(source, target, strict=True):
            _convert_rows(matrix, result, lead - 1, convert)
        return
    count = max(1, _CHUNK // source[0].nbytes // 4)
    for rows, result in zip(source.split(count), target.split(count), strict=True):
        result.copy_(convert(rows))


def _scale_columns(spec: WeightSpec, device: torch.device) -> Tensor:
    """For each stored scale of a row, [steps, groups], the first column that it covers."""
    group, block_steps = paired_grid(spec.scheme, spec.scale_dtype)
    starts = torch.arange(0, spec.shape[-1], STEP * block_steps, device=device)
    return starts[:, None] + torch.arange(0, STEP, group, device=device)


def _pack_scales(weight: QuantizedTensor, scale: Tensor, spec: WeightSpec) -> Tensor:
    columns = _scale_columns(spec, scale.device)
    blocks = (columns // (spec.scheme.block_k or max(spec.shape[-1], 1))).clamp(max=scale.shape[-1] - 1)
    carrier = _SIGNED[scale.itemsize]
    entries = [scale.view(carrier)]
    if weight.offset is not None:
        entries.append(weight.offset.view(carrier))
    if weight.zero is not None:
        entries.append(weight.zero.to(carrier))
    records = torch.stack([entry[..., blocks] for entry in entries], -1).flatten(-2)
    return records.transpose(-3, -2).clone(memory_format=torch.contiguous_format).view(torch.int32)


def _unpack_scales(words: Tensor, spec: WeightSpec) -> dict[str, Tensor]:
    scheme, second = spec.scheme, {Shift.OFFSET: ["offset"], Shift.ZERO_POINT: ["zero"]}
    names = ["scale", *second.get(scheme.shift, [])]
    records = words.view(_SIGNED[spec.scale_dtype.itemsize]).transpose(-3, -2).flatten(-2)
    if not records.shape[-1]:
        records = F.pad(records, (0, len(names)))
    starts = torch.arange(scheme.grid(*spec.shape[-2:])[1], device=words.device) * scheme.block_k
    first = torch.searchsorted(_scale_columns(spec, words.device).flatten(), starts) * len(names)
    grids = {name: records[..., first + index] for index, name in enumerate(names)}
    return {
        name: grid.to(torch.uint8) if name == "zero" else grid.view(spec.scale_dtype)
        for name, grid in grids.items()
    }


def pack(weight: QuantizedTensor, spec: WeightSpec) -> list[Tensor]:
    (*lead, rows, columns), scheme, scale = spec.shape, spec.scheme, weight.scale
    if is_plain(spec):
        codes = weight.codes.contiguous()
        if scale is not None:
            scale = scale.float() if scheme.scale_code is ScaleCode.FLOAT else swizzle_scales(scale)
    else:
        codes = weight.codes.new_empty((*lead, -(-columns // STEP), rows, 4 * scheme.bits), dtype=torch.int32)
        _convert_rows(
            weight.codes, codes.transpose(-3, -2), len(lead), lambda part: _pair(part, scheme, columns)
        )
        if scale is not None:
            scale = _pack_scales(weight, scale, spec)
    return [tensor.contiguous() for tensor in (codes, scale, weight.row_scale) if tensor is not None]


def _tensors(weight: PackedWeight) -> tuple[Tensor, Tensor | None, Tensor | None]:
    spec, tensors = weight.spec, weight.tensors
    scales = None if spec.scheme.scale_code is ScaleCode.NONE else tensors[1]
    return tensors[0], scales, tensors[-1] if spec.has_row_scale else None


def unpack(weight: PackedWeight) -> QuantizedTensor:
    spec, (codes, scales, row_scale) = weight.spec, _tensors(weight)
    (*lead, rows, columns), scheme = spec.shape, spec.scheme
    grids: dict[str, Tensor] = {}
    if not is_plain(spec):
        words = codes.transpose(-3, -2)
        codes = words.new_empty((*lead, rows, scheme.row_bytes(columns)), dtype=torch.uint8)
        _convert_rows(words, codes, len(lead), lambda part: _unpair(part, scheme, columns))
        grids = {} if scales is None else _unpack_scales(scales, spec)
    elif scales is not None and scheme.scale_code is ScaleCode.FLOAT:
        grids["scale"] = scales.to(spec.scale_dtype)
    elif scales is not None:
        grids["scale"] = unswizzle_scales(scales, *scheme.grid(rows, columns))
    return QuantizedTensor(scheme, spec.shape, codes, row_scale=row_scale, **grids)  # type: ignore[arg-type]


def plain_operand(codes: Tensor, scales: Tensor | None = None, outer: Tensor | None = None) -> Operand:
    """Codes [rows, width] or [matrices, rows, width], with a grid of float scales or tiled byte scales."""
    stacked = codes.ndim == 3
    strides: tuple[int, ...] = ()
    if scales is not None and scales.dtype == torch.uint8:
        band = scales.shape[-4] * 512
        strides = (scales.shape[-5] * band if stacked else 0, band)
    elif scales is not None:
        strides = (scales.stride(0) if stacked else 0, *scales.stride()[-2:])
    return Operand(
        codes,
        scales,
        outer,
        codes.shape[-1],
        codes.stride(0) if stacked else 0,
        *codes.stride()[-2:],
        *strides,
    )


def operand(weight: PackedWeight) -> Operand:
    """A packed weight of shape [N, K] or [E, N, K]."""
    codes, scales, outer = _tensors(weight)
    if is_plain(weight.spec):
        return plain_operand(codes, scales, outer)
    steps, rows = codes.shape[-3:-1]
    scale_steps, blocks = (0, 0) if scales is None else scales.shape[-3:-1]
    return Operand(
        codes, scales, outer, weight.spec.shape[-1], steps * rows, 1, rows, scale_steps * blocks, 1, blocks
    )
