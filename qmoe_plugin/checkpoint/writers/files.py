"""A writer's pieces -> shards, an index and a config. A file has its final name only once it is whole."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from qmoe_plugin.checkpoint.config import CONFIG, check_count
from qmoe_plugin.checkpoint.folder import INDEX
from qmoe_plugin.checkpoint.headers import read_header
from qmoe_plugin.checkpoint.writers.base import Piece, Writer

SHARD_BYTES = 1_000_000_000
MAX_BYTES = 10**15
UNFINISHED = ".unfinished"


def check_shard_size(nbytes: int) -> None:
    check_count("the shard size in bytes", nbytes, 1, MAX_BYTES)


def sync(path: Path) -> None:
    """Wait until a file is on disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which becomes `path` once it is on disk. One at a time in a folder."""
    scratch = path.parent / UNFINISHED
    scratch.mkdir(exist_ok=True)
    try:
        draft = scratch / path.name
        draft.touch()
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)  # safetensors makes its files private.
        sync(draft)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, error.filename or str(path)) from None
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], framework: str = "pt") -> None:
    # safetensors refuses views and tensors that share memory.
    own, storages = {}, set()
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        is_view = (
            not tensor.is_contiguous() or storage.nbytes() != tensor.nbytes or storage.data_ptr() in storages
        )
        own[name] = tensor.clone(memory_format=torch.contiguous_format) if is_view else tensor
        storages.add(storage.data_ptr())
    with whole_file(path) as draft:
        safetensors.torch.save_file(own, draft, {"format": framework})


def plan_shards(pieces: list[Piece], shard_bytes: int) -> dict[str, list[Piece]]:
    """File name -> pieces. Only a single piece can make a file larger than `shard_bytes`."""
    files = {}
    for stem in sorted({piece.file for piece in pieces}):
        shards: list[list[Piece]] = []
        room = -1
        for piece in (piece for piece in pieces if piece.file == stem):
            if piece.nbytes > room:
                shards.append([])
                room = shard_bytes
            shards[-1].append(piece)
            room -= piece.nbytes
        for number, shard in enumerate(shards, 1):
            numbering = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            files[f"{stem}{numbering}.safetensors"] = shard
    return files


def write_weights(
    folder: Path,
    writer: Writer,
    shard_bytes: int = SHARD_BYTES,
    advance: Callable[[int], object] = lambda nbytes: None,
    indexed: bool = False,
) -> None:
    """Write the shards that `folder` lacks, one at a time, and then the index if there are several.

    Whatever `folder` holds must come from an earlier call with the same arguments. `indexed` gives a
    single shard an index too, which tells it from other safetensors files.
    """
    shards, homes, total = plan_shards(writer.pieces(), shard_bytes), {}, 0
    for name, pieces in shards.items():
        if (folder / name).exists():
            advance(sum(piece.nbytes for piece in pieces))
        else:
            _write_shard(folder / name, pieces, writer.framework, advance)
        for key, tensor in read_header(folder / name).tensors.items():
            homes[key], total = name, total + tensor.nbytes
    if indexed or len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(homes.items()))}
        write_text(folder / INDEX, json.dumps(index, indent=2) + "\n")


def write_config(folder: Path, writer: Writer) -> None:
    """Write this last: no reader takes a folder without it for a checkpoint."""
    write_text(folder / CONFIG, json.dumps(writer.config(), indent=2) + "\n")


def _write_shard(path: Path, pieces: list[Piece], framework: str, advance: Callable[[int], object]) -> None:
    tensors = {}
    for piece in pieces:
        tensors.update(piece.read())
        advance(piece.nbytes)
    write_tensors(path, tensors, framework)
