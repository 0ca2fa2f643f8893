"""The back ends by name, and which one a device gets."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from qmoe_kernels.errors import QmoeError

BACKENDS = ("reference", "cpu", "triton")

OFFLOADED = {"offload.disk": "cpu", "offload.pinned": "triton"}
"""The back ends of experts behind a cache, and whose kernels each runs. Only a cache makes their weights."""


@functools.cache
def load_backend(name: str) -> Any:
    """A `protocol.backend.Backend`. It is imported at first use, since Triton or a compiler may be absent."""
    if name not in (*BACKENDS, *OFFLOADED):
        raise QmoeError(f"unknown back end {name!r}; use one of {', '.join(BACKENDS)}")
    return importlib.import_module(f"qmoe_kernels.{name}.backend").BACKEND


_chosen: ContextVar[str | None] = ContextVar("backend", default=None)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Make a back end the default for every device."""
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def default_backend(device: torch.device) -> str:
    """The back end for a device, unless `use_backend` or the variable `QMOE_BACKEND` names another."""
    chosen = _chosen.get() or os.environ.get("QMOE_BACKEND")
    return chosen or {"cpu": "cpu", "cuda": "triton"}.get(device.type, "reference")
