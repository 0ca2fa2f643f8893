"""A transformers model's decode step on the CPU, as a recording.

Only the cache and the mask change shape from step to step. Attention therefore runs on our kernel, which is
told of both before each replay, and which appends to the cache in place.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import DynamicCache

from qmoe_kernels import matmul, pack
from qmoe_kernels.cpu.dense_attention import DenseAttention
from qmoe_kernels.cpu.host_ops import row_means
from qmoe_kernels.cpu.recording import Recording
from qmoe_kernels.tensor import FLOAT_DTYPES

Inputs = dict[str, Any]
_SPARE_TOKENS = 256


class OwnKernels(TorchFunctionMode):
    """Runs attention, float linear layers and the means of norms on the kernels that a recording has."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, out = kwargs or {}, None
        if function is F.linear and not kwargs:
            out = _linear(*args)
        elif function is Tensor.mean and (args[1:], kwargs) == ((-1,), {"keepdim": True}):
            out = row_means(args[0]) if args[0].dtype is torch.float32 and args[0].ndim else None
        elif function is F.scaled_dot_product_attention:
            out = self.attend(*args, **kwargs)
        return function(*args, **kwargs) if out is None else out

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, *more: Any, **options: Any
    ) -> Tensor | None:
        """None for what the kernel does not do."""
        mask = options.get("attn_mask")
        if more or options.get("dropout_p") or options.get("is_causal") or not _alike(query, keys, values):
            return None
        if mask is not None and (mask.dtype, mask.shape) != (torch.bool, (len(keys), 1, 1, keys.shape[2])):
            return None
        return self.run(query, keys, values, mask, options.get("scale"))

    def run(self, query: Tensor, keys: Tensor, values: Tensor, mask: Any, scale: Any) -> Tensor | None:
        kernel = DenseAttention()
        kernel.hold(keys, values)
        kernel.use(keys.shape[2], None if mask is None else mask[:, 0, 0])
        return kernel(query, scale)


def _alike(first: Tensor, *others: Tensor | None) -> bool:
    plain = Tensor, torch.nn.Parameter
    return first.dtype in FLOAT_DTYPES and all(
        x is None or (type(x) in plain and x.dtype is first.dtype) for x in (first, *others)
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    suits = _alike(x, weight, bias) and weight.ndim == 2 and weight.is_contiguous()
    return matmul(x, pack(weight.detach()), bias) if suits else None


class DecodeStep:
    """`inputs` are those that `generate` gives the model, but with a mask only if some token is padding."""

    def __init__(self, forward: Callable[..., Any], inputs: Inputs) -> None:
        self._buffers = {name: inputs[name].clone() for name in ("input_ids", "position_ids")}
        self._layers = [_GrowingLayer() for _ in inputs["cache"].layers]

        def run(recording: Recording) -> Tensor:
            with _Recorder(recording, inputs, self._layers) as recorder:
                output = forward(**inputs | self._buffers | recorder.stand_ins)
            self._output_type = type(output)
            if recorder.attended != set(range(len(self._layers))) or set(output) != {"logits", "cache"}:
                recording.obstacle = "its attention or its outputs"
            return output.logits

        self._advance(inputs)
        self.recording = Recording(run)

    def __call__(self, inputs: Inputs) -> Any:
        for name, buffer in self._buffers.items():
            buffer.copy_(inputs[name])
        self._advance(inputs)
        return self._output_type(logits=self.recording.replay(), cache=inputs["cache"])

    def _advance(self, inputs: Inputs) -> None:
        mask = None if inputs["attention_mask"] is None else inputs["attention_mask"].bool()
        for own, layer in zip(self._layers, inputs["cache"].layers, strict=True):
            own.add_token(layer, mask)

    def let_go(self, cache: DynamicCache) -> None:
        """Leaves the cache as a plain step would, and keeps nothing of it."""
        for own, layer in zip(self._layers, cache.layers, strict=True):
            own.let_go(layer)


class _GrowingLayer:
    """Makes a cache layer's keys and values the start of longer buffers, so that a step copies none."""

    def __init__(self) -> None:
        self.kernel = DenseAttention()
        self._buffers: list[Tensor] = []
        self._shown: tuple[Any, Any] = None, None

    def _is_shown(self, layer: Any) -> bool:
        return layer.keys is self._shown[0] and layer.values is self._shown[1]

    def add_token(self, layer: Any, mask: Tensor | None) -> None:
        """Lengthens the layer by a token, which the kernel's next call writes."""
        length = layer.keys.shape[2]
        if not self._is_shown(layer) or length == self._buffers[0].shape[2]:
            self._buffers = []
            for old in (layer.keys, layer.values):
                self._buffers.append(
                    new := old.new_empty(*old.shape[:2], length + _SPARE_TOKENS, old.shape[3])
                )
                new[:, :, :length] = old
            self.kernel.hold(*self._buffers)
        keys, values = self._buffers
        self._shown = layer.keys, layer.values = (
            keys.narrow(2, 0, length + 1),
            values.narrow(2, 0, length + 1),
        )
        self.kernel.use(length + 1, mask)

    def let_go(self, layer: Any) -> None:
        if self._buffers and self._is_shown(layer):
            layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()
        self._buffers, self._shown = [], (None, None)
        self.kernel.let_go()


class _Recorder(OwnKernels):
    """Joins each update of the cache with the attention that follows it, in one call of a layer's kernel."""

    def __init__(self, recording: Recording, inputs: Inputs, layers: list[_GrowingLayer]) -> None:
        super().__init__()
        self.cache, self._layers, mask = inputs["cache"], layers, inputs["attention_mask"]
        self._mask = None if mask is None else mask[:, None, None].bool().clone()
        self.stand_ins = {"attention_mask": self._mask, "cache": _WatchedCache(self)}
        self.attended: set[int] = set()
        self._updated: tuple[Any, ...] = ()
        self.recording = recording
        recording.forbid(*(x for layer in self.cache.layers for x in (layer.keys, layer.values)))
        if self._mask is not None:
            recording.forbid(self._mask)

    def update(self, key: Tensor, value: Tensor, layer_idx: int, **unused: Any) -> tuple[Tensor, Tensor]:
        if self._updated or layer_idx in self.attended:
            self.recording.obstacle = "its updates of the cache"
        self._updated, layer = (layer_idx, key, value), self.cache.layers[layer_idx]
        return layer.keys, layer.values

    def run(self, query: Tensor, keys: Tensor, values: Tensor, mask: Any, scale: Any) -> Tensor | None:
        if self._updated and mask is self._mask:
            (index, *new), self._updated = self._updated, ()
            if keys is self.cache.layers[index].keys and values is self.cache.layers[index].values:
                self.attended.add(index)
                return self._layers[index].kernel(query, scale, *new)
        self.recording.obstacle = "its attention"
        return None


class _WatchedCache(DynamicCache):
    """Only masks may ask the cache anything: its length would be fixed in the recording."""

    def __init__(self, recorder: _Recorder) -> None:
        self.recorder = recorder

    def __getattribute__(self, name: str) -> Any:
        recorder = object.__getattribute__(self, "recorder")
        asker = sys._getframe(1).f_globals.get("__name__")  # noqa: SLF001  (Python documents it)
        if name not in ("update", "__class__") and asker != "transformers.masking_utils":
            recorder.recording.obstacle = f"the cache's {name}"
        return getattr(recorder if name == "update" else recorder.cache, name)
