"""The keywords that every matmul takes, and how they cross an op's boundary."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypedDict

import torch
from torch import Tensor

from qmoe_kernels.ops.checks import check_float_dtype
from qmoe_kernels.protocol.options import DEFAULTS, CallOptions, Elementwise, Epilogue, apply_elementwise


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

COARSE = "coarse"
"""A call with the default settings, whose inputs may be rounded as a fused MoE layer's are."""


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
    """`op(*arguments, call)`, with a pass after it if need be. `call` is text that `read_call` reads.

    `dtype` is the default for the result. `kept` gives the rows that the epilogue may change.
    """
    for name in settings:
        if name not in _NAMES:
            raise TypeError(f"unexpected keyword argument {name!r}; the settings are {', '.join(_NAMES)}")
    dtype, epilogue = settings.get("out_dtype") or dtype, settings.get("epilogue")
    check_float_dtype("a matmul", dtype)
    launch = f"{bool(settings.get('dependent_launch', True))};{settings.get('label') or ''}"
    if epilogue is None:
        return op(*arguments, f"{dtype};0;{launch}")
    if isinstance(epilogue, Epilogue):
        if not differentiable:
            return op(*arguments, f"{dtype};{epilogue.key};{launch}")
        epilogue = epilogue.function
    out = apply_elementwise(epilogue, op(*arguments, f"{torch.float32};0;{launch}"))
    return (out if kept is None else torch.where(kept()[..., None], out, 0)).to(dtype).contiguous()


@functools.lru_cache(1024)
def read_call(call: str) -> tuple[CallOptions, str]:
    """The options for the back end, and the label. Empty text means the defaults."""
    if call in ("", COARSE):
        return DEFAULTS, ""
    dtype, epilogue, dependent, label = call.split(";", 3)
    return CallOptions(
        getattr(torch, dtype.removeprefix("torch.")), int(epilogue), dependent == "True"
    ), label


def applying(call: str, x: Tensor) -> contextlib.AbstractContextManager[CallOptions]:
    """Inside an op: the options, under the label."""
    options, label = read_call(call)
    return _labelled(options, label, x.is_cuda) if label else contextlib.nullcontext(options)


@contextlib.contextmanager
def _labelled(options: CallOptions, label: str, on_gpu: bool) -> Iterator[CallOptions]:
    # NVTX takes a label as a format string.
    nvtx = torch.cuda.nvtx.range("{}", label) if on_gpu else contextlib.nullcontext()
    with torch.profiler.record_function(label), nvtx:
        yield options
