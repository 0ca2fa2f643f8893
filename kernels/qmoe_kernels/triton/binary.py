"""Compiling a recorded launch for any target, with no device, and reading what came out."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from qmoe_kernels.triton.launch import Launch, for_compiler
from qmoe_kernels.triton.target import Target

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(.*?);")
_AMD_BLOCK = re.compile(r"^(?:\.L|; %)([\w.]+):(.*\n(?: +;.*\n)*)((?:(?!\.LBB|; %bb).*\n)*)", re.MULTILINE)
_MMA = re.compile(r"\w*MMA|v_mfma")


@dataclass(frozen=True)
class Binary:
    """`spilled` is in bytes for each thread, and `assembly` is PTX or AMD's. `loop` is the machine code of
    the innermost loop that holds a matrix instruction.
    """

    shared_memory: int
    registers: int
    spilled: int
    assembly: str
    loop: list[str]


def _gpu_target(target: Target) -> GPUTarget:
    return (
        GPUTarget("cuda", target.capability, 32) if target.capability else GPUTarget("hip", target.name, 64)
    )


def _specialize(launch: Launch, target: Target) -> tuple[Any, ...]:
    """What `JITFunction.run` does before it compiles, so that the hints are those of a real launch."""
    kernel, backend = launch.kernel, make_backend(_gpu_target(target))
    if not isinstance(kernel, JITFunction):
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    arguments = (for_compiler(argument, target) for argument in launch.arguments)
    keywords = launch.options | {"debug": bool(kernel.debug)}
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    return kernel, backend, keywords, *bind(*arguments, **keywords)


def variant(launch: Launch, target: Target) -> tuple[Any, ...]:
    """Equal for launches that Triton serves with one compiled kernel."""
    *_, specialization, options = _specialize(launch, target)
    return launch.kernel.fn, *specialization, str(options)


def compile_launch(launch: Launch, target: Target) -> Any:
    kernel, *bound = _specialize(launch, target)
    options, *signature = kernel._pack_args(*bound)
    return triton.compile(ASTSource(kernel, *signature), target=_gpu_target(target), options=vars(options))


def _innermost(loops: Iterable[list[str]]) -> list[str]:
    return min((loop for loop in loops if any(map(_MMA.match, loop))), key=len, default=[])


def _read_nvidia(compiled: Any) -> Binary:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = [(int(address, 16), line) for address, line in _INSTRUCTION.findall(text)]
    jumps = [(address, re.match(r"BRA.*0x(\w+)", line)) for address, line in code]
    loops = [[line for at, line in code if int(jump[1], 16) <= at <= end] for end, jump in jumps if jump]
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", text)
    return Binary(
        compiled.metadata.shared, int(registers), int(stack), compiled.asm["ptx"], _innermost(loops)
    )


def _read_amd(compiled: Any) -> Binary:
    text = compiled.asm["amdgcn"]
    loops: dict[str, list[str]] = {}
    # The compiler notes beside each block's label which loop it is in.
    for label, note, body in _AMD_BLOCK.findall(text):
        if found := re.search(r"Header=(\w+)|Loop Header", note):
            loops.setdefault(found[1] or label, []).extend(
                re.findall(r"^\t([a-z][^;\n]*)", body, re.MULTILINE)
            )
    (registers,), (spilled,) = (
        re.findall(rf"\.{name}:\s+(\d+)", text) for name in ("vgpr_count", "private_segment_fixed_size")
    )
    return Binary(compiled.metadata.shared, int(registers), int(spilled), text, _innermost(loops.values()))


def read_binary(compiled: Any) -> Binary:
    return _read_nvidia(compiled) if "cubin" in compiled.asm else _read_amd(compiled)
