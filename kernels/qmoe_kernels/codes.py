"""Element and scale codes, and the dense little-endian bit stream that holds a row of them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.schemes import Element, ScaleCode

E4M3_MAX = 448.0
E2M1_MAX = 6.0

_E2M1_VALUES = [sign * value for sign in (1.0, -1.0) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


def _word(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and how many bytes that is."""
    count = 8 // math.gcd(bits, 8)
    return count, count * bits // 8


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [..., K] -> uint8 [..., ceil(K * bits / 8)]. Code k starts at bit `k * bits`."""
    if bits == 8:
        return codes
    count, size = _word(bits)
    length = codes.shape[-1]
    fields = F.pad(codes, (0, -length % count)).unflatten(-1, (-1, count))
    stream = codes.new_zeros((*fields.shape[:-1], size))
    for field in range(count):
        byte, shift = divmod(field * bits, 8)
        stream[..., byte] |= fields[..., field] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= fields[..., field] >> (8 - shift)
    return stream.flatten(-2)[..., : (length * bits + 7) // 8].contiguous()


def unpack_bits(stream: Tensor, bits: int, length: int) -> Tensor:
    """The first `length` codes of each row of a uint8 bit stream, as uint8."""
    if bits == 8:
        return stream[..., :length]
    count, size = _word(bits)
    words = F.pad(stream, (0, -stream.shape[-1] % size)).unflatten(-1, (-1, size))
    fields = []
    for field in range(count):
        byte, shift = divmod(field * bits, 8)
        code = words[..., byte] >> shift
        if shift + bits > 8:
            code |= words[..., byte + 1] << (8 - shift)
        fields.append(code & (2**bits - 1))
    return torch.stack(fields, -1).flatten(-2)[..., :length]


def decode_elements(codes: Tensor, element: Element) -> Tensor:
    """One code to a byte -> float32."""
    if element is Element.E4M3:
        return codes.view(torch.float8_e4m3fn).float()
    if element is Element.E2M1:
        return torch.tensor(_E2M1_VALUES, dtype=torch.float32, device=codes.device)[codes.int()]
    return codes.float()


def encode_e4m3(values: Tensor) -> Tensor:
    """The nearest E4M3FN code, ties to even, saturating."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def encode_e2m1(values: Tensor) -> Tensor:
    """The nearest E2M1 code, ties to even, saturating."""
    size = values.abs()
    # The grid has steps of 0.5, 1 and 2. It is concave in the code, so the least of three lines is right.
    code = torch.minimum((size * 2).round_(), size.round().add_(2))
    code = torch.minimum(code, size.mul_(0.5).round_().add_(4)).clamp_(max=7)
    return code.to(torch.uint8) | (values.signbit().view(torch.uint8) << 3)


def decode_scales(scale: Tensor, code: ScaleCode) -> Tensor:
    """Stored scales -> float32."""
    if code is ScaleCode.E4M3:
        return scale.view(torch.float8_e4m3fn).float()
    if code is ScaleCode.E8M0:
        return scale.view(torch.float8_e8m0fnu).float()
    return scale.float()
