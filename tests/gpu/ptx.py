"""Runs the kernels' inline assembly in Triton's interpreter, by what each PTX instruction means."""

import re
from fractions import Fraction

import numpy as np
import torch
from triton.runtime.interpreter import TensorHandle

FORMATS = {"bf16x2": (torch.bfloat16, 8, -126), "f16x2": (torch.float16, 11, -14)}


def nearest(exact, digits, least_exponent):
    """A fraction rounded once, ties to even, to a float of `digits` significant bits."""
    size = abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, least_exponent) - digits + 1)
    return float(round(exact / step) * step)


def fused(a, b, c, digits, least_exponent):
    """`a * b + c` on arrays, with one rounding."""
    triples, places = np.unique(
        np.stack(np.broadcast_arrays(a, b, c), -1).reshape(-1, 3), axis=0, return_inverse=True
    )
    results = [
        nearest(Fraction(x) * Fraction(y) + Fraction(z), digits, least_exponent)
        if np.isfinite([x, y, z]).all()
        else x * y + z
        for x, y, z in triples.tolist()
    ]
    return np.array(results)[places.reshape(-1)].reshape(np.broadcast(a, b, c).shape)


def _fma(kind, *registers):
    dtype, *precision = FORMATS[kind]
    halves = (
        torch.from_numpy(register.view(np.int16)).view(dtype).double().numpy() for register in registers
    )
    return torch.from_numpy(fused(*halves, *precision)).to(dtype).view(torch.int32).numpy()


def _lop3(a, b, c, table):
    """Bit `4 a + 2 b + c` of the table is the result for those three bits."""
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8)]
    return np.bitwise_or.reduce([term for row, term in enumerate(terms) if table >> row & 1])


def _shuffle(value, lane, clamp, members):
    """Every lane of the warp takes the value of one lane. A scalar is the same in all."""
    assert (lane, clamp, members, value.size) == (0, 31, -1, 1)
    return value


class Results:
    def __init__(self, handle):
        self.get_result = [handle].__getitem__


def run(builder, code, constraints, values, types, is_pure, pack):
    """Stands in for the interpreter's `create_inline_asm`."""
    opcode, names = re.fullmatch(r"(\S+) \$0, (.*);", code).groups()
    first = values[0]
    assert constraints == "=r" + ",r" * len(values)
    assert all(value.data.itemsize * pack == 4 for value in values)
    registers = [np.ascontiguousarray(value.data).reshape(-1).view(np.uint32) for value in values]
    operands = [
        registers[int(name[1:]) - 1] if name[0] == "$" else int(name, 0) for name in names.split(", ")
    ]
    if opcode.startswith("fma.rn."):
        result = _fma(opcode.removeprefix("fma.rn."), *operands)
    else:
        result = {"lop3.b32": _lop3, "shfl.sync.idx.b32": _shuffle}[opcode](*operands)
    return Results(TensorHandle(result.view(first.data.dtype).reshape(first.data.shape), first.dtype))
