"""Calibration text that the model writes itself, on from openings of many kinds.

Each token takes a pass over all weights, so a quantized copy does the writing, on qmoe's kernels. On a CPU
the copy is mapped from files: the system keeps as much of it in memory as there is room for.
"""

import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch
import yaml
from torch import Tensor, nn

from qmoe_kernels import Activation, QmoeError
from qmoe_layers import QuantEmbedding, QuantLinear
from qmoe_plugin.checkpoint import Checkpoint, StoredExperts, StoredWeight
from qmoe_plugin.checkpoint.config import explained
from qmoe_plugin.convert.arithmetic import draw
from qmoe_plugin.convert.data import copy_of
from qmoe_plugin.evaluate.footprint import ENGINE_BYTES, footprint_of, memory_of
from qmoe_plugin.evaluate.running import matrix_count
from qmoe_plugin.evaluate.streamed import Call
from qmoe_plugin.evaluate.text import load_tokenizer, window_length
from qmoe_plugin.loading.builder import Builder, return_freed_memory
from qmoe_plugin.loading.recipe import Recipe
from qmoe_plugin.models.build import fill_model
from qmoe_plugin.models.empty import empty_model

Module = TypeVar("Module", bound=nn.Module)

_OPENINGS = Path(__file__).with_name("openings.yaml")
_WINDOW = 128
"""Many short texts are more varied than a few long ones, and quicker to write."""

_LEAST_CACHE_BYTES = 400_000_000
_MOST_WINDOWS = 512
_STEPS_BETWEEN_TRIMS = 4
"""The KV cache is made anew for each token, and outgrows the holes that it leaves."""


def own_text_shape(checkpoint: Checkpoint, tokens: int) -> tuple[int, int]:
    """The number of windows, and their length."""
    length = min(tokens, _WINDOW, window_length(checkpoint))
    return tokens // length, length


class Author:
    """The copy of a model that writes. `folder` gets its files, and `advance` hears of their weights."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, folder: Path, advance: Callable[[int], object]
    ) -> None:
        self._checkpoint, self._tokenizer = checkpoint, load_tokenizer(checkpoint.folder)
        scheme, nbytes = copy_of(checkpoint, device)
        fits = nbytes + self._cache_allowance + ENGINE_BYTES < memory_of(device)
        self._device = device if fits else torch.device("cpu")
        builder = Builder(self._device, checkpoint.dtype, Recipe(scheme).resolve(checkpoint.modules()))
        # For one token of each text, torch's fused attention takes five times as long on a CPU.
        self._model = empty_model(checkpoint, attention="eager")
        fill_model(self._model, checkpoint, _CopiedLayers(builder, folder, advance), self._device)

    @property
    def _cache_allowance(self) -> int:
        """The size of four layers' experts in 16 bits, since conversion may take a few layers' memory."""
        layers = max(len(self._checkpoint.experts), 24)
        return max(_LEAST_CACHE_BYTES, 4 * 2 * matrix_count(self._checkpoint) // layers)

    def batches(self, windows: int, length: int) -> list[range]:
        """The numbers of the windows that are written together, so that their KV cache stays small."""
        each = length * (footprint_of(self._checkpoint).kv_bytes_per_token or 1)
        most = min(max(1, self._cache_allowance // each), _MOST_WINDOWS)
        step = math.ceil(windows / math.ceil(windows / most))
        return [range(windows)[first : first + step] for first in range(0, windows, step)]

    @torch.no_grad()
    def write(self, windows: range, length: int, advance: Callable[[int], object]) -> Tensor:
        """[windows, length], drawn from the model's own distribution. After a text's end comes another."""
        openings, generator = self._openings(), torch.Generator(self._device).manual_seed(windows.start)
        later = random.Random(windows.start)
        waiting = [deque(openings[number % len(openings)]) for number in windows]
        ends = {self._tokenizer.eos_token_id}
        columns, cache = [[queue.popleft() for queue in waiting]], None
        while len(columns) < length:
            with explained("the model in config.json cannot write text", OSError):
                ids = torch.tensor(columns[-1], device=self._device)[:, None]
                result = self._model(input_ids=ids, cache=cache, use_cache=True)
                logits, cache = result.logits[:, -1].float(), result.cache
            if not logits.sum().isfinite():
                raise QmoeError("the model's logits are not finite on its own text")
            columns.append([])
            for queue, drawn in zip(waiting, draw(logits.softmax(-1), generator)[:, 0].tolist(), strict=True):
                if not queue and drawn in ends:
                    queue.extend([drawn, *later.choice(openings)])
                columns[-1].append(queue.popleft() if queue else drawn)
            advance(len(windows))
            if not len(columns) % _STEPS_BETWEEN_TRIMS:
                return_freed_memory()
        return torch.tensor(columns).T.contiguous()

    def _openings(self) -> list[list[int]]:
        """Questions go through the model's chat template, if it has one."""
        found, tokenizer = yaml.safe_load(_OPENINGS.read_bytes()), self._tokenizer
        openings = [tokenizer.encode(text) for text in found["texts"]]
        for question in found["questions"]:
            if tokenizer.chat_template:
                with explained("the tokenizer's chat template cannot be used"):
                    turn = [{"role": "user", "content": question}]
                    question = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
            openings.append(tokenizer.encode(question, add_special_tokens=not tokenizer.chat_template))
        random.Random(0).shuffle(openings)
        return [opening for opening in openings if opening]


class _CopiedLayers:
    """What `fill_model` asks for."""

    def __init__(self, builder: Builder, folder: Path, advance: Callable[[int], object]) -> None:
        self._builder, self._advance = builder, advance
        self._files: Iterator[Path] = (folder / str(number) for number in itertools.count())

    def _mapped(self, layer: Module, weights: int) -> Module:
        for name, buffer in list(layer.named_buffers()):
            if buffer.is_cpu and buffer.numel():
                file = next(self._files)
                file.write_bytes(buffer.reshape(-1).view(torch.uint8).numpy().data)
                mapped = torch.from_file(str(file), shared=True, size=buffer.numel(), dtype=buffer.dtype)
                owner, _, attribute = name.rpartition(".")
                setattr(layer.get_submodule(owner), attribute, mapped.view(buffer.shape))
        self._advance(weights)
        return_freed_memory()
        return layer

    def linear(self, stored: StoredWeight, bias: Tensor | None, dtype: torch.dtype) -> nn.Module | None:
        if self._builder.scheme_of(stored).is_float:
            return None
        layer = QuantLinear.from_quantized(self._builder.weight(stored), bias)
        return Call(self._mapped(layer, math.prod(stored.shape)), self._builder.device, dtype)

    def embedding(
        self, stored: StoredWeight, padding_idx: int | None, dtype: torch.dtype
    ) -> nn.Module | None:
        layer = QuantEmbedding.from_quantized(self._builder.weight(stored), dtype)
        return Call(self._mapped(layer, 0), self._builder.device, dtype)

    def other(self, stored: StoredWeight, dtype: torch.dtype) -> None:
        return None

    def experts(self, stored: StoredExperts, activation: Activation, weight_on_input: bool) -> nn.Module:
        weights = sum(math.prod(weight.shape) for part in stored.projections for weight in part.weights)
        return self._mapped(self._builder.experts(stored, activation, weight_on_input), weights)
