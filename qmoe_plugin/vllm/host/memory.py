"""How large the KV cache is, and pages that are taken on first use and can be given back."""

import contextlib
import ctypes
import mmap
import os

import torch

_GIB = 1 << 30
# A CPU fills a cache of this size too slowly to profit from more.
_AMPLE = 4 * _GIB


def default_kv_cache_bytes(sequence_bytes: int, max_sequences: int, free: int, length_is_fixed: bool) -> int:
    """What the model can use, within half of the `free` bytes.

    `sequence_bytes` holds one sequence of the maximum length. Where the user fixed that length it cannot be
    shortened to fit, so one such sequence may take more than half.
    """
    # The margins cover vLLM's null block and the padding of its layer groups.
    one_sequence = sequence_bytes + sequence_bytes // 4
    wanted = min((max_sequences + 2) * sequence_bytes, max(one_sequence, _AMPLE))
    limit = free // 2
    if length_is_fixed:
        limit = max(limit, min(one_sequence, free * 9 // 10))
    return min(wanted, limit)


def lazy_zeros(size: int, device: torch.device) -> torch.Tensor:
    """Zeroed bytes that take no memory until they are written."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # Attention is faster on huge pages, where the system has them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.int8)


def release(tensor: torch.Tensor) -> None:
    """Gives the whole pages of a tensor's storage back. It keeps its address and loses its contents."""
    storage = tensor.untyped_storage()
    skipped = -storage.data_ptr() % mmap.PAGESIZE
    size = (storage.nbytes() - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    if size <= 0:
        return
    madvise = ctypes.CDLL(None, use_errno=True).madvise
    if madvise(ctypes.c_void_p(storage.data_ptr() + skipped), ctypes.c_size_t(size), mmap.MADV_DONTNEED):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
