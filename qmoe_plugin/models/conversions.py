"""transformers' own splits, joins and permutations of tensors, applied to stored ones without reading them.

A converter is run on stand-ins. Where it only moves whole rows, quantized weights stay quantized. Otherwise
it runs on the real values, when they are read, and gives float.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from transformers.core_model_loading import Concatenate, WeightConverter, dot_natural_key

from qmoe_plugin.checkpoint.config import explained
from qmoe_plugin.checkpoint.raw import DerivedTensor
from qmoe_plugin.checkpoint.rearranged import computed, gathered
from qmoe_plugin.checkpoint.stored import StoredTensor, StoredWeight, read_values, values_of

Stored = StoredWeight | StoredTensor

_DIGITS = 4
"""A row's number is written in base 256, which survives a cast to any float type."""


@dataclass
class Conversion:
    """One use of a converter.

    Attributes:
        target: the name of its first result.
        sources: by name, the pattern that each input matched, and the input.
    """

    converter: WeightConverter
    target: str
    sources: dict[str, tuple[str, Stored]] = field(default_factory=dict)

    def results(self, model: nn.Module) -> dict[str, Stored]:
        """By name. A matrix takes the name of the first one that it is made from, so recipes apply to it."""
        names = sorted(self.sources, key=dot_natural_key)
        inputs = [self.sources[name][1] for name in names]
        run = partial(self._run, model, names)
        with explained(f"transformers cannot make {self.target} of {', '.join(names[:4])}"):
            shapes = {
                key: x.shape for key, x in run(torch.empty(x.shape, device="meta") for x in inputs).items()
            }
        weights = [x for x in inputs if not isinstance(x, StoredTensor)]
        moves: Mapping[str, range | Tensor] = {}
        if len(weights) == len(inputs) and self._stacks_shards():
            moves = {key: range(shape[0]) for key, shape in shapes.items()}
        elif len(weights) == len(inputs):
            moves = _row_moves(run, weights)

        def compute(key: str) -> Tensor:
            values = (read_values(x) if isinstance(x, StoredTensor) else values_of(x.read()) for x in inputs)
            return run(values)[key]

        results: dict[str, Stored] = {}
        for key, shape in shapes.items():
            if len(shape) != 2 or not key.endswith(".weight"):
                dtype = next((x.dtype for x in inputs if isinstance(x, StoredTensor)), torch.float32)
                results[key] = DerivedTensor(names[0], tuple(shape), dtype, partial(compute, key))
            elif key in moves and {x.shape[1] for x in weights} == {shape[1]} and len(moves[key]) == shape[0]:
                results[key] = gathered(weights[0].name, weights, moves[key])
            else:
                name = names[0].removesuffix(".weight")
                results[key] = computed(name, shape, 4 * math.prod(shape), partial(compute, key))
        return results

    def _stacks_shards(self) -> bool:
        """Whether it joins the numbered shards of one table, whose rows may be too many to follow."""
        (operation, *others), patterns = self.converter.operations, self.converter.source_patterns
        return isinstance(operation, Concatenate) and operation.dim == 0 and not others and len(patterns) == 1

    def _run(self, model: nn.Module, names: Sequence[str], values: Iterable[Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for name, tensor in zip(names, values, strict=True):
            converter.add_tensor(self.target, name, self.sources[name][0], tensor)
        results = converter.convert(self.target, model=model, config=model.config)
        return {key: x[0] if isinstance(x, list) else x for key, x in results.items()}


def _row_moves(
    run: Callable[[Iterable[Tensor]], Mapping[str, Tensor]], weights: Sequence[StoredWeight]
) -> dict[str, Tensor]:
    """For each result that is made of whole rows, their numbers among the rows of all `weights`."""
    heights, places = [weight.shape[0] for weight in weights], 256 ** torch.arange(_DIGITS, device="cpu")
    digits = torch.arange(sum(heights), device="cpu")[:, None] // places % 256
    # The last column shows whether the columns stayed in place.
    marked = torch.cat([digits, -torch.ones_like(digits[:, :1])], 1).float()
    moves = {}
    with suppress(RuntimeError, ValueError, IndexError):  # From a converter that needs the true width.
        for key, rows in run(marked.split(heights)).items():
            if rows.shape[1:] == marked.shape[1:] and (rows[:, -1] == -1).all():
                moves[key] = (rows[:, :-1].long() * places).sum(1)
    return moves
