"""Running a model with one matrix in memory at a time. Each is read when its turn comes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from qmoe_kernels import Activation, QmoeError
from qmoe_plugin.checkpoint import Checkpoint, StoredExperts, StoredProjection, StoredWeight
from qmoe_plugin.checkpoint.config import explained
from qmoe_plugin.checkpoint.rearranged import GatheredWeight
from qmoe_plugin.checkpoint.stored import values_of
from qmoe_plugin.loading.builder import return_freed_memory
from qmoe_plugin.models.build import build_model


@dataclass(frozen=True, eq=False)
class Inputs:
    """What a matrix is applied to. Matrices that share their inputs are given the same object.

    Attributes:
        rows: [tokens, K].
        shares: [tokens], the router's weight for each row of an expert.
        pool: for an expert's gate and up, the inputs of the whole layer.
        tokens: [tokens], for an expert, each row's number among the layer's.
    """

    rows: Tensor
    shares: Tensor | None = None
    pool: "Inputs | None" = None
    tokens: Tensor | None = None

    @property
    def token_numbers(self) -> Tensor:
        return torch.arange(len(self.rows), device=self.rows.device) if self.tokens is None else self.tokens

    def add_to(self, total: Tensor, outputs: Tensor, factor: int = 1) -> None:
        """Add each row's `outputs`, times its share, to its token's row of the float32 `total`."""
        weighted = outputs.float() if self.shares is None else outputs * self.shares[:, None]
        total.index_add_(0, self.token_numbers, weighted, alpha=factor)


Use = tuple[StoredWeight, Inputs]

Group = Mapping[int, Inputs]
"""The inputs of a few experts, by their numbers."""


class StreamedModel:
    """A checkpoint's transformers model. Subclasses watch or change what happens at each matrix."""

    weights_at_a_time = 0
    """Experts are applied in groups whose down projections have about this many weights, or else singly."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        advance: Callable[[int], object],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`advance` is told the number of weights in each matrix, once that has been applied."""
        self.device, self.dtype, self.advance = device, dtype, advance
        self._last: tuple[Tensor, Inputs] | None = None
        self._stored = {id(weight) for weight in checkpoint.weights.values()}
        self.routed: dict[str, RoutedExperts] = {}
        model, self.placement = build_model(checkpoint, self, dtype, device)
        self.model = model.requires_grad_(False)
        self.vocabulary = self.model.config.get_text_config().vocab_size
        self.layers = [part for part in self.model.modules() if isinstance(part, GradientCheckpointingLayer)]
        for layer in self.layers:
            layer.register_forward_hook(lambda *_: return_freed_memory())

    def logits(self, ids: Tensor) -> Tensor:
        """[sequences, length] -> [sequences, length, vocabulary]."""
        if ids.max() >= (size := self.vocabulary):
            raise QmoeError(f"the tokenizer gives the id {ids.max()}, but the model has only {size} tokens")
        with explained("the model in config.json cannot be run", OSError):
            logits = self.model(input_ids=ids.to(self.device), use_cache=False).logits
        self._last = None
        return logits

    def values(self, stored: StoredWeight) -> Tensor:
        return values_of(stored.read().to(self.device))

    def project(self, stored: StoredWeight, inputs: Inputs) -> Tensor:
        """[tokens, N]."""
        if not len(inputs.rows):
            return inputs.rows.new_empty(0, stored.shape[0])
        return F.linear(inputs.rows, self.values(stored).to(inputs.rows.dtype))

    def project_each(self, uses: Sequence[Use]) -> list[Tensor]:
        return [self.project(stored, inputs) for stored, inputs in uses]

    def look_up(self, stored: StoredWeight, ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, K]."""
        return stored.read().to(self.device).dequantize_rows(ids)

    def on_routing(self, name: str, hidden: Tensor, top_k_index: Tensor) -> None:
        """Called with the inputs of a layer's experts."""

    def apply(self, uses: Sequence[Use]) -> list[Tensor]:
        outputs = self.project_each(uses)
        self.advance(sum(math.prod(stored.shape) for stored, _ in uses))
        return outputs

    def run_experts(self, name: str, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.on_routing(name, hidden, top_k_index)
        routed, total = self.routed[name], torch.zeros_like(hidden, dtype=torch.float32)
        for group in map(routed.activate, routed.groups(hidden, top_k_index, top_k_weights)):
            routed.add_outputs(total, group)
        return total.to(hidden.dtype)

    def run_linear(self, stored: StoredWeight, bias: Tensor | None, x: Tensor) -> Tensor:
        if self._last is None or self._last[0] is not x:
            self._last = x, Inputs(x.flatten(0, -2))
        if isinstance(stored, GatheredWeight) and id(stored) not in self._stored:
            # transformers splits or joins these, and subclasses know the matrices as they are stored.
            outputs = torch.cat(self.apply([(source, self._last[1]) for source in stored.sources]), 1)
            outputs = outputs[:, torch.as_tensor(stored.index)]
        else:
            [outputs] = self.apply([(stored, self._last[1])])
        outputs = outputs.unflatten(0, x.shape[:-1])
        return outputs if bias is None else outputs + bias.detach()

    # What `build_model` asks for:

    def linear(self, stored: StoredWeight, bias: Tensor | None, dtype: torch.dtype) -> nn.Module | None:
        if id(stored) not in self._stored and not isinstance(stored, GatheredWeight):
            return None
        return Call(partial(self.run_linear, stored, bias), self.device, dtype)

    def embedding(
        self, stored: StoredWeight, padding_idx: int | None, dtype: torch.dtype
    ) -> nn.Module | None:
        if id(stored) not in self._stored:
            return None

        def rows(ids: Tensor) -> Tensor:
            return self.look_up(stored, ids.flatten()).unflatten(0, ids.shape).to(dtype)

        return Call(rows, self.device, dtype)

    def other(self, stored: StoredWeight, dtype: torch.dtype) -> None:
        return None

    def experts(self, stored: StoredExperts, activation: Activation, weight_on_input: bool) -> nn.Module:
        self.routed[stored.name] = RoutedExperts(self, stored, activation, weight_on_input)
        return Call(partial(self.run_experts, stored.name), self.device, self.dtype)


class Call(nn.Module):
    """A function in the place of a layer."""

    def __init__(self, function: Callable[..., Tensor], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._function = function
        self.weight = torch.empty(0, dtype=dtype, device=device)  # Model code asks it for those.

    def forward(self, *arguments: Any) -> Tensor:
        return self._function(*arguments)


@dataclass(frozen=True)
class RoutedExperts:
    """A layer's experts, applied a few at a time."""

    model: StreamedModel
    stored: StoredExperts
    activation: Activation
    weight_on_input: bool

    def groups(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Iterator[Group]:
        """Each expert's share of the layer's inputs."""
        pool, numbers, slots = Inputs(hidden), range(len(self.stored.down.weights)), top_k_index.flatten()
        order = slots.argsort(stable=True)
        starts = torch.searchsorted(slots[order], torch.arange(len(numbers) + 1).to(slots)).tolist()

        def inputs_of(number: int) -> Inputs:
            chosen = order[starts[number] : starts[number + 1]]
            tokens, shares = chosen // top_k_index.shape[1], top_k_weights.flatten()[chosen].float()
            rows = hidden.index_select(0, tokens)
            if self.weight_on_input:
                return Inputs((rows * shares[:, None]).to(rows.dtype), None, pool, tokens)
            return Inputs(rows, shares, pool, tokens)

        step = max(1, self.model.weights_at_a_time // math.prod(self.stored.down.weights[0].shape))
        for first in numbers[::step]:
            yield {number: inputs_of(number) for number in numbers[first : first + step]}

    def activate(self, group: Group) -> Group:
        """From experts' inputs, those of their down projections."""
        projected = zip(*(self._project(part, group) for part in self.stored.projections[:-1]), strict=True)
        return {
            number: replace(group[number], rows=self.activation(torch.cat(parts, -1)), pool=None)
            for number, parts in zip(group, projected, strict=True)
        }

    def add_outputs(self, total: Tensor, activated: Group) -> None:
        """Add these experts' part of the layer's result to the float32 `total`."""
        each = self._project(self.stored.down, activated)
        for inputs, outputs in zip(activated.values(), each, strict=True):
            inputs.add_to(total, outputs)

    def experts(self, group: Group) -> list[Tensor]:
        """These experts' outputs, before the router's weights."""
        return self._project(self.stored.down, self.activate(group))

    def _project(self, projection: StoredProjection, inputs: Group) -> list[Tensor]:
        outputs = self.model.apply([(projection.weights[number], inputs[number]) for number in inputs])
        if projection.bias is None:
            return outputs
        bias = projection.bias.read().to(outputs[0])
        return [rows + bias[number] for number, rows in zip(inputs, outputs, strict=True)]
