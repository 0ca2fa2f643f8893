"""Quantization schemes: an element code, a scale code and a block shape."""

import math
from dataclasses import dataclass
from enum import StrEnum

from qmoe_kernels.errors import QmoeError

WHOLE = 0
"""A block size that spans the whole axis."""

BLOCK_ALIGNMENT = 16
"""Along K, a block spans the axis or a multiple of this. Kernels rely on it."""


class Element(StrEnum):
    """How one weight is coded."""

    FLOAT = "float"
    UINT = "uint"
    E4M3 = "e4m3"
    E2M1 = "e2m1"


class ScaleCode(StrEnum):
    """How a block's scale is coded. With `NONE` there is at most a row scale."""

    NONE = "none"
    FLOAT = "float"
    E4M3 = "e4m3"
    E8M0 = "e8m0"


class Shift(StrEnum):
    """Where an unsigned code's zero lies. The values are the suffixes of scheme names."""

    NONE = "none"
    OFFSET = ""  # a float added after scaling
    SYMMETRIC = "-sym"  # the integer 2^(bits-1), not stored
    ZERO_POINT = "-zp"  # a stored integer


@dataclass(frozen=True)
class Scheme:
    """The format of a quantized weight, or of the activations that it declares."""

    element: Element
    bits: int
    scale_code: ScaleCode
    block_n: int = 1
    block_k: int = WHOLE
    shift: Shift = Shift.NONE

    def __post_init__(self) -> None:
        if self.block_n < 0 or self.block_k < 0 or self.block_k % BLOCK_ALIGNMENT:
            raise QmoeError(
                f"blocks of {self.block_n} x {self.block_k} are not supported: "
                f"a block must span all inputs or a multiple of {BLOCK_ALIGNMENT}"
            )

    @property
    def is_float(self) -> bool:
        return self.element is Element.FLOAT

    @property
    def name(self) -> str:
        if self.element is Element.UINT:
            return f"int{self.bits}-{f'g{self.block_k}' if self.block_k else 'channel'}{self.shift}"
        return _NAMES.get(self, f"fp{self.bits}-block-{self.block_n}x{self.block_k}")

    def __str__(self) -> str:
        return self.name

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The number of blocks down and across a matrix. Edge blocks may be partial."""
        return (
            math.ceil(rows / self.block_n) if self.block_n else 1,
            math.ceil(columns / self.block_k) if self.block_k else 1,
        )

    def row_bytes(self, columns: int) -> int:
        """The length of one row's bit stream."""
        return (columns * self.bits + 7) // 8


def affine(bits: int, group_size: int, shift: Shift = Shift.OFFSET) -> Scheme:
    """Unsigned codes with a float scale for each `group_size` inputs (`WHOLE`: for each row)."""
    if bits not in AFFINE_BITS:
        raise QmoeError(f"{bits}-bit integer weights are not supported; the widths are {AFFINE_BITS}")
    return Scheme(Element.UINT, bits, ScaleCode.FLOAT, 1, group_size, shift)


def fp8_block(block_n: int, block_k: int) -> Scheme:
    """E4M3 codes with a float scale for each block."""
    return Scheme(Element.E4M3, 8, ScaleCode.FLOAT, block_n, block_k)


AFFINE_BITS = (2, 3, 4, 5, 6, 8)
AFFINE_GROUPS = (32, 64, 128)

FLOAT = Scheme(Element.FLOAT, 0, ScaleCode.NONE)
FP8_TENSOR = Scheme(Element.E4M3, 8, ScaleCode.NONE, block_n=WHOLE)
FP8_CHANNEL = Scheme(Element.E4M3, 8, ScaleCode.NONE)
FP8_BLOCK = fp8_block(128, 128)
MXFP8 = Scheme(Element.E4M3, 8, ScaleCode.E8M0, block_k=32)
MXFP4 = Scheme(Element.E2M1, 4, ScaleCode.E8M0, block_k=32)
NVFP4 = Scheme(Element.E2M1, 4, ScaleCode.E4M3, block_k=16)

_NAMES = {
    FLOAT: "float",
    FP8_TENSOR: "fp8-tensor",
    FP8_CHANNEL: "fp8-channel",
    FP8_BLOCK: "fp8-block",
    MXFP8: "mxfp8",
    MXFP4: "mxfp4",
    NVFP4: "nvfp4",
}

SCHEMES: dict[str, Scheme] = {
    scheme.name: scheme
    for scheme in (
        *(scheme for scheme in _NAMES if not scheme.is_float),
        *(
            affine(bits, group_size, shift)
            for bits in AFFINE_BITS
            for group_size in AFFINE_GROUPS
            for shift in (Shift.OFFSET, Shift.SYMMETRIC, Shift.ZERO_POINT)
        ),
    )
}
"""Every quantized scheme that can be asked for by name. Checkpoints may hold other block shapes."""


def get_scheme(scheme: Scheme | str) -> Scheme:
    """The scheme of that name. `float` means not quantized."""
    if isinstance(scheme, Scheme):
        return scheme
    if scheme == FLOAT.name:
        return FLOAT
    if scheme not in SCHEMES:
        raise QmoeError(
            f"unknown scheme {scheme!r}; use {', '.join(_NAMES.values())}, or int<bits>-g<group> with bits "
            f"in {AFFINE_BITS}, group in {AFFINE_GROUPS} and optionally -sym or -zp, as in int4-g64"
        )
    return SCHEMES[scheme]
