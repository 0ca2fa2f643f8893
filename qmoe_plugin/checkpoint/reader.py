"""Opening a checkpoint: from headers alone to its weights, experts and other tensors."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import CONFIG, PARAMS, Config, read_config, without_quantization
from qmoe_plugin.checkpoint.contents import Contents
from qmoe_plugin.checkpoint.dialects import detect_dialect
from qmoe_plugin.checkpoint.experts import describe_experts, split_experts
from qmoe_plugin.checkpoint.families import family_of, renamed
from qmoe_plugin.checkpoint.folder import read_headers
from qmoe_plugin.checkpoint.foreign import refuse_gguf, refuse_tensors
from qmoe_plugin.checkpoint.headers import Header
from qmoe_plugin.checkpoint.hub import HubRepository
from qmoe_plugin.checkpoint.mimo import split_fused_qkv
from qmoe_plugin.checkpoint.mistral import standard_name, with_halved_rotary
from qmoe_plugin.checkpoint.modules import group_modules, with_shared_scales
from qmoe_plugin.checkpoint.raw import RawTensor


@dataclass(frozen=True, repr=False)
class Checkpoint(Contents):
    """The contents of a folder, or of tensors named as they would be in one.

    Attributes:
        folder: None for tensors in memory.
        dialect: `float`, or the name of the quantized format.
        raw: every tensor as the files hold it.
    """

    folder: Path | None
    dialect: str
    raw: Mapping[str, RawTensor]

    @property
    def float_config(self) -> Config:
        """The config without its quantization settings."""
        return without_quantization(self.config)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.raw.values())

    @cached_property
    def has_data(self) -> bool:
        """False when only the headers were fetched."""
        return all(tensor.has_data for tensor in self.raw.values())

    @cached_property
    def digest(self) -> str:
        """A hash of the config and of every tensor's name, dtype and shape, but not of their values."""
        headers = {name: str(tensor) for name, tensor in self.raw.items()}
        content = json.dumps([self.config, headers], sort_keys=True, default=str)
        return hashlib.sha256(content.encode()).hexdigest()

    @cached_property
    def identity(self) -> str:
        """Changes when the config, the headers or the files do."""
        stamps = sorted({(tensor.file.name, tensor.stamp) for tensor in self.raw.values() if tensor.file})
        return hashlib.sha256(repr((self.digest, stamps)).encode()).hexdigest()


def open_checkpoint(
    path_or_id: str | os.PathLike[str],
    revision: str | None = None,
    cache_dir: str | Path | None = None,
    *,
    headers_only: bool = False,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> Checkpoint:
    """The checkpoint in a folder, or on the hub. Only headers are read.

    From the hub the weights are downloaded too, unless `headers_only`: then they may be unreadable.
    """
    folder = Path(path_or_id).expanduser()
    refuse_gguf(str(folder), [folder.name])
    if folder.is_file():
        raise QmoeError(f"{folder} is a file; give the folder that holds config.json")
    if not folder.is_dir():
        if not isinstance(path_or_id, str) or path_or_id.startswith(("/", ".", "~")):
            raise QmoeError(f"the folder {folder} does not exist")
        repository = HubRepository(path_or_id, revision, cache_dir, token, local_files_only)
        folder = repository.folder
        if not _has_config(folder):
            refuse_gguf(path_or_id, repository.file_names())
        detect_dialect(read_config(folder))  # Refuse what is unsupported before the long download.
        if not repository.has_weights():
            if headers_only and not local_files_only:
                return _describe(folder, read_config(folder), repository.fetch_headers())
            repository.download_weights()
    folder = folder.absolute()
    if not _has_config(folder):
        refuse_gguf(str(folder), os.listdir(folder))
    return _describe(folder, read_config(folder), read_headers(folder))


def _has_config(folder: Path) -> bool:
    return (folder / CONFIG).exists() or (folder / PARAMS).exists()


def checkpoint_from_tensors(config: Config, tensors: Mapping[str, Tensor]) -> Checkpoint:
    """The checkpoint that these tensors, named as on disk, would be. Reads copy them to the CPU."""
    raw = {name: RawTensor(name, tensor.detach()) for name, tensor in tensors.items()}
    return _describe(None, config, Header(raw, None))


def _describe(folder: Path | None, config: Config, header: Header) -> Checkpoint:
    family, named = family_of(config), list(header.tensors.items())
    if family.refusal:
        raise QmoeError(f"{config.get('model_type')} is not supported: {family.refusal}")
    refuse_tensors(header.tensors)
    dialect = detect_dialect(config, header)
    if in_mistrals_layout := family.mistral and "tok_embeddings.weight" in header.tensors:
        named = [(standard_name(name, config), tensor) for name, tensor in named]
    modules = group_modules((renamed(dialect.rename(name), family.renames), x) for name, x in named)
    modules, restored_weights = dialect.restore(with_shared_scales(modules))
    modules, split_weights = split_fused_qkv(modules, dialect, config)
    weights, tensors = restored_weights | split_weights, {}
    blocks, modules = split_experts(modules)
    experts = {name: describe_experts(name, x, dialect.describe_expert, config) for name, x in blocks.items()}
    for module in modules:
        others = module.parts
        if dialect.holds_matrix(module):
            weights[module.name], others = dialect.describe(module)
        for suffix, part in others.items():
            name = f"{module.name}{module.separator}{suffix}"
            tensors[name] = dialect.restore_tensor(name, part)
    if in_mistrals_layout:
        weights = with_halved_rotary(weights, config)
    return Checkpoint(config, weights, experts, tensors, folder, dialect.name, header.tensors)
