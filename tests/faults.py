"""Running a job once for each file operation that it makes, with a fault at that operation."""

import errno
import io
import itertools
import os
import shutil
from contextlib import contextmanager, suppress

import pytest
import safetensors.torch

FAULTS = ["interrupt", "kill", "full disk"]

_NEED_SPACE = [(os, name) for name in ("mkdir", "link", "symlink", "rename", "replace", "fsync", "open")]
_NEED_SPACE += [(io, "open"), (shutil, "copyfile"), (safetensors.torch, "save_file")]
_OTHERS = [(os, name) for name in ("unlink", "rmdir", "chmod")]


def _only_reads(function, arguments, options):
    if function is _REAL[io, "open"]:
        return "r" in (arguments[1] if len(arguments) > 1 else options.get("mode", "r"))
    return function is _REAL[os, "open"] and not arguments[1] & os.O_CREAT


_REAL = {(module, name): getattr(module, name) for module, name in _NEED_SPACE + _OTHERS}


@contextmanager
def _watched(watch):
    """Calls `watch(needs_space)` before each operation that changes a file."""

    def wrap(function, needs_space):
        def wrapped(*arguments, **options):
            if not _only_reads(function, arguments, options):
                watch(needs_space)
            return function(*arguments, **options)

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for key, function in _REAL.items():
            patch.setattr(*key, wrap(function, key in _NEED_SPACE))
        yield


def after_each_fault(fault, start, job, scratch):
    """Copies of the folder `start`, each as `job(copy)` leaves it after a fault at the next operation.

    A kill runs no handler, so it leaves what is on disk at that moment. A full disk stays full.
    """

    def copy(folder, name):
        return shutil.copytree(folder, scratch / name, symlinks=True)

    if fault == "kill":
        folder, states, busy = copy(start, "killed"), [], []

        def keep(needs_space):
            if not busy:
                busy.append(True)
                states.append(copy(folder, str(len(states))))
                busy.clear()

        with _watched(keep):
            job(folder)
        yield from states
        return

    for step in itertools.count():
        folder, count = copy(start, str(step)), itertools.count()

        def fail(needs_space, step=step, count=count):
            number = next(count)
            if fault == "interrupt" and number == step:
                raise KeyboardInterrupt
            if fault == "full disk" and number >= step and needs_space:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with suppress(KeyboardInterrupt if fault == "interrupt" else OSError), _watched(fail):
            job(folder)
        if next(count) <= step:
            return
        yield folder
