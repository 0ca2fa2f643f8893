"""All that Triton's interpreter lacks or gets wrong, each beside a portable twin.

The interpreter has no inline assembly, and it truncates or garbles bfloat16 and FP8. With the twins it
computes the bits that a GPU does.
"""

import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.triton.launching.launch import INTERPRETED, device_function

PORTABLE = tl.constexpr(INTERPRETED)


@device_function
def await_inputs(TARGET: tl.constexpr) -> None:
    """Wait for the kernel ahead, then let the next one be scheduled. It waits for this one in turn."""
    if TARGET.has_dependent_launch and not PORTABLE:
        gdc_wait()
        gdc_launch_dependents()


@device_function
def prefetch(pointers: tl.tensor, TARGET: tl.constexpr) -> None:
    """Start bringing what they point to into the shared cache."""
    if TARGET.capability and not PORTABLE:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [pointers.to(tl.int64)], dtype=tl.int32, is_pure=False, pack=1
        )


def _require_portable(condition: tl.tensor, FAULT: str) -> None:
    if not tl.min(tl.ravel(condition.to(tl.int32) + tl.zeros((1,), tl.int32)), 0):
        raise QmoeError(FAULT)


@device_function
def _require_on_device(condition: tl.tensor, FAULT: tl.constexpr) -> None:
    tl.device_assert(condition, FAULT)


require = _require_portable if INTERPRETED else _require_on_device
"""Stops the kernel with an error unless the condition holds throughout. The kernel must set `debug`."""


@device_function
def convert_portable(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    if tl.bfloat16 == DTYPE:
        bits = wide.to(tl.uint32, bitcast=True)
        nearest = tl.where(wide == wide, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        result = nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = wide.to(DTYPE)
    return result


@device_function
def convert(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Between float32, bfloat16 and float16, rounding to nearest even."""
    return convert_portable(x, DTYPE) if PORTABLE and x.dtype != DTYPE else x.to(DTYPE)


@device_function
def fma_assembly(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    CODE: tl.constexpr = (
        "fma.rn.bf16x2 $0, $1, $2, $3;" if a.dtype == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;"
    )
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], dtype=a.dtype, is_pure=True, pack=2)


@device_function
def fma_portable(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return convert(convert(a, tl.float32) * convert(b, tl.float32) + convert(c, tl.float32), a.dtype)


@device_function
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`a * b + c`. In a 16-bit dtype, which only NVIDIA is given, one instruction does two elements."""
    return fma_portable(a, b, c) if PORTABLE or a.dtype == tl.float32 else fma_assembly(a, b, c)


@device_function
def mask_assembly(words: tl.tensor, KEEP: tl.constexpr, FLIP: tl.constexpr) -> tl.tensor:
    operands = [words, tl.full(words.shape, KEEP, tl.uint32), tl.full(words.shape, FLIP, tl.uint32)]
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", operands, dtype=tl.uint32, is_pure=True, pack=1
    )


@device_function
def mask_portable(words: tl.tensor, KEEP: tl.constexpr, FLIP: tl.constexpr) -> tl.tensor:
    return words & KEEP ^ FLIP


@device_function
def mask(words: tl.tensor, KEEP: tl.constexpr, FLIP: tl.constexpr, TARGET: tl.constexpr) -> tl.tensor:
    """`words & KEEP ^ FLIP`. Left to itself, NVIDIA's assembler spends two instructions on it."""
    if PORTABLE or not TARGET.capability:
        words = mask_portable(words, KEEP, FLIP)
    else:
        words = mask_assembly(words, KEEP, FLIP)
    return words


@device_function
def uniform_assembly(value: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], dtype=tl.int32, is_pure=True, pack=1
    )


@device_function
def uniform(value: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    """A scalar, in a way that shows NVIDIA's assembler that a branch on it does not split the warp."""
    return value if PORTABLE or not TARGET.capability else uniform_assembly(value)


@device_function
def divide_refined(values: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    inverse = tl.div_rn(1.0, divisors)
    estimate = values * inverse
    remainder = tl.fma(-estimate, divisors, values)
    return tl.where(tl.abs(remainder) > 0, tl.fma(remainder, inverse, estimate), estimate)


@device_function
def divide(values: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    """The nearest quotient, without the branch that `div_rn` costs each value. It needs a true FMA."""
    return tl.div_rn(values, divisors) if PORTABLE else divide_refined(values, divisors)


@device_function
def settle(sums: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    """The sums, once the matrix instructions that add to them have finished.

    On sm90 those read a decoded weight from its registers while later instructions run. If one is still in
    flight when the loop turns, the assembler of CUDA 12 lets the next step overwrite them. An empty piece of
    assembly that reads the sums makes Triton wait first.
    """
    if TARGET.capability == 90 and not PORTABLE:
        sums = tl.inline_asm_elementwise("", "=f,0", [sums], dtype=tl.float32, is_pure=True, pack=1)
    return sums


@device_function
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    """`total + a @ b` in float32. Float32 operands keep their precision."""
    if PORTABLE:
        total = tl.dot(convert(a, tl.float32), convert(b, tl.float32), total, input_precision="ieee")
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3" if TARGET.capability else "ieee")
    else:
        total = tl.dot(a, b, total)
    return settle(total, TARGET)
