"""What the long-running commands share: a device, a progress bar and an optional dependency."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from rich.progress import Progress

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import Checkpoint

_EXTRAS = {"transformers": "transformers", "matplotlib": "plot"}


def checked_device(name: str) -> torch.device:
    try:
        probe = torch.ones(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise QmoeError(f"the device {name!r} cannot be used: {str(error).splitlines()[0]}") from None
    return probe.device


@contextmanager
def step(progress: Progress | None, description: str, total: int) -> Iterator[Callable[[int], object]]:
    """A bar, and the function that advances it."""
    progress = progress or Progress(disable=True)
    task = progress.add_task(description, total=total)
    yield partial(progress.advance, task)
    progress.update(task, completed=total)


def matrix_count(checkpoint: Checkpoint) -> int:
    """The number of weights in all matrices, which is what a streamed pass counts."""
    return sum(math.prod(weight.shape) for weight in checkpoint.matrices())


@contextmanager
def needing(package: str, purpose: str) -> Iterator[None]:
    """Around imports of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise QmoeError(f"{purpose} needs {package}: install qmoe[{_EXTRAS[package]}]") from None
