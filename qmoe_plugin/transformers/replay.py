"""When `generate` replays its decode steps. On a CPU a model's Python takes longer than its kernels."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from qmoe_kernels.compat import forward_hooks, is_compiled, is_unobserved, own_tensors
from qmoe_kernels.cpu.recording import AddedHooks, is_same
from qmoe_plugin.models.compat import attention_of
from qmoe_plugin.transformers.decode_step import DecodeStep, Inputs, OwnKernels

MAX_ROWS = 32
MAX_RECORDINGS = 4
UNRECORDED_STEPS = 2
"""A call that ends so soon is not worth a recording."""

_CHANGING = ("input_ids", "position_ids", "attention_mask", "cache")
_KNOWN_CODE = ("transformers.", "torch.nn.", "peft.", "qmoe_")

_kept: WeakKeyDictionary[nn.Module, tuple[Hashable, dict[Hashable, DecodeStep | None]]] = WeakKeyDictionary()
"""For each model, the state of its modules, and by kind of call a step or None if it cannot be replayed."""


class Generation:
    """Stands between one call of `generate` and its model.

    A plain model's decode steps run on `OwnKernels`, so they give the same bits whether replayed or not.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._cache: Any = None
        self._kind: Hashable = None
        self._steps: dict[Hashable, DecodeStep | None] | None = None
        self._step: DecodeStep | None = None
        self._count = 0
        self._suits = True
        self._is_new = self._is_checked = self._is_refused = False

    def __call__(self, forward: Callable[..., Any], inputs: Inputs) -> Any:
        if self._cache is None:
            self._cache = inputs.get("cache")
        if not (self._suits and self._is_decode_step(inputs)):
            return forward(**inputs)
        mask = inputs.get("attention_mask")
        simple = inputs | {"attention_mask": None if mask is None or mask.all() else mask}
        if self._kind is None:
            self._begin(_kind_of(simple))
        if not self._suits or _kind_of(simple) != self._kind or self._hooks:
            return forward(**inputs)
        if self._is_checked and self._step:
            return self._step(simple)
        with _undone(self._cache):
            replayed = self._rehearse(forward, simple)
        with OwnKernels():
            output = forward(**inputs)
        if replayed is not None:  # Each call's first replay must give what the model does.
            self._is_checked = is_same(replayed, output.logits)
            if not self._is_checked:  # An old recording may only be out of date.
                self._step, self._is_refused = None, self._is_new
        return output

    def _rehearse(self, forward: Callable[..., Any], inputs: Inputs) -> Tensor | None:
        """Tries the recording and gives its logits, or else makes one if it is time to."""
        self._count += 1
        if self._step:
            return self._step(inputs).logits
        if not self._is_refused and self._count > UNRECORDED_STEPS:
            step, self._is_new = DecodeStep(forward, inputs), True
            self._is_refused = step.recording.obstacle is not None
            self._step = None if self._is_refused else step
        return None

    def _is_decode_step(self, inputs: Inputs) -> bool:
        ids, positions, mask, cache = map(inputs.get, _CHANGING)
        return (
            type(cache) is DynamicCache
            and cache is self._cache
            and isinstance(ids, Tensor)
            and isinstance(positions, Tensor)
            and ids.is_cpu
            and is_unobserved(ids)
            and ids.shape[1:] == (1,)
            and len(ids) <= MAX_ROWS
            and bool(length := cache.get_seq_length())
            and (mask is None or getattr(mask, "shape", None) == (len(ids), length + 1))
            and all(isinstance(x, int | None) for name, x in inputs.items() if name not in _CHANGING)
        )

    def _begin(self, kind: Hashable) -> None:
        self._kind, self._hooks, modules = kind, AddedHooks(self.model), list(self.model.modules())
        tensors = [x for module in modules for x in own_tensors(module).values()]
        is_ordinary = all(type(x) in (Tensor, nn.Parameter) and x.is_cpu for x in tensors)
        self._suits = is_ordinary and _is_plain(self.model, modules, self._cache)
        # A rehearsal would read offloaded experts again.
        if not self._suits or self.model.expert_cache is not None:
            self._is_refused = True
            return
        # C++ calls know a weight by its address alone.
        self._held = [x.detach() for x in tensors]
        state = *map(id, modules), *((x.data_ptr(), x.shape, x.dtype) for x in self._held)
        if _kept.get(self.model, [None])[0] != state:
            _kept[self.model] = state, {}
        self._steps = _kept[self.model][1]
        self._is_refused = self._steps.get(kind, True) is None
        self._step = self._steps.pop(kind, None)  # Another thread must not share its buffers.

    def end(self) -> None:
        if self._step:
            self._step.let_go(self._cache)
        if self._steps is not None and (self._step or self._is_refused):
            self._steps[self._kind] = self._step
            for oldest in list(self._steps)[:-MAX_RECORDINGS]:
                self._steps.pop(oldest, None)


def _kind_of(inputs: Inputs) -> Hashable:
    """All of a step's inputs that a recording depends on."""
    tensors = ((inputs[name].shape, inputs[name].dtype) for name in _CHANGING[:2])
    settings = ((name, x) for name, x in inputs.items() if name not in _CHANGING)
    return *tensors, *settings, inputs["attention_mask"] is None


def _is_plain(model: Any, modules: list[nn.Module], cache: Any) -> bool:
    """Every layer attends to its whole past as it is cached, and runs no code of the user's."""
    hooks = (hook for table in forward_hooks(model) for hook in table.values())
    layers = *cache.layers, *DynamicCache(config=model.config).layers
    code = {type(module).forward for module in modules} | {ALL_ATTENTION_FUNCTIONS["sdpa"]}
    return (
        model.is_backend_compatible()
        and attention_of(model) == "sdpa"
        and getattr(model.config.get_text_config(), "kv_lora_rank", None) is None
        and not (cache.offloading or torch.is_autocast_enabled("cpu") or torch.is_grad_enabled())
        and all(type(layer) is DynamicLayer for layer in layers)
        and all(layer.is_initialized for layer in cache.layers)
        and all(getattr(hook, "__module__", None) == "transformers.utils.output_capturing" for hook in hooks)
        and not any(module.training or "forward" in vars(module) or is_compiled(module) for module in modules)
        and all(str(getattr(function, "__module__", None)).startswith(_KNOWN_CODE) for function in code)
    )


@contextmanager
def _undone(cache: Any) -> Iterator[None]:
    """A step gives each layer new tensors, and leaves the old ones as they are."""
    before = [(layer, layer.keys, layer.values) for layer in cache.layers]
    try:
        yield
    finally:
        for layer, keys, values in before:
            layer.keys, layer.values = keys, values
