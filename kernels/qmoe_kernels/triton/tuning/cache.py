"""What tuning chose, on disk: a small file for each problem on each kind of device and software."""

import contextlib
import functools
import hashlib
import json
import logging
import math
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from filelock import FileLock

from qmoe_kernels.cache_folder import cache_folder
from qmoe_kernels.triton.tuning.choices import RANGES, Problem

logger = logging.getLogger("qmoe")

_LOCK_SECONDS = 30
_DAMAGE = OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError


class Record(NamedTuple):
    """What a search found for one problem.

    Attributes:
        times: for the end of each range of tokens, each timed candidate's seconds, the rule's first.
        cut_at: the seconds that the search was allowed, if that left some candidates untried.
    """

    title: str
    times: dict[str, dict[str, float]]
    cut_at: float | None

    def winner(self, end: int) -> str | None:
        times = self.times.get(str(end), {})
        return min(times, key=times.__getitem__, default=None)


def folder() -> Path:
    return cache_folder() / "tuning"


@functools.cache
def _kernels_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _identity(problem: Problem) -> dict[str, str]:
    device = problem.device
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {
        "problem": problem.name,
        "device": f"{model} {problem.target}",
        "torch": f"{torch.__version__} {torch.version.hip or torch.version.cuda}",
        "triton": triton.__version__,
        "kernels": _kernels_digest(),
    }


def _path(problem: Problem) -> Path:
    return folder() / f"{hashlib.sha256(json.dumps(_identity(problem)).encode()).hexdigest()[:32]}.json"


def _parse(path: Path) -> tuple[dict[str, str], Record]:
    stored = json.loads(path.read_bytes())
    title, times, cut_at = Record(**stored["record"])
    numbers = {end: {name: float(seconds) for name, seconds in each.items()} for end, each in times.items()}
    return stored["for"], Record(str(title), numbers, None if cut_at is None else float(cut_at))


def read(problem: Problem) -> Record | None:
    """Nothing, if the file is missing, damaged, another problem's, or has what no search could have found."""
    try:
        identity, record = _parse(_path(problem))
        offered = {str(end): [*map(str, problem.candidates(end))] for end in RANGES}
        entries = [
            (name in offered[end], seconds)
            for end, each in record.times.items()
            for name, seconds in each.items()
        ]
    except _DAMAGE:
        return None
    if identity != _identity(problem) or not all(
        known and 0 < seconds < math.inf for known, seconds in entries
    ):
        return None
    with contextlib.suppress(OSError):
        _path(problem).touch()
    return record


def publish(problem: Problem, record: Record, replacing: Record | None) -> Record:
    """Store the record and return it, unless another process has stored one since `replacing` was read.

    That is then returned, so that ranks which tune at the same time end with the same kernels.
    """
    path = _path(problem)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            if (earlier := read(problem)) is not None and earlier != replacing:
                return earlier
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps({"for": _identity(problem), "record": record._asdict()}, indent=1))
            partial.replace(path)
    except (OSError, NotImplementedError) as error:
        logger.warning("qmoe: tuning will be repeated at the next start, since it cannot be saved: %s", error)
    return record


def used_since(moment: float) -> list[Record]:
    """The records that any process has read or written since that `time.time()`."""
    found = []
    for path in folder().glob("*.json"):
        with contextlib.suppress(*_DAMAGE):
            found += [_parse(path)[1]] if path.stat().st_mtime >= moment else []
    return sorted(found, key=lambda record: record.title)
