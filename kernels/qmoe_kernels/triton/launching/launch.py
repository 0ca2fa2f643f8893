"""Starting a kernel: on a GPU, in Triton's interpreter, or only on paper."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import fields
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import InterpreterError

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.triton.launching import compat
from qmoe_kernels.triton.launching.target import TARGETS, Parameters, Target, query

INTERPRETED: bool = triton.knobs.runtime.interpret


def device_function(function: Callable[..., Any]) -> Any:
    """A function that kernels call. The interpreter runs it as it is, which is many times faster."""
    return function if INTERPRETED else triton.jit(function)


class Constant(str):
    """`Parameters` as the compiler is given them: each attribute is a constexpr.

    Triton hashes its constants at every launch, keys its disk cache on their text, and writes them as JSON
    for its hooks. So this is a string, which follows the source of the device functions within.
    """

    parameters: Parameters

    def __new__(cls, parameters: Any) -> Self:
        values = (_as_constant(getattr(parameters, field.name)) for field in fields(parameters))
        self = super().__new__(cls, [getattr(value, "cache_key", value) for value in values])
        self.parameters = parameters
        return self

    @property
    def cache_key(self) -> str:
        return str(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return tl.constexpr(_as_constant(getattr(self.parameters, name)))


_constant = functools.cache(Constant)


def _as_constant(value: Any) -> Any:
    return _constant(value) if isinstance(value, Parameters) else value


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


_assumed: ContextVar[Target | None] = ContextVar("assumed", default=None)
_recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)
_starters: dict[tuple[Any, ...], compat.Starter] = {}


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def assuming(target: Target) -> contextlib.AbstractContextManager[Target]:
    """Make every choice as on `target`, wherever the tensors are."""
    return setting(_assumed, target)


def recording() -> contextlib.AbstractContextManager[list[Launch]]:
    """Collect the launches instead of running them."""
    return setting(_recorded, [])


def target_of(device: torch.device) -> Target:
    if (assumed := _assumed.get()) is not None:
        return assumed
    if device.type == "cuda":
        return query(torch.cuda.current_device() if device.index is None else device.index)
    if INTERPRETED:
        return TARGETS["sm90"]
    raise QmoeError(f"the Triton kernels need a GPU, or TRITON_INTERPRET=1; the weight is on {device}")


def cdiv(dividend: int, divisor: int) -> int:
    """Triton's own takes a microsecond on the host."""
    return -(-dividend // divisor)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, dense and on a 16-byte boundary. Triton would compile another variant for any other."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def for_compiler(arguments: tuple[Any, ...], target: Target) -> list[Any]:
    values = arguments if target.capability else map(_wrapped, arguments)
    return [_constant(value) if isinstance(value, Parameters) else value for value in values]


def _wrapped(argument: Any) -> Any:
    """On AMD, Triton compiles apart for tensors under and over 2 GB, unless they are wrapped."""
    if isinstance(argument, Tensor):
        return triton.reinterpret(argument, argument.dtype)
    return type(argument)(*map(_wrapped, argument)) if isinstance(argument, tuple) else argument


def _compile_and_run(start: Callable[..., Any], arguments: list[Any], options: dict[str, Any]) -> Any:
    """A rare mix of dtypes may need more shared memory than the rule expects. It then prefetches less."""
    try:
        return start(*arguments, **options)
    except triton.OutOfResources:
        if options.get("num_stages", 1) == 1:
            raise
        return _compile_and_run(start, arguments, options | {"num_stages": options["num_stages"] - 1})


def _interpret(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]
) -> None:
    try:
        # The interpreter computes in NumPy, which warns of overflow in lanes that are masked later.
        with np.errstate(all="ignore"):
            kernel[grid](*arguments, **options)
    except InterpreterError as error:
        raise error.__cause__ if isinstance(error.__cause__, QmoeError) else error from None


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    device: torch.device,
    *arguments: Any,
    dependent: bool = True,
    **options: Any,
) -> None:
    """Run on the current stream of `device`.

    With `dependent`, the kernel may start before the one ahead of it ends. Every kernel calls
    `await_inputs` before it reads what that one may write, so that is always safe.
    """
    target = target_of(device)
    if target.has_dependent_launch:
        options["launch_pdl"] = dependent
    if (recorded := _recorded.get()) is not None:
        recorded.append(Launch(kernel, grid, arguments, options))
    elif INTERPRETED:
        _interpret(kernel, grid, arguments, options)
    elif device.index not in (None, current := compat.current_device()):
        with torch.cuda.device(device):
            launch(kernel, grid, device, *arguments, dependent=dependent, **options)
    else:
        # Triton's own launch reads its settings and looks over the kernel's globals each time.
        key = id(kernel), current, *options.values(), *compat.specialization(kernel, current, arguments)
        if (start := _starters.get(key)) is not None:
            return start(grid, arguments)
        compiled = _compile_and_run(kernel[grid], for_compiler(arguments, target), options)
        _starters[key] = compat.starter(compiled, current)
