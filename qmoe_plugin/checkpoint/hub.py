"""Checkpoints on the Hugging Face hub. Only the files that the model needs are fetched."""

import glob
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import tqdm

from qmoe_plugin.checkpoint.config import explained
from qmoe_plugin.checkpoint.folder import SINGLE_FILE, current_index, merge_headers, read_index, shard_names
from qmoe_plugin.checkpoint.headers import Header, meta_tensor
from qmoe_plugin.checkpoint.raw import RawTensor

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
_CONNECTIONS = 8
_BAR_DELAY = 0.5


class _LateBar(tqdm):
    """A progress bar that stays hidden until bytes arrive, so a cached model shows none."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": _BAR_DELAY})

    def display(self, *args: Any, **options: Any) -> Any:
        return super().display(*args, **options) if self.unit == "B" and self.n else False


class HubRepository:
    """One revision of a model. Opening it fetches the config, index and tokenizer, but no weights."""

    def __init__(
        self,
        repo_id: str,
        revision: str | None,
        cache_dir: str | Path | None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> None:
        self._repo_id, self._cache_dir = repo_id, cache_dir
        self._token, self._local_files_only = token, local_files_only
        self.folder = self._download(revision, _SMALL_FILES, ["*/*"])

    def download_weights(self) -> None:
        names = {SINGLE_FILE, *read_index(self.folder).values()}
        self._download(self.folder.name, [glob.escape(name) for name in names], [])
        if not any((self.folder / name).exists() for name in names):
            self._download(self.folder.name, ["*.safetensors"], ["*/*"])

    def download_where(self, is_wanted: Callable[[str], bool]) -> None:
        """Fetch the files whose names pass."""
        if wanted := [glob.escape(name) for name in self.file_names() if is_wanted(name)]:
            self._download(self.folder.name, wanted, [])

    def file_names(self) -> list[str]:
        if self._local_files_only:
            return [path.name for path in self.folder.iterdir()]
        with self._explained():
            return huggingface_hub.list_repo_files(
                self._repo_id, revision=self.folder.name, token=self._token
            )

    def has_weights(self) -> bool:
        """Whether the cache is known to hold every shard."""
        names = set(read_index(self.folder).values()) or {SINGLE_FILE}
        return all((self.folder / name).exists() for name in names)

    def fetch_headers(self) -> Header:
        """The tensors' names, dtypes and shapes, by requests for the start of each shard."""
        index, commit = read_index(self.folder), self.folder.name

        def fetch(shard: str) -> Header:
            found = huggingface_hub.parse_safetensors_file_metadata(
                self._repo_id, shard, revision=commit, token=self._token
            )
            tensors = {
                name: RawTensor(name, meta_tensor(name, x.dtype, x.shape))
                for name, x in found.tensors.items()
            }
            return Header(tensors, (found.metadata or {}).get("format"))

        with self._explained(), ThreadPoolExecutor(_CONNECTIONS) as pool:
            files = self.file_names()
            index = current_index(self._repo_id, index, files)
            names = shard_names(self._repo_id, index, [name for name in files if "/" not in name])
            headers = dict(zip(names, pool.map(fetch, names), strict=True))
        return merge_headers(names, index, headers.__getitem__)

    def _download(self, revision: str | None, wanted: list[str], unwanted: list[str]) -> Path:
        with self._explained():
            try:
                folder = huggingface_hub.snapshot_download(
                    self._repo_id,
                    revision=revision,
                    cache_dir=self._cache_dir,
                    token=self._token,
                    local_files_only=self._local_files_only,
                    allow_patterns=wanted,
                    ignore_patterns=unwanted,
                    tqdm_class=_LateBar,
                )
            except LocalEntryNotFoundError as error:
                # Offline, with only some files cached. One that turns out to be needed is named later.
                if not (folder := getattr(error, "snapshot_path", "")):
                    raise
        return Path(folder)

    def _explained(self) -> AbstractContextManager[None]:
        return explained(f"{self._repo_id} is not a folder, and could not be fetched from the hub")
