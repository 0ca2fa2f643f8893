"""Packing a weight for the kernels, and back.

Float weights, and weights that meet quantized activations, keep the plain layout. The others are paired:
codes and scales each become int32 [..., bands of 8 rows, steps, 8, words], so that the main loop reads long
runs and moves on by a constant. Bands and steps are filled up with zero codes.
"""

import functools
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.codes import decode_scales, pack_bits, unpack_bits
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.protocol.operands import Coded
from qmoe_kernels.schemes import Element, ScaleCode, Scheme, Shift
from qmoe_kernels.tensor import QuantizedTensor
from qmoe_kernels.triton.launching.launch import aligned
from qmoe_kernels.triton.layouts.operands import STEP, Operand, field_widths, is_lifted, paired_grid
from qmoe_kernels.triton.layouts.paired import BAND

_CHUNK = 1 << 24
_BAND: int = BAND.value

_E2M1_BITS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3))
"""For each of the four codes in half a word, where its bits go. Those past 15 are in the other half."""

_SIGNED = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_LARGEST_IS_NAN = {"e4m3": (torch.int8, torch.uint8), "e8m0": (torch.uint8,)}
"""For each code, the dtypes as whose largest value a byte is NaN."""


def is_plain(spec: WeightSpec) -> bool:
    return spec.scheme.is_float or bool(spec.quantize_activations)


def has_outer(spec: WeightSpec) -> bool:
    """Whether the kernels have a scale to apply to whole rows."""
    return spec.has_row_scale or (is_lifted(spec.scheme) and not is_plain(spec))


def _half(width: int) -> torch.dtype:
    return torch.uint8 if width == 1 else torch.int16


def _planes(codes: Tensor, width: int) -> Tensor:
    """Splits a step's columns into digits: the shift, a thread's word, the thread and the half."""
    return codes.unflatten(2, (_half(width).itemsize * 8 // width, -1, 4, 2))


def _runs(scheme: Scheme, width: int) -> list[tuple[int, int, int, int]]:
    """Which of a half word's codes, the first bit in the code, the first bit in the word, and the count."""
    if scheme.element is Element.E2M1:
        return [(plane, bit, to, 1) for plane, bits in enumerate(_E2M1_BITS) for bit, to in enumerate(bits)]
    shifts, half = [0], _half(width).itemsize * 8
    while len(shifts) * width < half:
        shifts += [shift + half // 2 // len(shifts) for shift in shifts]
    return [(plane, 0, shift, width) for plane, shift in enumerate(shifts)]


def _pair(stream: Tensor, scheme: Scheme, columns: int) -> Tensor:
    """Rows of bit streams -> [rows, steps, words]."""
    codes = F.pad(unpack_bits(stream, scheme.bits, columns), (0, -columns % STEP)).to(torch.int16)
    fields = []
    for width in field_widths(scheme.bits):
        planes = _planes(codes.unflatten(1, (-1, STEP)), width)
        halves = torch.zeros_like(planes[:, :, 0])
        for plane, bit, to, count in _runs(scheme, width):
            run = (planes[:, :, plane] >> bit & 2**count - 1) << to % 16
            halves |= run if to < 16 else run.flip(-1)
        fields.append(halves.transpose(2, 3).flatten(2).to(_half(width)).view(torch.int32))
        codes = codes >> width
    return torch.cat(fields, 2)


def _unpair(words: Tensor, scheme: Scheme, columns: int) -> Tensor:
    rows, steps, _ = words.shape
    codes, done = words.new_zeros((rows, steps, STEP), dtype=torch.int16), 0
    for width in field_widths(scheme.bits):
        field = words[:, :, 4 * done : 4 * (done + width)].view(_half(width)).to(torch.int16)
        halves, planes = field.unflatten(2, (4, -1, 2)).transpose(2, 3), _planes(codes, width)
        for plane, bit, to, count in _runs(scheme, width):
            run = (halves >> to % 16 & 2**count - 1) << done + bit
            planes[:, :, plane] |= run if to < 16 else run.flip(-1)
        done += width
    return pack_bits(codes.flatten(1)[:, :columns].to(torch.uint8), scheme.bits)


def _into_bands(records: Tensor) -> Tensor:
    """[..., rows, steps, words] -> [..., bands, steps, 8, words]."""
    padded = F.pad(records, (0, 0, 0, 0, 0, -records.shape[-3] % _BAND))
    return padded.unflatten(-3, (padded.shape[-3] // _BAND, _BAND)).transpose(-3, -2)


def _from_bands(bands: Tensor, rows: int) -> Tensor:
    return bands.transpose(-3, -2).flatten(-4, -3)[..., :rows, :, :]


def _pieces(stream: Tensor, bands: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The same few rows of both, so that working memory stays small."""
    if bands.numel() == 0 or bands.is_meta:
        return
    if stream.shape[-2] % _BAND == 0:
        stream, bands = stream.flatten(0, -2), bands.flatten(0, -4)
    count = max(1, _CHUNK // (bands.shape[-3] * _BAND * STEP))
    for index in itertools.product(*map(range, stream.shape[:-2])):
        yield from zip(stream[index].split(count * _BAND), bands[index].split(count), strict=True)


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
    return _into_bands(records).clone(memory_format=torch.contiguous_format).view(torch.int32)


def _unpack_scales(words: Tensor, spec: WeightSpec) -> dict[str, Tensor]:
    scheme, second = spec.scheme, {Shift.OFFSET: ["offset"], Shift.ZERO_POINT: ["zero"]}
    names = ["scale", *second.get(scheme.shift, [])]
    down, across = scheme.grid(*spec.shape[-2:])
    records = _from_bands(words.view(_SIGNED[spec.scale_dtype.itemsize]), down).flatten(-2)
    if not records.shape[-1]:
        records = F.pad(records, (0, len(names)))
    starts = torch.arange(across, device=words.device) * scheme.block_k
    first = torch.searchsorted(_scale_columns(spec, words.device).flatten(), starts) * len(names)
    grids = {name: records[..., first + index] for index, name in enumerate(names)}
    return {
        name: grid.to(torch.uint8) if name == "zero" else grid.view(spec.scale_dtype)
        for name, grid in grids.items()
    }


def _lift(scale: Tensor, row_scale: Tensor | None) -> tuple[Tensor, list[Tensor | None]]:
    """E8M0 scales with each row's largest at 2^127; and the new row scale, the old one and the lifts."""
    lifts = 254 - F.pad(scale, (0, 1)).amax(-1, keepdim=True).clamp(2, 254)
    lowering = decode_scales(254 - lifts[..., 0], ScaleCode.E8M0) / 2
    return scale + lifts, [lowering if row_scale is None else lowering * row_scale, row_scale, lifts]


def _refuse_nan(weight: QuantizedTensor) -> None:
    """The paired decoders have no case for NaN, so a weight that holds one must not reach them."""
    scheme = weight.scheme
    for name, code, stored in (
        ("codes", scheme.element, weight.codes),
        ("scales", scheme.scale_code, weight.scale),
    ):
        if stored is None or stored.is_meta or not stored.numel():
            continue
        if any(
            stored.view(dtype).amax() == torch.iinfo(dtype).max for dtype in _LARGEST_IS_NAN.get(code, ())
        ):
            raise QmoeError(f"a weight's {code.name} {name} hold NaN")


def pack(weight: QuantizedTensor, spec: WeightSpec) -> list[Tensor]:
    _refuse_nan(weight)
    (*lead, rows, columns), scheme, scale = spec.shape, spec.scheme, weight.scale
    outer = [weight.row_scale]
    if is_plain(spec):
        codes, scale, _ = Coded.of(weight)
    else:
        shape = (*lead, -(-rows // _BAND), -(-columns // STEP), _BAND, 4 * scheme.bits)
        codes = weight.codes.new_empty(shape, dtype=torch.int32)
        for stream, bands in _pieces(weight.codes, codes):
            bands.copy_(_into_bands(_pair(stream, scheme, columns)))
        if scale is not None and is_lifted(scheme):
            scale, outer = _lift(scale, weight.row_scale)
        if scale is not None:
            scale = _pack_scales(weight, scale, spec)
    return [tensor.contiguous() for tensor in (codes, scale, *outer) if tensor is not None]


@functools.cache
def _parts(key: str) -> tuple[bool, bool]:
    """Whether scales follow the codes, and whether outer scales come next."""
    spec = WeightSpec.decode(key)
    return spec.scheme.scale_code is not ScaleCode.NONE, has_outer(spec)


def _tensors(weight: PackedWeight) -> tuple[Tensor, Tensor | None, Tensor | None]:
    (scaled, outer), tensors = _parts(weight.key), weight.operands
    return tensors[0], tensors[1] if scaled else None, tensors[1 + scaled] if outer else None


def unpack(weight: PackedWeight) -> QuantizedTensor:
    spec, (codes, scales, row_scale) = weight.spec, _tensors(weight)
    (*lead, rows, columns), scheme = spec.shape, spec.scheme
    grids: dict[str, Tensor] = {}
    if not is_plain(spec):
        words, codes = codes, codes.new_empty((*lead, rows, scheme.row_bytes(columns)), dtype=torch.uint8)
        for stream, bands in _pieces(codes, words):
            stream.copy_(_unpair(_from_bands(bands, len(stream)), scheme, columns))
        grids = {} if scales is None else _unpack_scales(scales, spec)
        if is_lifted(scheme):
            grids["scale"] -= weight.tensors[-1]
            row_scale = weight.tensors[-2] if spec.has_row_scale else None
    elif (scale := Coded(codes, scales).as_tensor(scheme, columns).scale) is not None:
        grids["scale"] = scale.to(spec.scale_dtype)
    return QuantizedTensor(scheme, spec.shape, codes, row_scale=row_scale, **grids)  # type: ignore[arg-type]


def plain_operand(codes: Tensor, scales: Tensor | None = None, outer: Tensor | None = None) -> Operand:
    """Codes [rows, width] or [matrices, rows, width], with a grid of float scales or tiled byte scales."""
    stacked, outer = codes.ndim == 3, None if outer is None else outer.contiguous()
    strides: tuple[int, ...] = ()
    if scales is not None and scales.dtype == torch.uint8:
        scales, band = aligned(scales), scales.shape[-4] * 512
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


def _sizes(weight: PackedWeight) -> tuple[int, ...]:
    codes, scales, _ = _tensors(weight)
    if is_plain(weight.spec):
        return plain_operand(codes, scales)[3:]
    bands, steps = codes.shape[-4:-2]
    scale_bands, scale_steps = (0, 0) if scales is None else scales.shape[-4:-2]
    return weight.spec.shape[-1], bands * steps, steps, 1, scale_bands * scale_steps, scale_steps, 0


_known_sizes: dict[str, tuple[int, ...]] = {}


def operand(weight: PackedWeight) -> Operand:
    """A packed weight of shape [N, K] or [E, N, K]. Its width and strides follow from its key."""
    sizes = _known_sizes.get(weight.key) or _known_sizes.setdefault(weight.key, _sizes(weight))
    return Operand._make(_tensors(weight) + sizes)
