"""Plain rounding: each block's levels follow from its extremes."""

import torch
from torch import Tensor

from qmoe_kernels.codes import E2M1_MAX, E4M3_MAX, decode_scales, encode_e4m3
from qmoe_kernels.quantizers import loops
from qmoe_kernels.quantizers.levels import Levels
from qmoe_kernels.schemes import Element, ScaleCode, Scheme, Shift

TINY = torch.finfo(torch.float32).tiny


def divided(values: Tensor, number: float) -> Tensor:
    """The nearest quotient. Given a plain number, torch on a GPU would multiply by its inverse."""
    return values / values.new_full((), number)


def largest_element(scheme: Scheme) -> float:
    return E2M1_MAX if scheme.element is Element.E2M1 else E4M3_MAX


def has_tensor_scale(scheme: Scheme) -> bool:
    """Whether one scale serves the whole matrix, alone or above the blocks' own."""
    return scheme.scale_code is ScaleCode.E4M3 or (scheme.scale_code is ScaleCode.NONE and not scheme.block_n)


def round_blocks(blocks: Tensor, scheme: Scheme, scale_dtype: torch.dtype) -> dict[str, Tensor]:
    """float32 [..., block size] -> `codes`, one to a byte, and the scheme's per-block fields [..., 1]."""
    levels = plain_levels(*loops.extremes(blocks), scheme, scale_dtype)
    return levels.fields(scheme, scale_dtype) | {"codes": loops.encode(blocks, levels, scheme)}


def plain_levels(low: Tensor, high: Tensor, scheme: Scheme, dtype: torch.dtype) -> Levels:
    """Levels that reach from `low` to `high`. No scale is zero. `dtype` is that of float scales."""
    if scheme.shift is Shift.OFFSET:
        return _offset_levels(low, high, scheme.bits)
    if scheme.element is Element.UINT:
        return _integer_levels(low.clamp(max=0), high.clamp(min=0), scheme, dtype)
    if scheme.scale_code is ScaleCode.NONE:
        return Levels.of(torch.ones_like(low))
    wanted = divided(torch.maximum(-low, high), largest_element(scheme))
    if scheme.scale_code is ScaleCode.E4M3:
        return Levels.of(decode_scales(encode_e4m3(wanted).clamp_(min=1), ScaleCode.E4M3))
    if scheme.scale_code is ScaleCode.E8M0:
        # The next power of two up, so that nothing saturates.
        bits = wanted.clamp_(min=TINY).view(torch.int32)
        return Levels.of(((bits + (2**23 - 1)) & -(2**23)).view(torch.float32))
    return Levels.of(round_up(wanted, dtype))


def round_up(wanted: Tensor, dtype: torch.dtype) -> Tensor:
    """The least positive value of `dtype` that is no smaller, as float32. A smaller scale would clip."""
    wanted = wanted.clamp(min=max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, TINY))
    scale = wanted.to(dtype)
    return torch.where(scale < wanted, torch.nextafter(scale, scale * 2), scale).float()


def _offset_levels(low: Tensor, high: Tensor, bits: int) -> Levels:
    """MLX's rule, bit for bit: code 0 is the extreme of larger magnitude, and zero lies on the grid."""
    step = divided(high - low, 2**bits - 1).clamp_(min=1e-7)
    from_low = low.abs() > high.abs()
    anchor, scale = torch.where(from_low, low, high), torch.where(from_low, step, -step)
    steps = (anchor / scale).round_()
    moved = steps != 0
    return Levels.of(torch.where(moved, anchor / steps, scale), torch.where(moved, anchor, 0.0))


def _integer_levels(low: Tensor, high: Tensor, scheme: Scheme, dtype: torch.dtype) -> Levels:
    top = 2**scheme.bits - 1
    if scheme.shift is Shift.SYMMETRIC:
        scale = round_up(divided(torch.maximum(-low, high), top / 2), dtype)
        return Levels.of(scale, zero=torch.full_like(scale, 2 ** (scheme.bits - 1)))
    scale = round_up(divided(high, top) - divided(low, top), dtype)
    return Levels.of(scale, zero=(-low / scale).round_().clamp_(0, top))
