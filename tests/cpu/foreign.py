"""A pytest plugin that runs any test on a build of the kernels that this process cannot load.

    pytest -p tests.cpu.foreign --build neon tests/cpu/test_kernels.py

Each call into the library is copied, with the memory that it points to, to a process running runner.cpp.
"""

import ctypes
import shutil
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from qmoe_kernels import QmoeError
from qmoe_kernels.cpu import compiler, library

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Build:
    flags: tuple[str, ...]
    needs_isa: str = "portable"
    compiler: str = "c++"
    launcher: tuple[str, ...] = ()
    sanitizers: tuple[str, ...] = ()

    def missing(self):
        tools = [tool for tool in (self.compiler, *self.launcher[:1]) if not shutil.which(tool)]
        return tools + [self.needs_isa] * (self.needs_isa not in library.supported_isas())

    def start(self, folder):
        flags = [*self.flags, *self.sanitizers]
        kernels = compiler.build(folder / "kernels.so", flags, compiler=self.compiler)
        runner = folder / "runner"
        command = [self.compiler, "-std=c++20", "-fopenmp", *self.sanitizers, HERE / "runner.cpp"]
        subprocess.run([*command, "-o", runner, "-ldl", "-rdynamic"], check=True)
        return subprocess.Popen(
            [*self.launcher, runner, kernels], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )


SANITIZERS = ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
ARM = {"compiler": "aarch64-linux-gnu-g++", "launcher": ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")}
EMULATED = (
    "-DQMOE_AVX512",
    "-mavx2",
    "-mfma",
    "-mf16c",
    f'-DQMOE_INTRINSICS="{HERE / "avx512_emulation.h"}"',
)
BUILDS = {
    "avx512-emulated": Build((*EMULATED, "-O1"), "avx2"),
    "avx512-bf16-emulated-sanitized": Build((*EMULATED, "-DQMOE_BF16"), "avx2", sanitizers=SANITIZERS),
    "neon": Build(tuple(compiler.ISA_FLAGS["neon"]), **ARM),
    "neon-dot": Build(tuple(compiler.ISA_FLAGS["neon-dot"]), **ARM),
    "arm-portable": Build((), **ARM),
    **{
        f"{isa}-sanitized": Build(tuple(compiler.ISA_FLAGS[isa]), isa, sanitizers=SANITIZERS)
        for isa in compiler.MACHINE_ISAS
    },
}


class Remote:
    """Stands in for the library. It learns of memory when a test takes its address."""

    def __init__(self, process):
        self.process, self.storages, self.structs = process, {}, {}

    def _region(self, address):
        if address in self.structs:
            return address, ctypes.sizeof(self.structs[address])
        regions = ((start, storage.nbytes()) for start, storage in reversed(self.storages.items()))
        return next((start, size) for start, size in regions if start <= address < start + size)

    def _read(self):
        header = self.process.stdout.read(8)
        if not header:
            pytest.exit(f"the runner died with status {self.process.wait()}", returncode=1)
        return self.process.stdout.read(*struct.unpack("q", header))

    def call(self, name, signature, arguments):
        typed = list(zip(signature, arguments, strict=True))
        words = [(letter, value or 0) for letter, value in typed if letter != "f"]
        floats = [value for letter, value in typed if letter == "f"]
        buffers = [
            name.encode() + b"\0",
            struct.pack(f"{len(words)}q", *(value for _, value in words)).ljust(20 * 8, b"\0"),
            struct.pack(f"{len(floats)}f", *floats).ljust(4, b"\0"),
        ]
        pending = [(1, 8 * place, value) for place, (letter, value) in enumerate(words) if letter == "p"]
        numbers, pointers = {}, []
        for holder, place, address in pending:
            if not address:
                continue
            start, size = self._region(address)
            if start not in numbers:
                numbers[start] = len(buffers)
                buffers.append(ctypes.string_at(start, size))
                held = self.structs.get(start)
                for field, kind in getattr(held, "_fields_", ()):
                    if kind is ctypes.c_void_p:
                        pending.append(
                            (numbers[start], getattr(type(held), field).offset, getattr(held, field))
                        )
            pointers.append(struct.pack("4q", holder, place, numbers[start], address - start))

        request = [struct.pack("2q", torch.get_num_threads(), len(buffers))]
        request += [struct.pack("q", len(buffer)) + buffer for buffer in buffers]
        self.process.stdin.write(b"".join([*request, struct.pack("q", len(pointers)), *pointers]))
        self.process.stdin.flush()
        error, results = self._read(), [self._read() for _ in buffers]
        for start, number in numbers.items():
            if start not in self.structs and results[number] != buffers[number]:
                ctypes.memmove(start, results[number], len(results[number]))
        if error:
            raise QmoeError(error.decode())


def pytest_addoption(parser):
    parser.addoption("--build", choices=list(BUILDS), required=True)


@pytest.fixture(scope="session", autouse=True)
def remote(request):
    name = request.config.getoption("--build")
    data_ptr, addressof = torch.Tensor.data_ptr, ctypes.addressof
    with (
        BUILDS[name].start(request.config.cache.mkdir(f"kernels-{name}")) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        remote = Remote(process)

        def note_tensor(tensor):
            storage = tensor.untyped_storage()
            remote.storages[storage.data_ptr()] = storage
            return data_ptr(tensor)

        def note_struct(value):
            remote.structs[addressof(value)] = value
            return addressof(value)

        patch.setattr(torch.Tensor, "data_ptr", note_tensor)
        patch.setattr(ctypes, "addressof", note_struct)
        patch.setattr(
            library, "_bind", lambda name, letters: lambda *values: remote.call(name, letters, values)
        )
        yield remote
    assert process.returncode == 0


@pytest.fixture(autouse=True)
def forget_tensors(remote):
    yield
    remote.storages.clear()
