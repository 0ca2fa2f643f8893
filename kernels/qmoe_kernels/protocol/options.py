"""Settings that every matmul takes."""

import inspect
import itertools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qmoe_kernels.errors import QmoeError

Elementwise = Callable[[Tensor, Tensor, Tensor], Tensor]

_EPILOGUES: dict[int, "Epilogue"] = {}
_keys = itertools.count(1)


class Epilogue:
    """`function(value, row, column)`, compiled into the GPU kernel and run on float32 sums before the store.

    Elsewhere it runs on torch tensors, as a pass over the result. So it must either use operators alone, or
    come with `kernel`, its twin under `triton.jit`. Make each epilogue once: it lives as long as the process.
    """

    def __init__(self, function: Elementwise, kernel: Any = None) -> None:
        if kernel is None and not (inspect.isfunction(function) and function.__name__.isidentifier()):
            raise QmoeError(
                "an Epilogue is compiled from its source, so write it with `def`, or give a kernel"
            )
        self.function, self.kernel, self.key = function, kernel, next(_keys)
        _EPILOGUES[self.key] = self


def apply_elementwise(function: Elementwise, values: Tensor, rows: Tensor | None = None) -> Tensor:
    """`function` on [..., N], in float32. By default rows are numbered through all the leading axes."""
    *lead, width = values.shape
    if rows is None:
        rows = torch.arange(values.shape[:-1].numel(), device=values.device, dtype=torch.int32)
    columns = torch.arange(width, device=values.device, dtype=torch.int32)
    return function(values.float(), rows.view(*lead, 1), columns).expand(values.shape)


class CallOptions(NamedTuple):
    """What an op passes on to its back end. Without a `dtype`, the result has that of the activations."""

    dtype: torch.dtype | None = None
    epilogue_key: int = 0
    dependent_launch: bool = True

    @property
    def epilogue(self) -> Epilogue | None:
        return _EPILOGUES[self.epilogue_key] if self.epilogue_key else None

    def widen(self, x: Tensor) -> Tensor:
        """A basic op rounds to the dtype of x, which must not come before an epilogue or another dtype."""
        return x if self.epilogue is None and self.dtype in (None, x.dtype) else x.float()

    def finish(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """The epilogue as a pass of its own, then the cast."""
        if self.epilogue is not None:
            values = apply_elementwise(self.epilogue.function, values)
        return values.to(self.dtype or dtype).contiguous()


DEFAULTS = CallOptions()


def is_batch_invariant() -> bool:
    """Whether vLLM is asked for results that do not depend on the rest of the batch."""
    return bool(int(os.environ.get("VLLM_BATCH_INVARIANT") or 0))
