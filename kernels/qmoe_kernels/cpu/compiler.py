"""Builds the C++ kernels: every source under csrc/, into one library for each instruction set.

    python -m qmoe_kernels.cpu.compiler [avx2 ...]

Separate libraries keep wide instructions out of the narrower paths. The wheel's build hook runs this file
without torch, so it imports only the standard library.
"""

import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
SOURCES = PACKAGE / "csrc"

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = ["-DQMOE_AVX512", *_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
_AVX512 += ["-mtune=icelake-server", "-mprefer-vector-width=512"]
ISA_FLAGS = {
    "portable": [],
    "neon": ["-DQMOE_NEON"],
    "neon-dot": ["-DQMOE_NEON", "-DQMOE_DOT", "-march=armv8.2-a+dotprod"],
    "avx2": ["-DQMOE_AVX2", *_AVX2, "-mtune=haswell"],
    "avx512": _AVX512,
    "avx512-bf16": [*_AVX512, "-DQMOE_BF16", "-mavx512bf16", "-mavx512vbmi"],
}
_MACHINE_ISAS = {"x86_64": ("avx2", "avx512", "avx512-bf16"), "aarch64": ("neon", "neon-dot")}
MACHINE_ISAS = ("portable", *_MACHINE_ISAS.get(platform.machine(), ()))
"""The instruction sets of this architecture, narrowest first."""

# Without contraction a sum rounds the same way in every tile shape, so results do not depend on the batch.
_FLAGS = ["-std=c++20", "-O2", "-fPIC", "-fopenmp", "-fvisibility=hidden", "-ffp-contract=off"]
_FLAGS += ["-fno-math-errno", "-Wall", "-Wextra", "-Wno-psabi", f"-I{SOURCES}"]


def library_path(isa: str, folder: Path = PACKAGE) -> Path:
    return folder / f"libqmoe_{isa}.so"


def _run(command: Sequence[str | Path]) -> None:
    try:
        result = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    except FileNotFoundError:
        raise RuntimeError(
            f"qmoe's CPU kernels need a C++20 compiler with OpenMP, and {command[0]} was not found; "
            "install g++ or name another in CXX"
        ) from None
    if result.returncode:
        raise RuntimeError(f"{shlex.join(map(str, command))} failed:\n{result.stderr}")
    sys.stderr.write(result.stderr)


def _is_current(target: Path, inputs: Sequence[Path]) -> bool:
    return target.exists() and all(
        path.exists() and path.stat().st_mtime_ns <= target.stat().st_mtime_ns for path in inputs
    )


def _compile(command: list[str], source: Path, folder: Path) -> Path:
    digest = hashlib.sha256(repr((command, source)).encode()).hexdigest()[:12]
    target = folder / f"{source.stem}-{digest}.o"
    rule = target.with_suffix(".d")
    inputs = shlex.split(rule.read_text().replace("\\\n", " "))[1:] if rule.exists() else None
    if inputs is None or not _is_current(target, [Path(name) for name in inputs]):
        _run([*command, "-MMD", "-MT", "object", "-c", source, "-o", target])
    return target


def build(target: Path, flags: Sequence[str], sources: Sequence[Path] = (), compiler: str = "") -> Path:
    """Bring the library `target` up to date. Processes that have the old one loaded keep it."""
    command = [*shlex.split(compiler or os.environ.get("CXX") or "c++"), *_FLAGS, *flags]
    folder = target.parent / "build"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{target.stem}.lock").open("w") as lock, ThreadPoolExecutor(os.cpu_count()) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        sources = sources or sorted(SOURCES.rglob("*.cpp"))
        objects = list(pool.map(lambda source: _compile(command, source, folder), sources))
        _run([*command, "-shared", *objects, "-o", folder / target.name])
        (folder / target.name).replace(target)
    return target


def build_all(folder: Path = PACKAGE, isas: Sequence[str] = MACHINE_ISAS) -> list[Path]:
    return [build(library_path(isa, folder), ISA_FLAGS[isa]) for isa in isas]


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(MACHINE_ISAS):
        sys.exit(f"unknown instruction set {unknown.pop()!r}; use {', '.join(MACHINE_ISAS)}")
    try:
        build_all(isas=sys.argv[1:] or MACHINE_ISAS)
    except RuntimeError as error:
        sys.exit(str(error))
