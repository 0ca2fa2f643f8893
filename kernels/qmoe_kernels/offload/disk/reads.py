"""Reads that go on while the caller computes."""

import ctypes
import errno
import os
import platform
import queue
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

DEPTH = 32
"""The most reads at a time."""

_SYSTEM_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}
"""io_setup, io_destroy, io_submit and io_getevents."""
_REQUEST, _EVENT = struct.Struct("=Q8xHHIQQq16x"), struct.Struct("=Q8xq8x")

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype, _syscall.argtypes = ctypes.c_long, (ctypes.c_long,) * 6


class Reads(Protocol):
    def start(self, file: int, offset: int, size: int, address: int) -> None: ...

    def finished(self, wait: bool) -> list[tuple[int, int]]:
        """The address of each, and the bytes that came or else minus the error's number."""

    def close(self) -> None:
        """Returns once nothing writes to memory any more."""


def _call(number: int, *arguments: int) -> int:
    while (result := _syscall(number, *arguments, *[0] * (5 - len(arguments)))) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return result


class KernelReads:
    """Linux's asynchronous reads of files opened with O_DIRECT. No thread has to wait for a busy core."""

    def __init__(self, memory: object) -> None:
        setup, destroy, self._submit, self._get = _SYSTEM_CALLS[platform.machine()]
        context = ctypes.c_long()
        _call(setup, DEPTH, ctypes.addressof(context))
        self._context = context.value
        self._request = ctypes.create_string_buffer(_REQUEST.size)
        self._requests = ctypes.c_void_p(ctypes.addressof(self._request))
        self._events = ctypes.create_string_buffer(DEPTH * _EVENT.size)
        self._destroy = weakref.finalize(self, lambda _: _syscall(destroy, context.value, 0, 0, 0, 0), memory)

    def start(self, file: int, offset: int, size: int, address: int) -> None:
        _REQUEST.pack_into(self._request, 0, address, 0, 0, file, address, size, offset)
        _call(self._submit, self._context, 1, ctypes.addressof(self._requests))

    def finished(self, wait: bool) -> list[tuple[int, int]]:
        count = _call(self._get, self._context, wait, DEPTH, ctypes.addressof(self._events))
        return [_EVENT.unpack_from(self._events, index * _EVENT.size) for index in range(count)]

    def close(self) -> None:
        self._destroy()


def read_into(file: int, offset: int, size: int, address: int) -> int:
    """Leaves nothing in the page cache. The result is as for `Reads.finished`."""
    try:
        count = os.preadv(file, [(ctypes.c_char * size).from_address(address)], offset)
        os.posix_fadvise(file, offset, size, os.POSIX_FADV_DONTNEED)
    except OSError as error:
        return -(error.errno or errno.EIO)
    return count


class ThreadedReads:
    """For any system and any file."""

    def __init__(self, memory: object) -> None:
        self._memory, self._threads = memory, ThreadPoolExecutor(8, "qmoe-read")
        self._results = queue.SimpleQueue[tuple[int, int]]()

    def start(self, file: int, offset: int, size: int, address: int) -> None:
        self._threads.submit(lambda: self._results.put((address, read_into(file, offset, size, address))))

    def finished(self, wait: bool) -> list[tuple[int, int]]:
        return [self._results.get() for _ in range(max(self._results.qsize(), wait))]

    def close(self) -> None:
        self._threads.shutdown()


def open_reads(direct: bool, memory: object) -> Reads:
    """`direct` says whether every file was opened with O_DIRECT. `memory` outlives the reads into it."""
    try:
        return KernelReads(memory) if direct else ThreadedReads(memory)
    except (OSError, KeyError):
        return ThreadedReads(memory)
