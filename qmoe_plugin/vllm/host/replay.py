"""Which of a served model's forward passes are recorded and replayed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels.cpu.recording import AddedHooks, Recording, is_same

MAX_TOKENS = 32
"""With more, arithmetic dominates and a recording is large."""
REPEATS = 3
"""A batch size is recorded once this many steps in a row have had it."""
MAX_RECORDINGS = 4
_WRAPPERS = {"vllm::cpu_gdn_attention_core", "vllm::mamba_mixer2", "vllm::short_conv"}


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
        self._hooks = AddedHooks(model)

    def __call__(self, **inputs: Any) -> Tensor:
        run = partial(self._forward, **inputs)
        if inputs["positions"].shape[-1] > MAX_TOKENS:
            return run()
        key = tuple((x.data_ptr(), x.shape) if isinstance(x, Tensor) else x for x in inputs.values())
        is_allowed = self._enabled and not self._hooks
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
        if not is_same(replayed, output):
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
        recording = self.recordings[key] = Recording(lambda _: run(), _WRAPPERS)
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
