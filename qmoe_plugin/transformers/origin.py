"""How a model was quantized, so that saving it writes what `qmoe convert --no-search` would."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch

from qmoe_kernels import QmoeError, QuantizedTensor, quantize
from qmoe_kernels.schemes import FLOAT
from qmoe_plugin.checkpoint import StoredTensor, StoredWeight, open_checkpoint
from qmoe_plugin.checkpoint.contents import Contents
from qmoe_plugin.checkpoint.matrix import DerivedWeight, take_part
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.formats import choose_writer, first_that_holds, writers_for
from qmoe_plugin.convert.plan import Options, Planner
from qmoe_plugin.convert.planned import keeps_codes
from qmoe_plugin.loading.recipe import Recipe


@dataclass(frozen=True)
class Origin:
    """The `recipe` that qmoe applied, if any, and the `folder` that the model came from, if that is known.

    `unstated` are the embeddings and heads that only the recipe's general rule quantized.
    """

    recipe: Recipe | None = None
    folder: Path | None = None
    quantize_activations: bool | None = None
    unstated: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, model: Contents, recipe: Recipe | None, folder: Path | None, activations: bool | None
    ) -> Self:
        stated = recipe.stated(model.modules()) if recipe else {}
        unstated = frozenset(x for x in model.weights if role_of(x) is Role.EMBEDDING and x not in stated)
        return cls(recipe, folder and folder.absolute(), activations, unstated)

    def writer(self, held: Contents, format: str | None) -> Writer:
        """For the weights that the model holds. Each keeps its codes, unless the format cannot take them."""
        if self.recipe is None:
            return choose_writer(held, format)
        source = Contents({}, {}, {}, {})
        with suppress(QmoeError, OSError):
            source = open_checkpoint(self.folder) if self.folder else source
        sources = {weight.name: weight for weight in source.matrices()}
        held = replace(
            held,
            tensors={k: _as_stored(x, source.tensors.get(k), held.dtype) for k, x in held.tensors.items()},
        )
        floats = held.map(lambda _, weight: _in_float(weight, sources.get(weight.name), held.dtype))
        options = Options(format, False if self.quantize_activations is False else None, search=False)

        def build(kind: type[Writer]) -> Writer:
            planner = Planner(floats, kind, options)
            originals = {weight.name: weight for weight in floats.matrices()}

            def choose(module: str, weight: StoredWeight) -> StoredWeight:
                if weight.scheme.is_float:
                    return _matrix_as_stored(weight, sources.get(weight.name), held.dtype)
                scheme = FLOAT if module in self.unstated and not kind.has_embeddings else weight.scheme
                planned = planner.fit(originals[weight.name], scheme)
                if not keeps_codes(weight.scheme, planned.scheme):
                    return planned
                assert isinstance(weight, DerivedWeight)
                return replace(weight, input_scheme=planned.input_scheme, nbytes=planned.nbytes)

            return kind(held.map(choose))

        stated = {
            x.scheme for name, weights in held.modules().items() if name not in self.unstated for x in weights
        }
        return first_that_holds(writers_for(format, stated), build)


def _as_stored(tensor: StoredTensor, source: StoredTensor | None, dtype: torch.dtype) -> StoredTensor:
    """transformers widens some tensors as it loads. One that has not changed since is written as it was."""
    if source is None or source.dtype != dtype or tensor.dtype == dtype:
        return tensor
    return source if torch.equal(source.read().to(tensor.dtype), tensor.read().cpu()) else tensor


def _matrix_as_stored(weight: StoredWeight, source: StoredWeight | None, dtype: torch.dtype) -> StoredWeight:
    """The same for a float matrix, such as a router."""
    if source is None or not source.scheme.is_float or source.nbytes >= weight.nbytes:
        return weight
    stored, values = source.read().codes, weight.read().codes.cpu()
    return source if stored.dtype == dtype and torch.equal(stored.to(values.dtype), values) else weight


def _in_float(weight: StoredWeight, source: StoredWeight | None, dtype: torch.dtype) -> DerivedWeight:
    read, nbytes = partial(_read_floats, weight, source, dtype), math.prod(weight.shape) * dtype.itemsize
    return DerivedWeight(weight.name, weight.shape, FLOAT, None, nbytes, read)


def _read_floats(
    weight: StoredWeight,
    source: StoredWeight | None,
    dtype: torch.dtype,
    rows: range | None,
    columns: range | None,
) -> QuantizedTensor:
    """The source's values if they still round to the model's codes, or else what those stand for."""
    held = weight.read()
    if source is not None and source.scheme.is_float and source.shape == weight.shape:
        original = source.read()
        if torch.equal(quantize(original.codes, held.scheme).dequantize(), held.dequantize()):
            return take_part(original, rows, columns)
    return take_part(QuantizedTensor.from_float(held.dequantize(dtype)), rows, columns)
