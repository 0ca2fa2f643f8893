"""torch's copies and arithmetic as calls into the C++ library, which give the same bits."""

import ctypes
from collections.abc import Callable
from enum import IntEnum
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels.compat import TO_COPY
from qmoe_kernels.cpu.host_arguments import Pointer
from qmoe_kernels.cpu.library import DTYPES, Call
from qmoe_kernels.tensor import FLOAT_DTYPES

_AXES = 4
_ByAxis = ctypes.c_int64 * _AXES
_MOST_VALUES = 1 << 17
"""With more, torch's threads are worth the way back to Python."""
_aten = torch.ops.aten


class Operation(IntEnum):
    """As in csrc/host/arithmetic.cpp."""

    COPY = 0
    ADD = 1
    SUBTRACT = 2
    MULTIPLY = 3
    DIVIDE = 4
    RECIPROCAL_ROOT = 5


class _Step(ctypes.Structure):
    _fields_ = (
        ("operation", ctypes.c_int64),
        ("shape", _ByAxis),
        *(
            (f"{operand}_{field}", kind)
            for operand in ("out", "a", "b")
            for field, kind in (("data", ctypes.c_void_p), ("dtype", ctypes.c_int64), ("strides", _ByAxis))
        ),
    )
    held: list[Tensor]


_Form = tuple[Operation, Tensor, *tuple[Any, ...]]
"""The operation, where its result goes, and its one or two inputs."""


def _binary(operation: Operation) -> Callable[..., list[_Form]]:
    def forms(out: Tensor, a: Tensor, b: Any, **options: Any) -> list[_Form]:
        # Whether a lone number is first rounded to 16 bits depends on the op.
        is_scaling = operation in (Operation.MULTIPLY, Operation.DIVIDE) and not isinstance(b, Tensor)
        is_exact = is_scaling or a.dtype is torch.float32 or (isinstance(b, Tensor) and b.numel() > 1)
        is_exact = is_exact or (isinstance(b, Tensor) and b.dtype is a.dtype)
        return [(operation, out, a, b)] if is_exact and a.ndim and not options else []

    return forms


def _copy(out: Tensor, source: Tensor, *_: Any, **__: Any) -> list[_Form]:
    return [(Operation.COPY, out, source)]


def _join(out: Tensor, parts: list[Tensor], dim: int = 0) -> list[_Form]:
    if any(part.ndim != out.ndim for part in parts):
        return []
    places = out.split([part.shape[dim] for part in parts], dim)
    return [(Operation.COPY, place, part) for place, part in zip(places, parts, strict=True)]


_FORMS: dict[Any, Callable[..., list[_Form]]] = {
    **dict.fromkeys((_aten.add.Tensor, _aten.add_.Tensor), _binary(Operation.ADD)),
    **dict.fromkeys((_aten.sub.Tensor, _aten.sub_.Tensor), _binary(Operation.SUBTRACT)),
    **dict.fromkeys((_aten.mul.Tensor, _aten.mul_.Tensor), _binary(Operation.MULTIPLY)),
    **dict.fromkeys((_aten.div.Tensor, _aten.div_.Tensor), _binary(Operation.DIVIDE)),
    **dict.fromkeys((_aten.clone.default, _aten.contiguous.default, _aten.to.dtype, TO_COPY.default), _copy),
    _aten.copy_.default: lambda out, target, source, *_: _copy(out, source),
    _aten.cat.default: _join,
    _aten.neg.default: lambda out, x: [(Operation.MULTIPLY, out, x, -1)],
    _aten.pow.Tensor_Scalar: lambda out, x, power: [(Operation.MULTIPLY, out, x, x)] * (power == 2),
    _aten.rsqrt.default: lambda out, x: [(Operation.RECIPROCAL_ROOT, out, x)] * (x.dtype is torch.float32),
}


def as_calls(op: Any, args: Any, kwargs: Any, result: Any) -> list[Call]:
    """What writes the op's result into `result` again. Empty if there is no such thing."""
    calls = [_call(*form) for form in _FORMS[op](result, *args, **kwargs)] if op in _FORMS else []
    return [call for call in calls if call] if all(calls) else []


def _call(operation: Operation, out: Tensor, *inputs: Any) -> Call | None:
    if not all(isinstance(x, Tensor | int | float) for x in inputs) or not 0 < out.numel() <= _MOST_VALUES:
        return None
    given = (
        x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float32, device="cpu") for x in inputs
    )
    tensors = [out, *(x.expand(out.shape) for x in given)]
    if not all(x.dtype in FLOAT_DTYPES and x.is_cpu and not x.is_neg() for x in tensors):
        return None
    sizes, strides = _fewest_axes(out.shape, [x.stride() for x in tensors])
    if len(sizes) > _AXES or any(steps[-1] > 1 for steps in strides):
        return None
    padding = [1] * (_AXES - len(sizes))
    operands = (
        (x.data_ptr(), DTYPES[x.dtype], (*padding, *steps)) for x, steps in zip(tensors, strides, strict=True)
    )
    step = _Step(operation, (*padding, *sizes), *chain(*operands))
    step.held = [x.detach() for x in tensors]
    return Call("qmoe_arithmetic", "p", (Pointer.to(step),))


def _fewest_axes(
    shape: torch.Size, strides: list[tuple[int, ...]]
) -> tuple[list[int], list[tuple[int, ...]]]:
    """Without axes of one, and with neighbours joined where every tensor runs on from one into the other."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if size > 1 and axes and axes[-1][1] == tuple(size * step for step in steps):
            axes[-1] = axes[-1][0] * size, steps
        elif size > 1:
            axes.append((size, steps))
    sizes, by_axis = zip(*axes or [(1, (1,) * len(strides))], strict=True)
    return list(sizes), list(zip(*by_axis, strict=True))
