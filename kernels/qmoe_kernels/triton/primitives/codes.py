"""Element and scale codes, one to an element, to and from float32. They match `qmoe_kernels.codes`."""

import triton.language as tl

from qmoe_kernels.triton.launching.launch import device_function
from qmoe_kernels.triton.primitives.intrinsics import PORTABLE, convert

TINY = tl.constexpr(2.0**-126)


@device_function
def _as_float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@device_function
def decode_float(values: tl.tensor) -> tl.tensor:
    return convert(values, tl.float32)


@device_function
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """Laid over a float16, subnormal codes fall on its subnormals, and only the bias and NaN differ."""
    codes = codes.to(tl.uint32)
    size = tl.where(codes & 0x7F == 0x7F, 0x7FFF, (codes & 0x7F) << 7)
    return _as_float16((codes & 0x80) << 8 | size) * 256.0


@device_function
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    codes = codes.to(tl.uint32)
    return _as_float16((codes & 8) << 12 | (codes & 7) << 9) * 16384.0


@device_function
def decode_e8m0(codes: tl.tensor) -> tl.tensor:
    """Code 0 is the subnormal 2^-127."""
    return tl.maximum((codes.to(tl.uint32) & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)


@device_function
def _steps(size: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """`size / STEP` to the nearest even integer: the sum's last bit is worth one step."""
    return (size + STEP * 2.0**23).to(tl.uint32, bitcast=True) & 0x7FFFFF


@device_function
def round_to_byte(values: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """The nearest integer from 0 to `TOP`, ties to even."""
    return _steps(tl.minimum(tl.maximum(values, 0.0), TOP), 1.0)


@device_function
def encode_e4m3_portable(values: tl.tensor) -> tl.tensor:
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.uint32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    code = tl.where(values == values, tl.where(size < 2.0**-6, _steps(size, 2.0**-9), normal), 0x7F)
    return (code | values.to(tl.uint32, bitcast=True) >> 24 & 0x80).to(tl.uint8)


@device_function
def encode_e4m3(values: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    """The nearest code, ties to even, saturating."""
    if PORTABLE or TARGET.capability < 90:
        codes = encode_e4m3_portable(values)
    else:
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    return codes


@device_function
def encode_e2m1(values: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    size = tl.minimum(tl.abs(values), 6.0)
    code = tl.minimum(tl.minimum(_steps(size, 0.5), _steps(size, 1.0) + 2), _steps(size, 2.0) + 4)
    return (code | values.to(tl.uint32, bitcast=True) >> 28 & 8).to(tl.uint8)


@device_function
def encode_float_scale(wanted: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    return tl.maximum(wanted, TINY)


@device_function
def encode_e4m3_scale(wanted: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    return tl.maximum(encode_e4m3(wanted, TARGET), 1).to(tl.uint8)


@device_function
def encode_e8m0_scale(wanted: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    return ((tl.maximum(wanted, TINY).to(tl.uint32, bitcast=True) + 0x7FFFFF) >> 23).to(tl.uint8)
