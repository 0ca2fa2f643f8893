"""Where a conversion keeps its work until it is whole: a folder beside OUT, which the same job resumes."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import read_json
from qmoe_plugin.checkpoint.writers.files import UNFINISHED, write_text

_JOB = "qmoe-job.json"


@dataclass(frozen=True)
class Workspace:
    """`output` becomes OUT. `scratch` is thrown away."""

    output: Path
    scratch: Path
    resumed: bool


def check_destination(out: Path) -> None:
    """Refuse an OUT that holds anything."""
    if out.is_symlink() or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise QmoeError(f"{out} already exists, and is never overwritten; remove it or choose another name")
    if out.exists() and (out.is_mount() or out.samefile(".")):
        raise QmoeError(f"{out} is in use as a mount point or working folder; name a new folder inside it")


@contextmanager
def workspace(out: Path, job: Mapping[str, object]) -> Iterator[Workspace]:
    """On leaving without an error, the output is renamed to `out`. `job` says what is being made."""
    root = out.with_name(f"{out.name}.partial")
    output, scratch = root / "output", root / "scratch"
    root.mkdir(parents=True, exist_ok=True)
    with _locked(root):
        if not (root / _JOB).exists() and any(path.name != UNFINISHED for path in root.iterdir()):
            raise QmoeError(
                f"{root} is in the way, and is not qmoe's; remove it or choose another name for OUT"
            )
        resumed = _has_work(output, scratch)
        if resumed:
            earlier = read_json(root / _JOB)
            if changed := [key for key, value in job.items() if earlier.get(key) != value]:
                raise QmoeError(
                    f"{root} holds an unfinished conversion with another {' and '.join(changed)}; "
                    "run that command again to finish it, or remove the folder"
                )
        try:
            if not resumed:
                write_text(root / _JOB, json.dumps(job))
            output.mkdir(exist_ok=True)
            scratch.mkdir(exist_ok=True)
            yield Workspace(output, scratch, resumed)
            check_destination(out)
            output.rename(out)
        finally:
            if not output.exists() or not _has_work(output, scratch):
                for folder in (output, scratch, root / UNFINISHED):
                    shutil.rmtree(folder, ignore_errors=True)
                with suppress(OSError):
                    (root / _JOB).unlink(missing_ok=True)
                    root.rmdir()


def _has_work(*folders: Path) -> bool:
    return any(path.is_file() for folder in folders for path in folder.glob("*"))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise QmoeError(f"another conversion is writing to {folder}") from None
        yield
    finally:
        os.close(descriptor)
