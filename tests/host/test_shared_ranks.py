"""Collectives through shared memory, between real processes."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
import torch.distributed as dist

from qmoe_kernels import QmoeError
from qmoe_kernels.cpu import shared_ranks
from qmoe_plugin.vllm.host.replay import Replayer

RANKS = 3


def values(rank, size, dtype):
    return torch.randn(size, generator=torch.Generator().manual_seed(rank + size)).to(dtype)


def check_collectives(shared, rank):
    for size, dtype in [
        (1, torch.float32),
        (37, torch.float16),
        (300_001, torch.bfloat16),
        (0, torch.float32),
    ] * 3:
        parts = torch.stack([values(other, size, dtype) for other in range(RANKS)])
        assert torch.equal(shared.all_gather(parts[rank]), parts)
        assert torch.equal(shared.all_reduce(parts[rank].clone()), sum(parts.float()).to(dtype))
    assert [shared.anyone(rank == who) for who in (1, RANKS)] == [True, False]


class Summing(torch.nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.shared = shared

    def forward(self, positions):
        return self.shared.all_reduce(positions * 2.0)


def check_replay(shared, rank):
    """Each rank begins to replay at another step, and the last never does."""
    model, buffers = Summing(shared), torch.zeros(12, 4)
    replayer = Replayer(model, pytest.fail, anyone=shared.anyone)
    if rank == RANKS - 1:
        model.register_forward_hook(lambda *_: None)
    for step in range(12):
        positions = buffers[min(step, 3 * rank)].fill_(step + rank)
        assert replayer(positions=positions).tolist() == [2 * sum(range(step, step + RANKS))] * 4
    assert [x.checked for x in replayer.recordings.values()] == [True] * (rank < RANKS - 1)


def one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    shared_ranks._FOLDER = folder / ("elsewhere" if rank == 1 else "shared")
    assert shared_ranks.SharedRanks.join(dist.group.WORLD) is None
    shared_ranks._FOLDER = folder / "shared"
    shared = shared_ranks.SharedRanks.join(dist.group.WORLD)
    check_collectives(shared, rank)
    check_replay(shared, rank)
    if rank == 1:
        return shared._file.close()  # as its death would
    with pytest.raises(QmoeError, match="rank 1 has stopped"):
        shared.anyone(True)
    return dist.barrier(dist.new_group([0, 2], use_local_synchronization=True))


def test_three_ranks(tmp_path):
    (tmp_path / "shared").mkdir()
    with ProcessPoolExecutor(RANKS, get_context("spawn")) as pool:
        list(pool.map(one_rank, range(RANKS), [tmp_path] * RANKS, timeout=300))
    assert not list((tmp_path / "shared").iterdir())
