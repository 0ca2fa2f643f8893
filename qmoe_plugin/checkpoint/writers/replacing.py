"""Replacing a folder's checkpoint so that, whenever the process stops, it is the old one or the new one.

A checkpoint is several files, and a rename changes only one. So for a moment each of its names is a link
through `.saving/current`, which is a link to `.saving/old` or `.saving/new`. One rename turns them all.
Unlike swapping whole folders, that works in a mount point or working folder, and on NFS.
"""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import CONFIG, RECIPE_FILE, SIDE_FILES
from qmoe_plugin.checkpoint.folder import CURRENT, INDEX, is_switched, read_index
from qmoe_plugin.checkpoint.writers.files import sync

_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)


@contextmanager
def locked(folder: Path, wait: bool) -> Iterator[None]:
    """Keeps other writers out, where the file system has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise QmoeError(f"another conversion is writing to {folder}") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        yield
    finally:
        os.close(descriptor)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder, whose files then take the place of `folder`'s weights and config."""
    folder.mkdir(parents=True, exist_ok=True)
    new = (folder / CURRENT).with_name("new")
    with locked(folder, wait=True):
        _settle(folder)
        try:
            new.mkdir(parents=True)
            yield new
            _switch(folder, new)
            _settle(folder)
        except BaseException:
            _settle(folder)
            raise


def _old_names(folder: Path) -> set[str]:
    """The files that hold or describe the folder's weights."""
    known = {CONFIG, INDEX, RECIPE_FILE, *SIDE_FILES}
    with suppress(QmoeError):
        known |= set(read_index(folder).values())
    return {path.name for path in folder.iterdir() if path.name in known or _SHARD.fullmatch(path.name)}


def _switch(folder: Path, new: Path) -> None:
    written = sorted((path.name for path in new.iterdir()), key=lambda name: name == CONFIG)
    for name in written:
        sync(new / name)
    names = sorted(_old_names(folder).union(written))
    if not (folder / CONFIG).exists():  # There is no checkpoint to keep, and none until the config arrives.
        for name in set(names).difference(written):
            (folder / name).unlink()
        for name in written:
            (new / name).replace(folder / name)
        return

    def point(link: Path, target: Path | str) -> None:
        new.with_name("link").symlink_to(target)
        new.with_name("link").replace(link)

    old = new.with_name("old")
    old.mkdir()
    try:
        for path in (folder / name for name in names):
            if path.is_symlink():
                (old / path.name).symlink_to(path.resolve())
            elif path.exists():
                (old / path.name).hardlink_to(path)
        point(folder / CURRENT, old.name)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        raise QmoeError(
            f"the checkpoint in {folder} cannot be replaced safely, as its files cannot be linked "
            f"({error.strerror}); save to a new folder"
        ) from None
    for name in names:
        point(folder / name, CURRENT / name)
    point(folder / CURRENT, new.name)


def _settle(folder: Path) -> None:
    """Turn each link into the file that it shows, old or new, and discard the rest of the save."""
    for path in filter(is_switched, sorted(folder.iterdir())):
        if os.path.lexists(shown := folder / CURRENT / path.name):
            shown.replace(path)
        else:
            path.unlink()
    if (folder / CURRENT.parent).exists():
        shutil.rmtree(folder / CURRENT.parent)
