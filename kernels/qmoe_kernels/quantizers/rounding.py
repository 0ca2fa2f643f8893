"""Plain rounding: each block's scale follows from its extremes.

A rule takes float32 blocks [..., block size] and gives one code to a byte, and per-block tensors [..., 1].
"""

import torch
from torch import Tensor

from qmoe_kernels.codes import E2M1_MAX, E4M3_MAX, decode_scales, encode_e2m1, encode_e4m3
from qmoe_kernels.schemes import Element, ScaleCode, Scheme, Shift

TINY = torch.finfo(torch.float32).tiny


def largest_element(scheme: Scheme) -> float:
    return E2M1_MAX if scheme.element is Element.E2M1 else E4M3_MAX


def round_blocks(blocks: Tensor, scheme: Scheme, scale_dtype: torch.dtype) -> dict[str, Tensor]:
    """The fields `codes`, and `scale`, `zero` and `offset` as far as the scheme has them."""
    if scheme.shift is Shift.OFFSET:
        return _round_with_offset(blocks, scheme.bits, scale_dtype)
    if scheme.element is Element.UINT:
        return _round_with_zero(blocks, scheme, scale_dtype)
    encode = encode_e2m1 if scheme.element is Element.E2M1 else encode_e4m3
    if scheme.scale_code is ScaleCode.NONE:
        return {"codes": encode(blocks)}
    scale = _encode_scale(blocks.abs().amax(-1, keepdim=True) / largest_element(scheme), scheme.scale_code)
    return {"codes": encode(blocks / decode_scales(scale, scheme.scale_code)), "scale": scale}


def _encode_scale(wanted: Tensor, code: ScaleCode) -> Tensor:
    """Never zero, so that dividing by it is safe."""
    if code is ScaleCode.E4M3:
        return encode_e4m3(wanted).clamp_(min=1)
    if code is ScaleCode.E8M0:
        # The next power of two up, so that nothing saturates.
        return ((wanted.clamp(min=TINY).view(torch.int32) + (2**23 - 1)) >> 23).to(torch.uint8)
    return wanted.clamp(min=TINY)


def _round_with_offset(blocks: Tensor, bits: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """MLX's rule, bit for bit: code 0 is the extreme of larger magnitude, and zero lies on the grid."""
    top = 2**bits - 1
    low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    step = ((high - low) / top).clamp_(min=1e-7)
    from_low = low.abs() > high.abs()
    anchor, scale = torch.where(from_low, low, high), torch.where(from_low, step, -step)
    steps = (anchor / scale).round_()
    scale, offset = torch.where(steps != 0, anchor / steps, scale), torch.where(steps != 0, anchor, 0.0)
    codes = (blocks - offset).div_(scale).round_().clamp_(0, top)
    return {"codes": _to_bytes(codes), "scale": scale.to(dtype), "offset": offset.to(dtype)}


def _round_with_zero(blocks: Tensor, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
    top = 2**scheme.bits - 1
    low, high = blocks.amin(-1, keepdim=True).clamp_(max=0), blocks.amax(-1, keepdim=True).clamp_(min=0)
    symmetric = scheme.shift is Shift.SYMMETRIC
    wanted = torch.maximum(-low, high) / (top / 2) if symmetric else high / top - low / top
    least = max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, TINY)
    scale = wanted.clamp_(min=least).to(dtype)
    # A scale rounded down would clip the extremes of wide codes.
    scale = torch.where(scale < wanted, torch.nextafter(scale, scale * 2), scale)
    zero = (
        torch.full_like(low, 2 ** (scheme.bits - 1)) if symmetric else (-low / scale).round_().clamp_(0, top)
    )
    fields = {"codes": _to_bytes((blocks / scale.float()).round_().add_(zero).clamp_(0, top)), "scale": scale}
    return fields if symmetric else fields | {"zero": zero.to(torch.uint8)}


def _to_bytes(codes: Tensor) -> Tensor:
    # Going through int16 is several times faster on the CPU than a direct cast.
    return codes.to(torch.int16).to(torch.uint8)
