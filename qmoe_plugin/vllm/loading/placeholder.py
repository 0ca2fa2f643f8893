"""A stand-in for a checkpoint's matrix that remembers where each of its elements came from."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels import QuantizedTensor
from qmoe_kernels.compat import TO_COPY, UNSAFE_VIEW, tree_leaves, tree_map, tree_map_only, without_storage
from qmoe_kernels.shards import take_rows
from qmoe_plugin.checkpoint.stored import StoredWeight, values_of
from qmoe_plugin.loading.builder import Builder

aten = torch.ops.aten
_COPIES = {aten.detach, aten.alias, aten.clone, TO_COPY}
_RESHAPES = {aten.view.default, UNSAFE_VIEW}
_MOVES = {
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind, aten.index, aten.index_select),
    *(aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze, aten.expand, aten.cat, aten.stack),
}


class Placeholder(Tensor):
    """Element i stands for column `columns[i]` of row `rows[i]`, in the numbering of `Matrices`."""

    rows: Tensor
    columns: Tensor

    @staticmethod
    def __new__(cls, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> "Placeholder":
        self = without_storage(cls, rows.shape, dtype, rows.device)
        self.rows, self.columns = rows, columns
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{func} was applied to a weight's placeholder after loading")


def rearranged(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of an op that only moves placeholders' elements about. For any other op, `None`."""
    sources = tree_leaves(args[:1])
    if not sources or not all(isinstance(source, Placeholder) for source in sources):
        return None
    dtype = kwargs.get("dtype") or sources[0].dtype
    if func.overloadpacket in _COPIES and dtype.is_floating_point:
        return Placeholder(args[0].rows, args[0].columns, dtype)
    if func in _RESHAPES:
        func = aten.reshape
    elif func.overloadpacket not in _MOVES:
        return None
    rows = func(*tree_map_only(Placeholder, lambda source: source.rows, args), **kwargs)
    columns = func(*tree_map_only(Placeholder, lambda source: source.columns, args), **kwargs)
    return tree_map(lambda row, column: Placeholder(row, column, dtype), rows, columns)


@dataclass(frozen=True)
class Excerpt:
    """Some rows of a stored matrix, in any order, and one run of its columns."""

    stored: StoredWeight
    rows: Tensor
    columns: range

    def read(self, builder: Builder) -> QuantizedTensor:
        span = range(int(self.rows.min()), int(self.rows.max()) + 1)
        weight = builder.weight(self.stored, span, self.columns)
        in_order = torch.equal(self.rows, torch.arange(span.start, span.stop))
        return weight if in_order else take_rows(weight, self.rows - span.start)


class Matrices:
    """A checkpoint's matrices, with their rows numbered end to end."""

    def __init__(self, stored: Sequence[StoredWeight]) -> None:
        self._stored = stored
        self._starts = [0, *accumulate(weight.shape[0] for weight in stored)]

    def placeholders(self, dtype: torch.dtype) -> Iterator[tuple[str, Placeholder]]:
        for weight, start in zip(self._stored, self._starts, strict=False):
            height, width = weight.shape
            rows = torch.arange(start, start + height, dtype=torch.int32)[:, None].expand(-1, width)
            columns = torch.arange(width, dtype=torch.int32).expand(height, -1)
            yield f"{weight.name}.weight", Placeholder(rows, columns, dtype)

    def sources(self, placeholder: Placeholder) -> list[tuple[int, StoredWeight]]:
        """The matrices that it draws on, each with the number of its first row."""
        rows = _without_repeats(placeholder.rows).unique().tolist()
        indices = sorted({bisect.bisect_right(self._starts, row) - 1 for row in rows})
        return [(self._starts[index], self._stored[index]) for index in indices]

    def excerpts(self, placeholder: Placeholder) -> list[Excerpt] | None:
        """The placeholder from top to bottom, unless it transposes or shuffles columns."""
        if placeholder.ndim != 2 or placeholder.numel() == 0:
            return None
        rows, first = placeholder.rows[:, :1], int(placeholder.columns[0, 0])
        run = range(first, first + placeholder.shape[1])
        if (_without_repeats(placeholder.rows) != rows).any() or (
            _without_repeats(placeholder.columns) != torch.arange(run.start, run.stop)
        ).any():
            return None
        numbers = rows[:, 0].long().contiguous()
        owners = torch.searchsorted(torch.tensor(self._starts), numbers, right=True) - 1
        indices, counts = (part.tolist() for part in owners.unique_consecutive(return_counts=True))
        return [
            Excerpt(self._stored[index], part - self._starts[index], run)
            for index, part in zip(indices, numbers.split(counts), strict=True)
        ]

    def values(self, placeholder: Placeholder, dtype: torch.dtype) -> Tensor:
        """Read it as floats, dequantizing if need be."""
        builder = Builder(torch.device("cpu"), dtype)
        if excerpts := self.excerpts(placeholder):
            parts = [values_of(excerpt.read(builder), dtype) for excerpt in excerpts]
            return parts[0] if len(parts) == 1 else torch.cat(parts)
        out = torch.empty(placeholder.shape, dtype=dtype)
        for start, stored in self.sources(placeholder):
            rows = placeholder.rows - start
            mine = (rows >= 0) & (rows < stored.shape[0])
            out[mine] = builder.weight(stored).dequantize(dtype)[rows[mine], placeholder.columns[mine]]
        return out


def _without_repeats(index: Tensor) -> Tensor:
    """Broadcast axes cut to length one."""
    return index[tuple(slice(None) if stride else slice(1) for stride in index.stride())]
