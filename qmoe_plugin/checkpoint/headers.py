"""The header of a safetensors file, checked against the file's size."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.raw import RawTensor, stamp_of

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
MAX_HEADER_BYTES = 100_000_000
"""The limit that the safetensors library sets."""

_LFS_POINTER = b"version "


@dataclass(frozen=True)
class Header:
    """A file's tensors, and the framework that its metadata names."""

    tensors: dict[str, RawTensor]
    framework: str | None


def read_header(path: Path) -> Header:
    with open(path, "rb") as file:
        return _parse(file, path)


def _parse(file: BinaryIO, path: Path) -> Header:
    stamp = stamp_of(file.fileno())
    prefix, size = file.read(8), path.stat().st_size
    if prefix == _LFS_POINTER:
        raise QmoeError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull` in its folder")
    start = 8 + int.from_bytes(prefix, "little")
    if start > MAX_HEADER_BYTES:
        raise QmoeError(f"{path} is not a safetensors file: it begins with {prefix!r}")
    _require_size(path, size, start)
    try:
        entries = json.loads(file.read(start - 8))
        framework = (entries.pop("__metadata__", None) or {}).get("format")
        extents = sorted((*_extent(name, entry), name) for name, entry in entries.items())
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise QmoeError(f"{path} has a safetensors header that cannot be used: {error}") from None

    tensors, end = {}, 0
    for begin, stop, name in extents:
        if begin != end:
            raise QmoeError(f"{path} is damaged: {name} begins at byte {begin} of the data, expected {end}")
        _require_size(path, size, start + stop)
        layout = meta_tensor(name, entries[name]["dtype"], entries[name]["shape"])
        tensors[name], end = RawTensor(name, layout, path, start + begin, stamp), stop
    if start + end != size:
        raise QmoeError(f"{path} is damaged: {size - start - end} bytes follow its last tensor")
    return Header(tensors, framework)


def meta_tensor(name: str, dtype: str, shape: list[int]) -> torch.Tensor:
    return torch.empty(shape, dtype=_dtype(name, dtype), device="meta")


def _dtype(name: str, code: str) -> torch.dtype:
    if code not in DTYPES:
        raise QmoeError(f"{name} has the unsupported dtype {code}")
    return DTYPES[code]


def _require_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise QmoeError(
            f"{path} is truncated: it has {size:,} bytes and needs at least {needed:,}; download it again"
        )


def _extent(name: str, entry: dict[str, Any]) -> tuple[int, int]:
    dtype, shape, (begin, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, stop)):
        raise ValueError(f"{name} has shape {shape} and offsets {[begin, stop]}")
    too_large = math.prod(filter(None, shape)) >= 2**60
    if too_large or stop - begin != math.prod(shape) * _dtype(name, dtype).itemsize:
        raise ValueError(f"{name} is {dtype} {shape} but is given {stop - begin} bytes")
    return begin, stop
