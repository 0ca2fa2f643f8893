"""The CPU's counterpart of a CUDA graph: record a small forward pass once, then repeat only its kernels.

For a few tokens, the Python of a model's layers takes longer than their arithmetic. A recording keeps every
tensor of one pass alive, so the same calls on the same addresses compute the next. It asks of a model what a
CUDA graph does: inputs in fixed buffers, and control flow that depends on their shapes alone.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from qmoe_kernels.compat import SOFTMAX, TorchDispatchMode, forward_hooks, is_mutating
from qmoe_kernels.cpu import library
from qmoe_kernels.cpu.small_ops import as_calls

_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
# Common ops between layers, in a form that needs no copy and little parsing.
_WRITES_TO_OUT: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.add.Tensor: torch.add,
    torch.ops.aten.mul.Tensor: torch.mul,
    SOFTMAX: lambda x, dim, widens, out: torch.softmax(x, dim, out=out),
    torch.ops.aten.topk.default: torch.topk,
}


def _is_repeatable(op: Any, args: Any) -> bool:
    """Whether a call's results keep their shapes, and only tensors carry its effect."""
    if op is torch.ops.aten.index.Tensor:
        return all(index is None or index.dtype is not torch.bool for index in args[1])
    if op is torch.ops.aten.one_hot.default:
        return len(args) > 1 and args[1] > 0  # The number of classes is given.
    return op is torch.ops.aten.detach_.default or (
        op.namespace == "aten" and _UNREPEATABLE.isdisjoint(op.tags)
    )


def _storages(*arguments: Any) -> set[int]:
    leaves = (x for given in arguments for x in (given if isinstance(given, list | tuple) else [given]))
    return {x.untyped_storage().data_ptr() for x in leaves if isinstance(x, Tensor)}


def _recompute(op: Callable[[], Any], results: list[Tensor]) -> None:
    fresh = op()
    for result, value in zip(results, (fresh,) if isinstance(fresh, Tensor) else fresh, strict=True):
        result.copy_(value)


def is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and torch.allclose(a, b, 0, 0, equal_nan=True)


class Recording(TorchDispatchMode):
    """The torch ops and C++ calls of one run. `obstacle` names what, if anything, rules out a replay.

    `wrappers` names the ops that are, like our own, only Python around C++ calls.
    """

    def __init__(self, run: Callable[["Recording"], Tensor], wrappers: Container[str] = ()) -> None:
        super().__init__()
        self._wrappers = wrappers
        self.obstacle: str | None = None
        self.checked = False
        self.held: list[Any] = []
        self._steps: list[Callable[[], Any]] = []
        self._forbidden: dict[int, Tensor] = {}
        token = library.recorder.set(self._steps.append)
        try:
            with self, _ValueReads(self):
                self.output = run(self)
        finally:
            library.recorder.reset(token)
        self._forbidden.clear()
        self._joined = library.joined(self._steps)

    def forbid(self, *tensors: Tensor) -> None:
        """Later passes have others in their place, so a recorded op on one of these is an obstacle."""
        self._forbidden |= {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}

    def replay(self) -> Tensor:
        for step in self._joined:
            step()
        return self.output.clone()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.obstacle:
            return op(*args, **kwargs)
        read = _storages(*args, *kwargs.values())
        if not read.isdisjoint(self._forbidden):
            self.obstacle = f"{op.name()} on a tensor that changes its shape"
        if op.namespace == "qmoe" or op.name() in self._wrappers:  # Record what its Python does.
            with self, _ValueReads(self):
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        result = op(*args, **kwargs)
        self.held.append(result)
        results = [] if result is None else list(result) if isinstance(result, list | tuple) else [result]
        if not _is_repeatable(op, args) or not all(map(torch.is_tensor, results)):
            self.obstacle = op.name()
        elif not is_mutating(op) and ("empty" in op.name() or _storages(results) <= read):
            pass  # an allocation or a view
        elif calls := as_calls(op, args, kwargs, result):
            self._steps += calls
        elif is_mutating(op):
            self._steps.append(partial(op, *args, **kwargs))
        elif op in _WRITES_TO_OUT:
            self._steps.append(partial(_WRITES_TO_OUT[op], *args, **kwargs, out=result))
        else:
            self._steps.append(partial(_recompute, partial(op, *args, **kwargs), results))
        return result


class _ValueReads(TorchFunctionMode):
    """These hand a tensor's values to Python without passing the dispatcher."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self._recording.obstacle = function.__name__
        return function(*args, **kwargs or {})


class AddedHooks:
    """True while a model has more forward hooks than at first. Whatever skips its modules would miss them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._hooks = forward_hooks(model)
        self._own, self._unhooked_at = sum(map(len, self._hooks)), RemovableHandle.next_id

    def __bool__(self) -> bool:
        """Counting them is slow, and can be skipped until another hook is registered anywhere."""
        if self._unhooked_at != RemovableHandle.next_id:
            if sum(map(len, self._hooks)) > self._own:
                return True
            self._unhooked_at = RemovableHandle.next_id
        return False
