"""Tensors as a file holds them. Views cost nothing, and reading a view fetches only its bytes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from qmoe_kernels import QmoeError

_PAGE = 4096
_BUFFER = 4 << 20

Stamp = tuple[int, int, int]


def stamp_of(file: Path | int) -> Stamp:
    """Changes when a file is written or replaced, even if its modification time is put back."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def check_unchanged(path: Path, before: Stamp | None, now: Stamp) -> None:
    if before not in (None, now):
        raise QmoeError(f"{path} changed while the checkpoint was being read; start again once it is at rest")


@dataclass(frozen=True, eq=False, slots=True)
class RawTensor:
    """A view of a stored tensor.

    With a `file`, `layout` is a meta tensor whose storage begins at byte `start`. Without one it is the
    tensor itself. Files are read and never mapped, as mapped pages would count as the process's memory.
    `stamp` is the file's when its header was read, so that two versions of it are never mixed.
    """

    name: str
    layout: Tensor
    file: Path | None = None
    start: int = 0
    stamp: Stamp | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def has_data(self) -> bool:
        """False when only the header is at hand."""
        return self.file is not None or not self.layout.is_meta

    @property
    def T(self) -> "RawTensor":
        return self.view(torch.t)

    def view(self, function: Callable[[Tensor], Tensor]) -> "RawTensor":
        """Apply a function that returns a view of its argument, never a copy."""
        return RawTensor(self.name, function(self.layout), self.file, self.start, self.stamp)

    def for_rows(self, rows: int) -> "RawTensor":
        """[rows, 1], from one value or from one for each row. Any other tensor is left as it is."""
        if self.layout.squeeze().shape not in ((), (rows,)):
            return self
        return self.view(lambda layout: layout.view(-1, 1).expand(rows, 1))

    def __getitem__(self, index: Any) -> "RawTensor":
        return self.view(lambda layout: layout[index])

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"

    def read(self) -> Tensor:
        """A contiguous copy on the CPU."""
        layout = self.layout
        out = torch.empty(layout.shape, dtype=layout.dtype, device="cpu")
        if self.file is None or not layout.numel():
            return out.copy_(layout) if layout.numel() else out
        if 0 in layout.stride():  # An expanded view: the file holds each value once.
            once = self[tuple(slice(None if stride else 1) for stride in layout.stride())]
            if once.shape != self.shape:
                return out.copy_(once.read())
        if layout.is_contiguous():
            self._fill(self.file, out.view(-1))
            return out
        axes = sorted(range(layout.ndim), key=layout.stride, reverse=True)
        source, target = layout.permute(axes).squeeze(), out.permute(axes).squeeze()
        buffer = target if target.is_contiguous() else target.new_empty(target.shape)
        self._fill(self.file, buffer, source.stride())
        target.copy_(buffer)
        return out

    def _fill(self, path: Path, out: Tensor, strides: tuple[int, ...] | None = None) -> None:
        """Without `strides`, the items are adjacent in the file."""
        size, items = out.element_size(), out.view(torch.uint8).numpy()
        offset = self.start + int(self.layout.storage_offset()) * size
        with open(path, "rb", buffering=0) as file:
            if strides is None:
                _read_into(file, offset, items)
            else:
                _gather(file, offset, tuple(stride * size for stride in strides), items.view(f"u{size}"))
            check_unchanged(path, self.stamp, stamp_of(file.fileno()))


def _span(out: np.ndarray, strides: tuple[int, ...]) -> int:
    return out.itemsize + sum((count - 1) * stride for count, stride in zip(out.shape, strides, strict=True))


def _gather(file: BinaryIO, offset: int, strides: tuple[int, ...], out: np.ndarray) -> None:
    """Fill `out` from items that lie `strides` bytes apart. Gaps of a page or more are not read."""
    if strides == out.strides:
        return _read_into(file, offset, out)
    step = max(1, _BUFFER // strides[0])
    if out.ndim > 1 and (step == 1 or strides[0] - _span(out[0], strides[1:]) >= _PAGE):
        for index, row in enumerate(out):
            _gather(file, offset + index * strides[0], strides[1:], row)
        return None
    for index in range(0, len(out), step):
        rows = out[index : index + step]
        buffer = np.empty(_span(rows, strides), np.uint8)
        _read_into(file, offset + index * strides[0], buffer)
        rows[...] = np.ndarray(rows.shape, rows.dtype, buffer, strides=strides)
    return None


def _read_into(file: BinaryIO, offset: int, out: np.ndarray) -> None:
    rest = out.data.cast("B")
    while rest:
        count = os.preadv(file.fileno(), [rest], offset)
        if not count:
            raise QmoeError(f"{file.name} ends at byte {offset}: it was truncated after it was opened")
        rest, offset = rest[count:], offset + count


@dataclass(frozen=True)
class DerivedTensor:
    """A tensor that is computed from stored ones when it is read."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
