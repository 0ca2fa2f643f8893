"""Reading the machine code of a compiled kernel."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import triton

from qmoe_kernels.selfcheck.hazards import Code

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *;")
_AMD_BLOCK = re.compile(r"^(?:\.L|; %)([\w.]+):(.*\n(?: +;.*\n)*)((?:(?!\.LBB|; %bb).*\n)*)", re.MULTILINE)
_MMA = re.compile(r"\w*MMA|v_mfma")
_WORK = re.compile(r"\w*MMA|LDGSTS|UTMALDG")


@dataclass(frozen=True)
class Binary:
    """`spilled` is in bytes for each thread, and `assembly` is PTX or AMD's. `loop` is the machine code of
    the innermost loop that holds a matrix instruction, and `code` is all of it, on NVIDIA.
    """

    shared_memory: int
    registers: int
    spilled: int
    assembly: str
    loop: list[str]
    code: Code


def _innermost(loops: Iterable[list[str]]) -> list[str]:
    return min((loop for loop in loops if any(map(_MMA.match, loop))), key=len, default=[])


def _usual_pass(code: Code, jumps: dict[int, int], start: int, end: int) -> list[str]:
    """A loop, less the stretches without products or copies that it can jump over. In a flattened loop
    those begin and finish a tile.
    """
    lines, resume = [], start
    for at, line in code:
        if resume <= at <= end:
            lines.append(line)
            if at < jumps.get(at, 0) <= end and not any(
                _WORK.match(text) for place, text in code if at < place < jumps[at]
            ):
                resume = jumps[at]
    return lines


def _read_nvidia(compiled: Any) -> Binary:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = [(int(address, 16), line) for address, line in _INSTRUCTION.findall(text)]
    bare = [(address, re.sub(r"^@\S+ ", "", line)) for address, line in code]
    jumps = {at: int(jump[1], 16) for at, line in bare if (jump := re.match(r"BRA.*0x(\w+)", line))}
    loops = [_usual_pass(bare, jumps, start, end) for end, start in jumps.items() if start < end]
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", text)
    return Binary(
        compiled.metadata.shared, int(registers), int(stack), compiled.asm["ptx"], _innermost(loops), code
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
    return Binary(
        compiled.metadata.shared, int(registers), int(spilled), text, _innermost(loops.values()), []
    )


def read_binary(compiled: Any) -> Binary:
    return _read_nvidia(compiled) if "cubin" in compiled.asm else _read_amd(compiled)
