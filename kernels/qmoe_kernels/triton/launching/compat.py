"""Every use of Triton's private names. They are the same from Triton 3.6 to 3.8."""

import ast
from collections.abc import Callable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import driver
from triton.runtime.jit import JITFunction, create_function_from_signature

_HOOKS = triton.knobs.runtime

Starter = Callable[[tuple[int, ...], tuple[Any, ...]], None]


def current_device() -> int:
    return driver.active.get_current_device()


def specialization(kernel: Any, device: int, arguments: tuple[Any, ...]) -> list[Any]:
    """What Triton compiles apart for: each argument's type, alignment, and value if that is constant."""
    return kernel.device_caches[device][-1](*arguments)[1]


def starter(compiled: Any, device: int) -> Starter:
    """Launches a compiled kernel on the device's current stream. A profiler's hooks take the longer way."""
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    current_stream = driver.active.get_current_stream

    def start(grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        grid, hook = (*grid, 1, 1)[:3], _HOOKS.launch_enter_hook
        if getattr(hook, "calls", hook):
            compiled[grid](*arguments, stream=current_stream(device))
        else:
            run(*grid, current_stream(device), function, metadata, None, None, None, *arguments)

    return start


def _bind(kernel: Any, arguments: list[Any], options: dict[str, Any], target: GPUTarget) -> tuple[Any, ...]:
    """What `JITFunction.run` does before it compiles, so that the hints are those of a real launch."""
    if not isinstance(kernel, JITFunction):
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    backend, keywords = make_backend(target), options | {"debug": bool(kernel.debug)}
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    return kernel, backend, keywords, *bind(*arguments, **keywords)


def variant(kernel: Any, arguments: list[Any], options: dict[str, Any], target: GPUTarget) -> tuple[Any, ...]:
    """Equal for launches that Triton serves with one compiled kernel."""
    *_, specialized, rest = _bind(kernel, arguments, options, target)
    return kernel.fn, *specialized, str(rest)


def compile_for(kernel: Any, arguments: list[Any], options: dict[str, Any], target: GPUTarget) -> Any:
    """Needs no device. The result goes to Triton's disk cache, where a real launch finds it."""
    kernel, *bound = _bind(kernel, arguments, options, target)
    parsed, *signature = kernel._pack_args(*bound)
    return triton.compile(ASTSource(kernel, *signature), target=target, options=vars(parsed))


def drop_annotations(function: Any) -> None:
    """Triton evaluates the annotations of a `triton.jit` function, and knows none of torch's types."""
    tree = function.parse()
    for parameter in tree.body[0].args.args:
        parameter.annotation = None
    function._unsafe_update_src(ast.unparse(tree))
