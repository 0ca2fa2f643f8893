"""Runs of rows that go to one expert each."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.errors import QmoeError


def is_expert(expert: int, count: int) -> bool:
    if not -1 <= expert <= count:
        raise QmoeError(f"expert id {expert} is out of range for {count} experts")
    return 0 <= expert < count


def groups(offsets: Tensor, expert_ids: Tensor, rows: int, experts: int) -> Iterator[tuple[slice, int]]:
    """The rows and the expert of each group that has both."""
    edges = offsets.tolist()
    for start, stop, expert in zip(edges[:-1], edges[1:], expert_ids.tolist(), strict=True):
        if not 0 <= start <= stop <= rows:
            raise QmoeError(f"offsets {start} and {stop} are out of order or out of range for {rows} rows")
        if is_expert(expert, experts) and start < stop:
            yield slice(start, stop), expert


def group_ids(offsets: Tensor, expert_ids: Tensor | None) -> Tensor:
    """`expert_ids`, which default to every expert in turn."""
    return torch.arange(offsets.shape[0] - 1, device=offsets.device) if expert_ids is None else expert_ids


def expert_of_rows(rows: int, offsets: Tensor, expert_ids: Tensor | None) -> Tensor:
    """Each row's expert id, which is -1 for a row in no group."""
    positions = torch.arange(rows, device=offsets.device, dtype=offsets.dtype)
    groups = torch.searchsorted(offsets.contiguous(), positions, right=True)
    return F.pad(group_ids(offsets, expert_ids), (1, 1), value=-1)[groups]


def counted_rows(counts: Tensor, rows: int) -> Tensor:
    """[batches, rows]: whether each row is among the first `counts[batch]`."""
    return torch.arange(rows, device=counts.device) < counts[:, None]
