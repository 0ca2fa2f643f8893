"""Where a conversion keeps its work until it is whole: a folder beside OUT, which the same job resumes."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import read_json
from qmoe_plugin.checkpoint.writers.files import UNFINISHED, write_text
from qmoe_plugin.checkpoint.writers.replacing import locked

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


def partial_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.partial")


@contextmanager
def workspace(out: Path, job: Mapping[str, object]) -> Iterator[Workspace]:
    """On leaving without an error, the output is renamed to `out`. `job` says what is being made."""
    root = partial_of(out)
    output, scratch = root / "output", root / "scratch"
    root.mkdir(parents=True, exist_ok=True)
    with locked(root, wait=False):
        if not (root / _JOB).exists() and any(path.name != UNFINISHED for path in root.iterdir()):
            raise QmoeError(
                f"{root} is in the way, and is not qmoe's; remove it or choose another name for OUT"
            )
        if not output.exists() and scratch.exists():  # A finished job was stopped while it cleaned up.
            shutil.rmtree(scratch)
        resumed = _has_work(output, scratch)
        if resumed:
            earlier = read_json(root / _JOB)
            if changed := [key for key, value in job.items() if earlier.get(key) != value]:
                raise QmoeError(
                    f"{root} holds an unfinished conversion with another {' and '.join(changed)}; "
                    "remove the folder, or run that command again on the same files to finish it"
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
    return any(path.is_file() for folder in folders for path in folder.rglob("*"))
