"""Which files of a folder hold the model's tensors."""

import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import read_json
from qmoe_plugin.checkpoint.foreign import refuse_gguf
from qmoe_plugin.checkpoint.headers import Header, read_header

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
CURRENT = Path(".saving/current")
"""While a save replaces a checkpoint, the files of both are links through this. See `writers.replacing`."""
_NUMBERED = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def is_switched(path: Path) -> bool:
    """Whether this is such a link. One that leads nowhere belongs to the other checkpoint."""
    return path.is_symlink() and path.readlink() == CURRENT / path.name


def _is_present(path: Path) -> bool:
    return path.exists() or (path.is_symlink() and not is_switched(path))


def read_index(folder: Path) -> dict[str, str]:
    """Tensor name -> shard name. Empty if there is no index."""
    path = folder / INDEX
    if not _is_present(path):
        return {}
    index = read_json(path).get("weight_map")
    if not index or not isinstance(index, dict) or not all(isinstance(x, str) for x in index.values()):
        raise QmoeError(f"{path} needs a `weight_map` from tensor names to file names")
    for name in set(index.values()):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
            raise QmoeError(f"{path} names {name!r}, which is outside the checkpoint's folder")
    return index


def current_index(label: str, index: dict[str, str], files: Collection[str]) -> dict[str, str]:
    """The index, or none if it outlived its shards: saving again in fewer files leaves it behind.

    It also leaves the old shards behind at times. Then nothing says which weights are meant.
    """
    indexed, own = set(index.values()), [name for name in files if name.startswith("model")]
    if SINGLE_FILE in files:
        for shards in (indexed, *_numbered_sets(own)):
            if shards and SINGLE_FILE not in shards and shards <= set(files):
                raise QmoeError(
                    f"{label} has two sets of weights, {SINGLE_FILE} and the shards from {min(shards)} on; "
                    "remove the stale one"
                )
    replaced = indexed.isdisjoint(files) and any(name.endswith(".safetensors") for name in own)
    return {} if replaced else index


def _numbered_sets(files: Collection[str]) -> list[set[str]]:
    """Every name of each numbered series that has a member among `files`."""
    sets = []
    for stem, count in {match.group(1, 3) for match in map(_NUMBERED.fullmatch, files) if match}:
        first = 0 if f"{stem}-00000-of-{count}.safetensors" in files else 1
        sets.append({f"{stem}-{first + number:05}-of-{count}.safetensors" for number in range(int(count))})
    return sets


def shard_names(label: str, index: dict[str, str], files: Collection[str]) -> list[str]:
    """The shards that the index names or, with no index, those among `files`."""
    if index:
        return sorted(set(index.values()))
    if SINGLE_FILE in files:
        return [SINGLE_FILE]
    names = {
        name for name in files if name.endswith(".safetensors") and not name.startswith((".", "adapter"))
    }
    # Mistral publishes the same weights a second time, under other names.
    names = {name for name in names if not name.startswith("consolidated")} or names
    if not names:
        refuse_gguf(label, files)
        pickles = sorted(name for name in files if name.endswith(_PICKLES))
        hint = (
            f"; {pickles[0]} is a pickle, which qmoe never loads: save it as safetensors" if pickles else ""
        )
        raise QmoeError(f"{label} has no .safetensors file{hint}")
    return sorted(names.union(*_numbered_sets(names)))


def merge_headers(names: list[str], index: dict[str, str], header_of: Callable[[str], Header]) -> Header:
    """The tensors of all shards. Where two shards hold one name, the index decides."""
    homes: dict[str, str] = {}
    tensors, framework = {}, None
    for shard in names:
        header = header_of(shard)
        framework = framework or header.framework
        for name, tensor in header.tensors.items():
            if index.get(name, shard) != shard:
                continue
            if name in homes:
                raise QmoeError(f"{name} is in both {homes[name]} and {shard}; remove the stale file")
            tensors[name], homes[name] = tensor, shard
    for name, shard in index.items():
        if name not in tensors:
            raise QmoeError(f"{name} is missing: {INDEX} puts it in {shard}, which does not hold it")
    return Header(tensors, framework)


def read_headers(folder: Path) -> Header:
    """The tensors of the checkpoint in a local folder."""
    index, roots = read_index(folder), allowed_roots(folder.resolve())
    files = {path.name for path in folder.iterdir() if _is_present(path)}
    files |= {name for name in set(index.values()) if (folder / name).exists()}
    index = current_index(str(folder), index, files)

    def header_of(name: str) -> Header:
        path = folder / name
        if not path.is_file():
            raise QmoeError(f"{path} is missing, though {INDEX if index else 'the numbering'} names it")
        if index and not any(path.resolve().is_relative_to(root) for root in roots):
            raise QmoeError(
                f"{path} links to {path.resolve()}, which is outside the checkpoint's folder; "
                "copy or hard-link the file instead"
            )
        return read_header(path)

    return merge_headers(shard_names(str(folder), index, files), index, header_of)


def allowed_roots(folder: Path) -> list[Path]:
    """The folder and, for a snapshot in the hub's cache, the stores that its files link to."""
    repos = [
        p.parent for p in folder.parents if p.name == "snapshots" and p.parent.name.startswith("models--")
    ]
    return [folder, *((base / "blobs").resolve() for repo in repos for base in (repo, repo.parent))]
