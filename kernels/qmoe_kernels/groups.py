"""Runs of rows that go to one expert each."""

import torch
import torch.nn.functional as F
from torch import Tensor


def group_ids(offsets: Tensor, expert_ids: Tensor | None) -> Tensor:
    """`expert_ids`, which default to every expert in turn."""
    return torch.arange(offsets.shape[0] - 1, device=offsets.device) if expert_ids is None else expert_ids


def expert_of_rows(rows: int, offsets: Tensor, expert_ids: Tensor | None) -> Tensor:
    """Each row's expert id, which is -1 for a row in no group."""
    positions = torch.arange(rows, device=offsets.device, dtype=offsets.dtype)
    groups = torch.searchsorted(offsets.contiguous(), positions, right=True)
    return F.pad(group_ids(offsets, expert_ids), (1, 1), value=-1)[groups]
