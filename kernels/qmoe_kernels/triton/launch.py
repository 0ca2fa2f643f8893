"""Starting a kernel: on a GPU, in Triton's interpreter, or only on paper."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.triton.target import TARGETS, Target, query

INTERPRETED: bool = triton.knobs.runtime.interpret


def device_function(function: Callable[..., Any]) -> Any:
    """A function that kernels call. The interpreter runs it as it is, which is many times faster."""
    return function if INTERPRETED else triton.jit(function)


@dataclass(frozen=True)
class Constant:
    """A dataclass of compile-time parameters as the compiler is given it: each attribute is a constexpr."""

    parameters: Any

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.parameters, name)
        return tl.constexpr(Constant(found) if is_dataclass(found) else found)

    @property
    def cache_key(self) -> str:
        """Triton keys its disk cache on this, so it has to follow the source of device functions within."""
        values = (
            Constant(value) if is_dataclass(value) else value for value in vars(self.parameters).values()
        )
        return repr([getattr(value, "cache_key", value) for value in values])


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


_assumed: ContextVar[Target | None] = ContextVar("assumed", default=None)
_recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def assuming(target: Target) -> contextlib.AbstractContextManager[Target]:
    """Make every choice as on `target`, wherever the tensors are."""
    return _setting(_assumed, target)


def recording() -> contextlib.AbstractContextManager[list[Launch]]:
    """Collect the launches instead of running them."""
    return _setting(_recorded, [])


def target_of(device: torch.device) -> Target:
    if (assumed := _assumed.get()) is not None:
        return assumed
    if device.type == "cuda":
        return query(torch.cuda.current_device() if device.index is None else device.index)
    if INTERPRETED:
        return TARGETS["sm90"]
    raise QmoeError(f"the Triton kernels need a GPU, or TRITON_INTERPRET=1; the weight is on {device}")


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, dense and on a 16-byte boundary. Triton would compile another variant for any other."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def for_compiler(argument: Any, target: Target) -> Any:
    """On AMD, Triton compiles apart for tensors under and over 2 GB, unless they are wrapped."""
    if is_dataclass(argument):
        return Constant(argument)
    if target.capability or not isinstance(argument, Tensor | tuple):
        return argument
    if isinstance(argument, Tensor):
        return triton.runtime.jit.TensorWrapper(argument, argument.dtype)
    return type(argument)(*(for_compiler(part, target) for part in argument))


def _run(start: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """A rare mix of dtypes may need more shared memory than the rule expects. It then prefetches less."""
    try:
        start(*arguments, **options)
    except triton.OutOfResources:
        if options.get("num_stages", 1) == 1:
            raise
        _run(start, arguments, options | {"num_stages": options["num_stages"] - 1})


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    device: torch.device,
    *arguments: Any,
    dependent: bool = True,
    **options: Any,
) -> None:
    """Run on the current stream of `device`.

    With `dependent`, the kernel may start before the one ahead of it ends. Every kernel begins with
    `await_inputs`, so that is always safe.
    """
    target = target_of(device)
    if target.has_dependent_launch:
        options["launch_pdl"] = dependent
    if (recorded := _recorded.get()) is not None:
        recorded.append(Launch(kernel, grid, arguments, options))
    elif INTERPRETED:
        # The interpreter computes in NumPy, which warns of overflow in lanes that are masked later.
        with np.errstate(all="ignore"):
            _run(kernel[grid], arguments, options)
    else:
        with torch.cuda.device(device):
            _run(kernel[grid], tuple(for_compiler(argument, target) for argument in arguments), options)
