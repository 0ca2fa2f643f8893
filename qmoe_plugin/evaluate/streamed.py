"""Running a model in float32 with one matrix in memory at a time. Each is read when its turn comes."""

from collections.abc import Callable
from dataclasses import dataclass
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
from qmoe_plugin.models.build import build_model


@dataclass(frozen=True, eq=False)
class Inputs:
    """What a matrix is applied to. Matrices that share their inputs are given the same object.

    Attributes:
        rows: [tokens, K].
        shares: [tokens], the router's weight for each row of an expert.
        pool: for an expert's gate and up, the inputs of the whole layer.
    """

    rows: Tensor
    shares: Tensor | None = None
    pool: "Inputs | None" = None


class StreamedModel:
    """A checkpoint's transformers model. Subclasses watch or change what happens at each matrix."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, advance: Callable[[int], object]
    ) -> None:
        """`advance` is told the number of weights in each matrix, once that has been applied."""
        self.device, self._advance = device, advance
        self._last: tuple[Tensor, Inputs] | None = None
        self._stored = {id(weight) for weight in checkpoint.weights.values()}
        self.routed: dict[str, RoutedExperts] = {}
        self.model = build_model(checkpoint, self, torch.float32, device)[0].requires_grad_(False)
        self.layers = [part for part in self.model.modules() if isinstance(part, GradientCheckpointingLayer)]

    def logits(self, ids: Tensor) -> Tensor:
        """[sequences, length] -> [sequences, length, vocabulary]."""
        size = self.model.config.get_text_config().vocab_size
        if ids.max() >= size:
            raise QmoeError(f"the tokenizer gives the id {ids.max()}, but the model has only {size} tokens")
        with explained("the model in config.json cannot be run", OSError):
            logits = self.model(input_ids=ids.to(self.device), use_cache=False).logits
        self._last = None
        return logits

    def matrix(self, stored: StoredWeight) -> Tensor:
        return values_of(stored.read().to(self.device)).float()

    def project(self, stored: StoredWeight, inputs: Inputs) -> Tensor:
        """[tokens, N]."""
        if not len(inputs.rows):
            return inputs.rows.new_empty(0, stored.shape[0])
        return F.linear(inputs.rows, self.matrix(stored))

    def look_up(self, stored: StoredWeight, ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, K]."""
        return stored.read().to(self.device).dequantize_rows(ids)

    def on_routing(self, name: str, hidden: Tensor, top_k_index: Tensor) -> None:
        """Called with the inputs of a layer's experts."""

    def apply(self, stored: StoredWeight, inputs: Inputs) -> Tensor:
        outputs = self.project(stored, inputs)
        self._advance(stored.shape[0] * stored.shape[1])
        return outputs

    def _linear(self, stored: StoredWeight, bias: Tensor | None, x: Tensor) -> Tensor:
        if self._last is None or self._last[0] is not x:
            self._last = x, Inputs(x.flatten(0, -2))
        if isinstance(stored, GatheredWeight) and id(stored) not in self._stored:
            # transformers splits or joins these, and subclasses know the matrices as they are stored.
            outputs = torch.cat([self.apply(source, self._last[1]) for source in stored.sources], 1)
            outputs = outputs[:, torch.as_tensor(stored.index)]
        else:
            outputs = self.apply(stored, self._last[1])
        outputs = outputs.unflatten(0, x.shape[:-1])
        return outputs if bias is None else outputs + bias.detach()

    # What `build_model` asks for:

    def linear(self, stored: StoredWeight, bias: Tensor | None, dtype: torch.dtype) -> nn.Module | None:
        if id(stored) not in self._stored and not isinstance(stored, GatheredWeight):
            return None
        return _Call(partial(self._linear, stored, bias), self.device)

    def embedding(
        self, stored: StoredWeight, padding_idx: int | None, dtype: torch.dtype
    ) -> nn.Module | None:
        if id(stored) not in self._stored:
            return None
        return _Call(lambda ids: self.look_up(stored, ids.flatten()).unflatten(0, ids.shape), self.device)

    def other(self, stored: StoredWeight, dtype: torch.dtype) -> None:
        return None

    def experts(self, stored: StoredExperts, activation: Activation, weight_on_input: bool) -> nn.Module:
        self.routed[stored.name] = RoutedExperts(self, stored, activation, weight_on_input)
        return _Call(self.routed[stored.name], self.device)


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        super().__init__()
        self._function = function
        self.weight = torch.empty(0, device=device)  # Model code asks it for its device and dtype.

    def forward(self, *arguments: Any) -> Tensor:
        return self._function(*arguments)


@dataclass(frozen=True)
class RoutedExperts:
    """A layer's experts, applied one after another."""

    model: StreamedModel
    stored: StoredExperts
    activation: Activation
    weight_on_input: bool

    def __call__(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.model.on_routing(self.stored.name, hidden, top_k_index)
        total, pool = torch.zeros_like(hidden), Inputs(hidden)
        for number in range(len(self.stored.down.weights)):
            tokens, slots = (top_k_index == number).nonzero(as_tuple=True)
            rows, shares = hidden.index_select(0, tokens), top_k_weights[tokens, slots]
            if self.weight_on_input:
                outputs = self.expert(number, Inputs(rows * shares[:, None], None, pool))
            else:
                outputs = self.expert(number, Inputs(rows, shares, pool)) * shares[:, None]
            total.index_add_(0, tokens, outputs)
        return total

    def expert(self, number: int, inputs: Inputs) -> Tensor:
        """One expert's outputs, before the router's weights."""
        projected = torch.cat(
            [self._project(part, number, inputs) for part in self.stored.projections[:-1]], -1
        )
        return self._project(self.stored.down, number, Inputs(self.activation(projected), inputs.shares))

    def _project(self, projection: StoredProjection, number: int, inputs: Inputs) -> Tensor:
        outputs = self.model.apply(projection.weights[number], inputs)
        return outputs if projection.bias is None else outputs + projection.bias.read()[number].to(outputs)
