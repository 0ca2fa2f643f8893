"""Serving model code that reads a layer's `weight` itself, where a quantized layer has none.

Reads that can be foreseen keep the layer in float. Any other gets a float copy, made when it is first read.
"""

import dis
import functools
import inspect
import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger

from qmoe_plugin.vllm.compat import own_buffers, set_own_buffers

logger = init_logger("vllm.qmoe")

_METADATA = {"dtype", "device", "shape", "size", "ndim", "dim", "numel", "is_cuda", "is_meta"}
_EACH = "*"
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


@functools.cache
def _reads(code: CodeType) -> dict[int, tuple[tuple[str, ...], bool]]:
    """By offset, each `a.b.weight` in a function: the names before it, and whether its values are wanted."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    found, path = {}, []
    for step, following in pairwise(steps):
        if step.opname not in _LOADS:
            path = [step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval]
            continue
        if step.argval == "weight":
            found[step.offset] = (
                tuple(path),
                not (following.opname in _LOADS and following.argval in _METADATA),
            )
        path.append(step.argval)
    return found


def methods_of(kind: type) -> Iterator[tuple[str, CodeType]]:
    """Those that a model's own code gives a class, as opposed to torch and vLLM's common layers."""
    for base in kind.__mro__:
        if not base.__module__.startswith(("torch.", "vllm.model_executor.layers.")):
            for name, method in vars(base).items():
                if inspect.isfunction(method):
                    yield name, getattr(inspect.unwrap(method), "__code__", method.__code__)


@functools.cache
def _paths_read(kind: type) -> set[tuple[str, ...]]:
    """Each `path` of `self.path.weight` in the methods that a class runs after it has loaded.

    Where a method reads the weight of a local variable, any attribute that it names may list such layers.
    """
    paths: set[tuple[str, ...]] = set()
    for name, method in methods_of(kind):
        if name == "__init__" or "load" in name:
            continue
        for code in (method, *filter(inspect.iscode, method.co_consts)):
            for path, values in _reads(code).values() if "weight" in code.co_names else ():
                if values and path[0] == "self":
                    paths.add(path[1:])
                elif values and len(path) == 1:
                    paths |= {(attribute, _EACH) for attribute in method.co_names}
    return paths


def foreseen_reads(module: nn.Module, compiled: bool = False) -> Iterator[tuple[Any, bool]]:
    """Layers whose weight some branch of their owner reads, and whether that owner can be compiled."""
    compiled = compiled or hasattr(module, "do_not_compile")
    for path in _paths_read(type(module)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            found = module.get_submodule(".".join(name for name in path if name != _EACH))
            if _EACH not in path:
                yield found, compiled
            elif isinstance(found, nn.ModuleList):
                yield from ((layer, compiled) for layer in found)
    for child in module.children():
        yield from foreseen_reads(child, compiled)


class FloatCopy(dict[str, Any]):
    """A quantized layer's table of buffers, where `nn.Module` looks for an attribute that it lacks.

    `layer.weight` finds the float copy here. `hasattr` and `getattr` do not: code that asks first is
    ready for a quantized layer, and some of it asks every layer of the model.
    """

    def __init__(self, layer: Any, name: str, like: Tensor) -> None:
        super().__init__(own_buffers(layer))
        self._module, self._name, self._like = layer.quantized, name, like
        self._device = layer.qweight.device
        self._storage: weakref.ref[torch.UntypedStorage] | None = None
        self._kept: Tensor | None = None
        self.loading = True
        set_own_buffers(layer, self)

    @staticmethod
    def of(layer: nn.Module) -> "FloatCopy | None":
        return table if isinstance(table := own_buffers(layer), FloatCopy) else None

    @staticmethod
    def remove(layer: nn.Module) -> None:
        set_own_buffers(layer, dict(own_buffers(layer)))

    @staticmethod
    def _wants_values() -> bool | None:
        """None unless `nn.Module.__getattr__` is asking on behalf of a `layer.weight` in its caller."""
        here = inspect.currentframe()
        asking = here and here.f_back and here.f_back.f_back
        del here  # A frame that holds itself would keep every caller's tensors until the next collection.
        if not asking or asking.f_code.co_name != "__getattr__" or (reader := asking.f_back) is None:
            return None
        return _reads(reader.f_code).get(reader.f_lasti, (None, None))[1]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (name == "weight" and self._wants_values() is not None)

    def __missing__(self, name: str) -> Tensor:
        if name != "weight":
            raise KeyError(name)
        if not self._wants_values():
            return torch.empty((), dtype=self._like.dtype, device=self._device).expand(self._like.shape)
        if self._kept is None:
            with torch.inference_mode(False):
                alive = self.alive()
                self._kept = nn.Parameter(self._values() if alive is None else alive, requires_grad=False)
            self._storage = weakref.ref(self._kept.untyped_storage())
            if not self.loading:
                logger.info("qmoe: the model reads %s.weight itself, so it gets a float copy", self._name)
        return self._kept

    def _values(self) -> Tensor:
        return self._module.dequantize(self._like.dtype).contiguous()

    def alive(self) -> Tensor | None:
        """The copy, if the model has read it and anything still uses its memory."""
        if self._storage is None or (storage := self._storage()) is None:
            return None
        return self._like.new_empty(0, device=self._device).set_(storage).view(self._like.shape)

    def refresh(self) -> None:
        """After new weights were installed, and before the model's hooks see them."""
        if (copy := self.alive()) is not None:
            copy.copy_(self._values())

    def changed(self) -> Tensor | None:
        """The copy, if the model has written to it."""
        kept = self._kept
        return None if kept is None or torch.equal(kept, self._values()) else kept

    def end_loading(self) -> None:
        """Most hooks that run after loading read a weight only to derive something from it."""
        if self.loading:
            self.loading, self._kept = False, None
