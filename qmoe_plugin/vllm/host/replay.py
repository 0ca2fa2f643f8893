"""The CPU's counterpart of a CUDA graph: record a small forward pass once, then repeat only its kernels.

For a few tokens, the Python of a model's layers takes longer than their arithmetic. A recording keeps every
tensor of one pass alive, so the same calls on the same addresses compute the next. It asks of a model what a
CUDA graph does: inputs in fixed buffers, and control flow that depends on their shapes alone.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from qmoe_kernels.compat import TorchDispatchMode, forward_hooks, is_mutating, tree_leaves
from qmoe_kernels.cpu import library

MAX_TOKENS = 32
"""With more, arithmetic dominates and a recording is large."""
REPEATS = 3
"""A batch size is recorded once this many steps in a row have had it."""
MAX_RECORDINGS = 4

_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
# Like our own ops, these are Python around C++ calls.
_WRAPPERS = {"vllm::cpu_gdn_attention_core", "vllm::mamba_mixer2", "vllm::short_conv"}
# The commonest ops between layers, in a form that needs no copy.
_WRITES_TO_OUT: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.add.Tensor: torch.add,
    torch.ops.aten.mul.Tensor: torch.mul,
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


def _storages(tree: Any) -> set[int]:
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}


def _recompute(op: Callable[[], Any], results: list[Tensor]) -> None:
    fresh = op()
    for result, value in zip(results, (fresh,) if isinstance(fresh, Tensor) else fresh, strict=True):
        result.copy_(value)


class Recording(TorchDispatchMode):
    """The torch ops and C++ calls of one run. `obstacle` names what, if anything, rules out a replay."""

    def __init__(self, run: Callable[[], Tensor]) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.checked = False
        self.held: list[Any] = []
        self._steps: list[Callable[[], Any]] = []
        token = library.recorder.set(self._steps.append)
        try:
            with self, _ValueReads(self):
                self.output = run()
        finally:
            library.recorder.reset(token)
        self._joined = library.joined(self._steps)

    def replay(self) -> Tensor:
        for step in self._joined:
            step()
        return self.output.clone()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "qmoe" or op.name() in _WRAPPERS:  # Record what its Python does.
            with self, _ValueReads(self):
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        result = op(*args, **kwargs)
        self.held.append(result)
        results = tree_leaves(result)
        if not _is_repeatable(op, args) or not all(map(torch.is_tensor, results)):
            self.obstacle = op.name()
        elif is_mutating(op):
            self._steps.append(partial(op, *args, **kwargs))
        elif "empty" in op.name() or _storages(results) <= _storages((args, kwargs)):
            pass  # an allocation or a view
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


class Replayer:
    """Stands in for `model.forward`. If the model cannot be replayed, it tells `on_obstacle` once.

    A pass that is made inside `undone()` leaves the model's recurrent states as they were. Where ranks
    share the model, `anyone` says whether any of them has set a flag: they must all make the same passes.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        on_obstacle: Callable[[str], None],
        undone: Callable[[], AbstractContextManager[None]] = nullcontext,
        anyone: Callable[[bool], bool] = bool,
    ) -> None:
        self._undone, self._anyone = undone, anyone
        self._model, self._forward, self._on_obstacle = model, model.forward, on_obstacle
        self.recordings: dict[tuple[Any, ...], Recording] = {}
        self._enabled = True
        self._last: tuple[Any, ...] = ()
        self._repeats = 0
        self._hooks = forward_hooks(model)
        self._own_hooks, self._unhooked_at = sum(map(len, self._hooks)), RemovableHandle.next_id

    def _has_added_hooks(self) -> bool:
        """Counting them is slow, and can be skipped until another hook is registered anywhere."""
        if self._unhooked_at != RemovableHandle.next_id:
            if sum(map(len, self._hooks)) > self._own_hooks:
                return True
            self._unhooked_at = RemovableHandle.next_id
        return False

    def __call__(self, **inputs: Any) -> Tensor:
        run = partial(self._forward, **inputs)
        if inputs["positions"].shape[-1] > MAX_TOKENS:
            return run()
        key = tuple((x.data_ptr(), x.shape) if isinstance(x, Tensor) else x for x in inputs.values())
        # A replay would skip the user's hooks.
        is_allowed = self._enabled and not self._has_added_hooks()
        recording = self.recordings.pop(key, None) if is_allowed else None
        is_unchecked = recording is not None and not recording.checked
        if self._anyone(is_unchecked) and not is_unchecked:
            self._rehearse(run, inputs)
        if not is_allowed:
            return run()
        self._last, self._repeats = key, self._repeats + 1 if key == self._last else 1
        if recording is None:
            return self._record(key, run) if self._repeats >= REPEATS else run()
        self.recordings[key] = recording  # The most recently used comes last.
        if recording.checked:
            return recording.replay()
        replayed = self._rehearse(recording.replay, inputs)  # The first replay must give what the model does.
        output, recording.checked = run(), True
        if not torch.allclose(replayed, output, rtol=0, atol=0, equal_nan=True):
            self._give_up("a replay that differed from the model")
        return output

    def _rehearse(self, run: Callable[[], Tensor], inputs: dict[str, Any]) -> Tensor:
        """A pass that leaves no trace. Writing a token's cache entry twice is harmless."""
        given = [(x, x.clone()) for x in inputs.values() if isinstance(x, Tensor)]
        with self._undone():
            output = run()
        for x, before in given:  # Embeddings that are passed in become the residual, which changes in place.
            x.copy_(before)
        return output

    def _record(self, key: tuple[Any, ...], run: Callable[[], Tensor]) -> Tensor:
        if len(self.recordings) == MAX_RECORDINGS:
            del self.recordings[next(iter(self.recordings))]
        recording = self.recordings[key] = Recording(run)
        # C++ calls know a weight by its address alone.
        recording.held += [
            tensor.untyped_storage() for tensor in (*self._model.parameters(), *self._model.buffers())
        ]
        if recording.obstacle:
            self._give_up(recording.obstacle)
        return recording.output.clone()

    def _give_up(self, obstacle: str) -> None:
        self._enabled = False
        self.recordings.clear()
        self._on_obstacle(obstacle)
