"""Checkpoints on the Hugging Face hub. Only the files that the model needs are fetched."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.folder import read_index, shard_names

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]


class HubRepository:
    """One revision of a model. Opening it fetches the config, index and tokenizer, but no weights."""

    def __init__(self, repo_id: str, revision: str | None, cache_dir: str | Path | None) -> None:
        self._repo_id, self._cache_dir = repo_id, cache_dir
        self.folder = self._download(revision, _SMALL_FILES, ["*/*"])

    def download_weights(self) -> None:
        if index := read_index(self.folder):
            names = shard_names(self._repo_id, index, ())
            self._download(self.folder.name, [glob.escape(name) for name in names], [])
            return
        self._download(self.folder.name, ["model.safetensors"], [])
        if not (self.folder / "model.safetensors").exists():
            self._download(self.folder.name, ["*.safetensors"], ["*/*"])

    def _download(self, revision: str | None, wanted: list[str], unwanted: list[str]) -> Path:
        with self._explained():
            folder = huggingface_hub.snapshot_download(
                self._repo_id,
                revision=revision,
                cache_dir=self._cache_dir,
                allow_patterns=wanted,
                ignore_patterns=unwanted,
            )
        return Path(folder)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except QmoeError:
            raise
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise QmoeError(
                f"{self._repo_id} is not a folder, and could not be fetched from the hub: {cause}"
            ) from error
