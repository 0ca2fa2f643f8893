"""Compiling recorded launches for any target, with no device."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from triton.backends.compiler import GPUTarget

from qmoe_kernels.triton.launching import compat
from qmoe_kernels.triton.launching.launch import Launch, for_compiler
from qmoe_kernels.triton.launching.target import Target

_MOST_THREADS = 16


def _for_triton(launch: Launch, target: Target) -> tuple[Any, list[Any], dict[str, Any], GPUTarget]:
    gpu = GPUTarget("cuda", target.capability, 32) if target.capability else GPUTarget("hip", target.name, 64)
    return launch.kernel, for_compiler(launch.arguments, target), launch.options, gpu


def variant(launch: Launch, target: Target) -> tuple[Any, ...]:
    """Equal for launches that Triton serves with one compiled kernel."""
    return compat.variant(*_for_triton(launch, target))


def compile_launch(launch: Launch, target: Target) -> Any:
    return compat.compile_for(*_for_triton(launch, target))


def compilers() -> ThreadPoolExecutor:
    """A thread for each core. Triton's passes and the assembler run outside Python's lock."""
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))


def compile_ahead(launches: Iterable[tuple[Launch, Target]], seconds: float) -> None:
    """Fill Triton's disk cache, for about that long. A kernel that fails will fail again when launched."""
    distinct = {variant(*each): each for each in launches}
    with compilers() as pool:
        wait([pool.submit(compile_launch, *each) for each in distinct.values()], min(seconds, 86400))
        pool.shutdown(cancel_futures=True)
