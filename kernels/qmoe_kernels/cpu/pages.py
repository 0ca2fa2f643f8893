"""Memory for packed weights."""

import contextlib
import mmap

import torch
from torch import Tensor

from qmoe_kernels.cpu import library, numa

_HUGE_PAGE = 2 << 20
_touch = library.function("qmoe_touch", "pi")


def allocate(nbytes: int) -> Tensor:
    """Bytes on huge pages where the system grants them: streaming over those misses the TLB far less.

    The heap will not do, since it hands out small pages that were touched before.
    """
    if nbytes < _HUGE_PAGE:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(mapping, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError, AttributeError):  # The system has no huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8, offset=start, count=nbytes)
    numa.spread(memory)
    return memory


def allocate_now(nbytes: int) -> Tensor:
    """The same, for bytes that will be filled a little at a time. All threads fault the pages in."""
    memory = allocate(nbytes)
    _touch(memory.data_ptr(), nbytes)
    return memory
