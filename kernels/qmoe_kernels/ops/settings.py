"""The keywords that every matmul takes, and how they cross an op's boundary."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypedDict

import torch
from torch import Tensor

from qmoe_kernels.ops.checks import check_float_dtype
from qmoe_kernels.options import Elementwise, Epilogue, Options, apply_elementwise


class Settings(TypedDict, total=False):
    """Each may be left out.

    Attributes:
        out_dtype: of the result. Sums are float32 until they are cast to it.
        epilogue: `f(value, row, column)` on the sums, after the bias. An `Epilogue` runs inside the GPU
            kernel. Any other callable runs as a pass over the result.
        dependent_launch: let the kernel be scheduled while the one ahead finishes, where the GPU can.
        label: a name for the call in torch's profiler and in NVTX.
    """

    out_dtype: torch.dtype | None
    epilogue: Epilogue | Elementwise | None
    dependent_launch: bool
    label: str | None


_NAMES = ("out_dtype", "epilogue", "dependent_launch", "label")


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def call_with(
    op: Callable[..., Tensor],
    arguments: tuple[object, ...],
    settings: Settings,
    dtype: torch.dtype,
    differentiable: bool = False,
    kept: Callable[[], Tensor] | None = None,
) -> Tensor:
    """`op(*arguments, dtype, epilogue key, dependent launch, label)`, with a pass after it if need be.

    `dtype` is the default for the result. `kept` gives the rows that the epilogue may change.
    """
    for name in settings:
        if name not in _NAMES:
            raise TypeError(f"unexpected keyword argument {name!r}; the settings are {', '.join(_NAMES)}")
    dtype, epilogue = settings.get("out_dtype") or dtype, settings.get("epilogue")
    check_float_dtype("a matmul", dtype)
    launch = settings.get("dependent_launch", True), settings.get("label") or ""
    if epilogue is None:
        return op(*arguments, dtype, 0, *launch)
    if isinstance(epilogue, Epilogue):
        if not differentiable:
            return op(*arguments, dtype, epilogue.key, *launch)
        epilogue = epilogue.function
    out = apply_elementwise(epilogue, op(*arguments, torch.float32, 0, *launch))
    return (out if kept is None else torch.where(kept()[..., None], out, 0)).to(dtype).contiguous()


@contextlib.contextmanager
def applying(
    x: Tensor, dtype: torch.dtype, epilogue: int, dependent_launch: bool, label: str
) -> Iterator[Options]:
    """Inside an op: the settings for the back end, under the label."""
    with contextlib.ExitStack() as ranges:
        if label:
            ranges.enter_context(torch.profiler.record_function(label))
        if label and x.is_cuda:
            torch.cuda.nvtx.range_push(label)
            ranges.callback(torch.cuda.nvtx.range_pop)
        yield Options(dtype, epilogue, dependent_launch)
