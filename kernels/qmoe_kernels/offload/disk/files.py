"""A layer's file: a record for each expert, then a safetensors trailer, then the trailer's length.

A file gets its name only when it is whole and on the disk, and is never written again. Its trailer says what
it was made from, and repeats its time of modification, so that any later change shows.
"""

import errno
import fcntl
import json
import os
import struct
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from qmoe_kernels.errors import QmoeError

BLOCK = 4096
"""Direct reads start and end at multiples of this, in the file and in memory."""

_LENGTH = struct.Struct("<Q")
_FACTS = "facts"
_DAMAGE = OSError, ValueError, LookupError, struct.error, safetensors.SafetensorError


class ReadError(QmoeError):
    """An expert did not come from its file as it was written."""


def _stamp(file: int) -> tuple[int, int]:
    status = os.fstat(file)
    return status.st_size, status.st_mtime_ns


def make_direct(file: int) -> bool:
    """Have its reads pass the page cache by. False where the file system cannot."""
    with suppress(OSError):
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        return True
    return False


class LayerFile:
    """A finished file. `facts` and `tensors` are what `finish` was given.

    It stays readable if it is deleted or replaced.
    """

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.path, self.descriptor = path, os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self._stamp = size, modified = _stamp(self.descriptor)
        file.seek(size - _LENGTH.size)
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        file.seek(max(size - _LENGTH.size - length, 0))
        if length > size or (length and file.tell() % BLOCK):
            raise ValueError("no trailer")
        self.tensors = safetensors.torch.load(file.read(length))
        self.facts = json.loads(self.tensors.pop(_FACTS).numpy().tobytes())
        self.is_intact = (self.facts["records"] + length + _LENGTH.size, self.facts["time"]) == (
            size,
            modified,
        )
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        self.direct = make_direct(self.descriptor)

    def check_read(self, size: int, result: int) -> None:
        """Raises unless a read of `size` bytes, which is over, gave the bytes that were written."""
        if result < 0:
            raise ReadError(f"experts cannot be read from {self.path}: {os.strerror(-result)}")
        if result != size or _stamp(self.descriptor) != self._stamp:
            raise ReadError(
                f"{self.path} was shortened or changed while in use; load the model again, which rewrites it"
            )


def find(path: Path, source: str) -> LayerFile | None:
    """The file, if it is intact and was made from `source`."""
    with suppress(*_DAMAGE), path.open("rb") as file:
        if (found := LayerFile(file, path)).is_intact and found.facts["source"] == source:
            return found
    return None


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Wait for any other process that is writing this file. The lock ends with its holder."""
    with path.with_name(f".{path.name}.lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK):
                raise
        yield


@contextmanager
def drafting(path: Path, keep: bool) -> Iterator[BinaryIO]:
    """An empty file, which then takes the place of `path`, or without `keep` never has a name."""
    prefix = f".{path.name}.partial-"
    if not keep:
        with tempfile.TemporaryFile(dir=path.parent) as unnamed:
            yield unnamed
        return
    # What a killed process left, and an outdated file, would take the room that this one needs.
    for other in (*path.parent.iterdir(), path):
        if other == path or other.name.startswith(prefix):
            other.unlink(missing_ok=True)
    draft = path.with_name(prefix + os.urandom(8).hex())
    try:
        with draft.open("x+b") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def settle(file: BinaryIO) -> None:
    """Move what was written so far from the page cache to the disk."""
    file.flush()
    os.fdatasync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def finish(file: BinaryIO, path: Path, facts: dict[str, Any], tensors: dict[str, Tensor]) -> LayerFile:
    """Add the trailer to a draft's records."""
    # Every file system can hold an even second, and no later write gets one that is past.
    past = (int(time.time()) // 2 * 2 - 2) * 10**9
    text = json.dumps(facts | {"records": file.tell(), "time": past})
    trailer = safetensors.torch.save(
        tensors | {_FACTS: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}
    )
    file.write(trailer + _LENGTH.pack(len(trailer)))
    settle(file)
    os.utime(file.fileno(), ns=(past, past))
    os.fsync(file.fileno())
    return LayerFile(file, path)
