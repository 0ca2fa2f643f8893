"""Weights made of other weights' rows or columns. Values stay exact, and are read only when asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qmoe_kernels import QuantizedTensor
from qmoe_kernels.schemes import FLOAT
from qmoe_kernels.shards import join_rows, take_rows
from qmoe_plugin.checkpoint.matrix import DerivedWeight, take_part
from qmoe_plugin.checkpoint.stored import StoredWeight, values_of


def computed(name: str, shape: Sequence[int], nbytes: int, compute: Callable[[], Tensor]) -> DerivedWeight:
    """A float matrix, for values that no scheme can express in their new places."""

    def read(rows: range | None, columns: range | None) -> QuantizedTensor:
        return take_part(QuantizedTensor.from_float(compute().contiguous()), rows, columns)

    return DerivedWeight(name, (shape[0], shape[1]), FLOAT, None, nbytes, read)


def transposed(name: str, source: StoredWeight) -> DerivedWeight:
    """In float, as the groups now run down the columns."""

    def read(rows: range | None, columns: range | None) -> QuantizedTensor:
        return QuantizedTensor.from_float(values_of(source.read(columns, rows)).T.contiguous())

    return DerivedWeight(name, source.shape[::-1], FLOAT, None, source.nbytes, read)


@dataclass(frozen=True, eq=False)
class GatheredWeight(DerivedWeight):
    """The rows `index` of `sources` set one below another."""

    sources: Sequence[StoredWeight] = ()
    index: range | Tensor = range(0)


def gathered(name: str, sources: Sequence[StoredWeight], index: range | Tensor) -> GatheredWeight:
    """Sources of one scheme keep it. Unlike ones give a float matrix."""
    first, heights = sources[0], [source.shape[0] for source in sources]
    start = int(index[0]) if len(index) else 0
    run = range(start, start + len(index))
    if isinstance(index, range) or torch.equal(index, torch.arange(start, run.stop, device="cpu")):
        index = run
    scheme, inputs, act_order = first.scheme, first.input_scheme, any(x.act_order for x in sources)
    if len({(x.scheme, x.input_scheme) for x in sources}) > 1 or (act_order and len(sources) > 1):
        scheme, inputs, act_order = FLOAT, None, False
    elif scheme.block_n > 1 and (index is not run or any(n % scheme.block_n for n in (start, *heights[:-1]))):
        # A block survives only in a run of rows that starts on its edge.
        scheme, index = replace(scheme, block_n=1), torch.as_tensor(index, device="cpu")

    def read(rows: range | None, columns: range | None) -> QuantizedTensor:
        parts = [source.read(None, columns) for source in sources]
        if scheme.is_float:
            parts = [QuantizedTensor.from_float(values_of(part)) for part in parts]
        (whole,) = join_rows(_alike(parts))
        return take_part(take_rows(whole, index), rows, None)

    shape = len(index), first.shape[1]
    nbytes = sum(source.nbytes for source in sources) * len(index) // max(sum(heights), 1)
    return GatheredWeight(name, shape, scheme, inputs, nbytes, read, act_order, sources, index)


def _alike(parts: list[QuantizedTensor]) -> list[QuantizedTensor]:
    """Weights of one scheme, made fit to join. Input scales that differ give way to dynamic ones."""
    if len({float(part.input_scale) for part in parts if part.input_scale is not None}) > 1:
        parts = [replace(part, input_scale=torch.zeros((), device="cpu")) for part in parts]
    if len({part.scale_dtype for part in parts}) > 1:
        widened = ({k: x.float() for k, x in p.tensors().items() if x.is_floating_point()} for p in parts)
        parts = [part.with_tensors(tensors, part.shape) for part, tensors in zip(parts, widened, strict=True)]
    return parts
