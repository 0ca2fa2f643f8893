"""Collectives among the ranks of one machine, through a file in shared memory. They can be replayed."""

import ctypes
import fcntl
import mmap
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from qmoe_kernels.cpu.library import DTYPES, function

_FOLDER = Path("/dev/shm")
_BUFFER_BYTES = 256 << 10
_RANK_BYTES = 128 + 2 * _BUFFER_BYTES
"""As csrc/host/collectives.cpp lays a rank's part out."""

_all_reduce = function("qmoe_all_reduce", "ppii")
_all_gather = function("qmoe_all_gather", "ppip")


class _Group(ctypes.Structure):
    _fields_ = (
        ("memory", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("rank", "ranks", "buffer_bytes", "file")),
    )


class SharedRanks:
    """Every rank must make the same calls in the same order. One that waits for a dead rank gets an error."""

    def __init__(self, path: Path, rank: int, ranks: int) -> None:
        self.ranks, self._file = ranks, path.open("r+b", buffering=0)
        self._memory = torch.frombuffer(
            mmap.mmap(self._file.fileno(), ranks * _RANK_BYTES), dtype=torch.uint8
        )
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        self._group = _Group(self._memory.data_ptr(), rank, ranks, _BUFFER_BYTES, self._file.fileno())

    @classmethod
    def join(cls, group: dist.ProcessGroup) -> Self | None:
        """All the group's ranks call this. Unless each can open the first one's file, each gets None."""
        rank, ranks, joined = group.rank(), group.size(), None
        names = [f"qmoe-ranks-{secrets.token_hex(16)}"]
        try:
            if rank == 0:
                with suppress(OSError):
                    _create(_FOLDER / names[0], ranks * _RANK_BYTES)
            dist.broadcast_object_list(names, group=group, group_src=0)
            with suppress(OSError, ValueError):
                joined = cls(_FOLDER / names[0], rank, ranks)
            failures = torch.tensor([int(joined is None)], device="cpu")
            dist.all_reduce(failures, group=group)
        finally:
            if rank == 0:
                with suppress(OSError):
                    (_FOLDER / names[0]).unlink()
        return None if failures else joined

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of float32, bfloat16 or float16 tensors. A contiguous x is overwritten with it."""
        x = x.contiguous()
        _all_reduce(ctypes.addressof(self._group), x.data_ptr(), DTYPES[x.dtype], x.numel())
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]."""
        x, out = x.contiguous(), x.new_empty(self.ranks, *x.shape)
        _all_gather(ctypes.addressof(self._group), x.data_ptr(), x.nbytes, out.data_ptr())
        return out

    def anyone(self, flag: bool) -> bool:
        """Whether any rank's flag is set."""
        return bool(self.all_reduce(torch.full((), flag, dtype=torch.float32, device="cpu")))


def _create(path: Path, nbytes: int) -> None:
    """Its pages are reserved, so that a full file system is an error here and not a crash later."""
    descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    try:
        os.posix_fallocate(descriptor, 0, nbytes)
    finally:
        os.close(descriptor)
