"""Loads the library for this CPU's instruction set, and calls into it."""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from qmoe_kernels.cpu.compiler import ISA_FLAGS, MACHINE_ISAS, library_path
from qmoe_kernels.errors import QmoeError

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3, torch.int64: 4}
"""`DType` in csrc/abi.h."""

recorder: ContextVar[Callable[[Callable[[], None]], None] | None] = ContextVar("recorder", default=None)
"""While set, it is handed each call into the library, to repeat later without the Python around it.

A repeat uses the same addresses, so the recorder must keep every tensor of the call alive.
"""

_ABI = 2
_MOST_WORDS = 20
_REBUILD = "reinstall qmoe, or run `python -m qmoe_kernels.cpu.compiler`"
_ARGUMENTS = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}


def _open(path: Path) -> ctypes.CDLL:
    # torch is loaded already, so the library binds to torch's OpenMP runtime and shares its threads.
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise QmoeError(f"the CPU kernels cannot be loaded ({error}); {_REBUILD}") from error
    if not hasattr(library, "qmoe_abi") or library.qmoe_abi() != _ABI:
        raise QmoeError(f"the CPU kernels were built from other sources; {_REBUILD}")
    library.qmoe_error.restype = ctypes.c_char_p
    return library


def supported_isas() -> list[str]:
    """The instruction sets that this CPU runs, narrowest first."""
    probe = _open(library_path("portable")).qmoe_supports
    return [name for name in MACHINE_ISAS if probe(name.encode())]


@functools.cache
def isa() -> str:
    """The instruction set in use: the CPU's widest, unless `QMOE_CPU_ISA` caps it."""
    order = list(ISA_FLAGS)
    cap = os.environ.get("QMOE_CPU_ISA") or order[-1]
    if cap not in order:
        raise QmoeError(f"QMOE_CPU_ISA is {cap!r}; use one of {', '.join(order)}")
    return [name for name in supported_isas() if order.index(name) <= order.index(cap)][-1]


@functools.cache
def _library() -> ctypes.CDLL:
    return _open(library_path(isa()))


@functools.cache
def _bind(name: str, signature: str) -> Callable[..., int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, *(_ARGUMENTS[letter] for letter in signature))
    try:
        return prototype((name, _library()))
    except AttributeError:
        raise QmoeError(f"the CPU kernels were built before {name} was added; {_REBUILD}") from None


def function(name: str, signature: str) -> Callable[..., None]:
    """The C function `name`, bound on first call. It raises `QmoeError` if the function fails.

    `signature` has a letter for each argument: `p` for an address or None, `i` for int64_t, `f` for float.
    """

    def call(*arguments: Any) -> None:
        if (record := recorder.get()) is not None:
            record(Call(name, signature, arguments))
        _invoke(name, signature, arguments)

    return call


def _invoke(name: str, signature: str, arguments: tuple[Any, ...]) -> None:
    torch.get_num_threads()  # Hands torch's thread count to OpenMP, if this thread is new to torch.
    if _bind(name, signature)(*arguments):
        raise QmoeError(_library().qmoe_error().decode())


@dataclass(frozen=True)
class Call:
    """One call of a C function, which can be repeated."""

    name: str
    signature: str
    arguments: tuple[Any, ...]

    def __call__(self) -> None:
        _invoke(self.name, self.signature, self.arguments)


class _Recorded(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("words", ctypes.c_int64 * _MOST_WORDS),
        ("number", ctypes.c_float),
    )

    @classmethod
    def of(cls, call: Call) -> "_Recorded":
        given = list(zip(call.signature, call.arguments, strict=True))
        words = tuple(value or 0 for letter, value in given if letter != "f")
        address = ctypes.cast(cast(Any, _bind(call.name, call.signature)), ctypes.c_void_p)
        return cls(address, words, *(value for letter, value in given if letter == "f"))


def joined(steps: Iterable[Callable[[], object]]) -> list[Callable[[], object]]:
    """The same steps, with each run of recorded calls made into one. Those must be kept alive too."""
    fewer: list[Callable[[], object]] = []
    for are_calls, run in itertools.groupby(steps, lambda step: isinstance(step, Call)):
        if are_calls:
            calls = [_Recorded.of(cast(Call, step)) for step in run]
            fewer.append(Call("qmoe_repeat", "pi", ((_Recorded * len(calls))(*calls), len(calls))))
        else:
            fewer += run
    return fewer
