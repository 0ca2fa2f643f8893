"""A device as a benchmark sees it: its clock, its memory and its limits."""

import os
import platform
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import cycle, pairwise
from pathlib import Path

import torch
from torch import Tensor

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.cpu import library, limits, pages
from qmoe_plugin.sizes import megabytes

Work = Callable[[], object]


class Machine(ABC):
    """`rotation_bytes` is how much memory must be cycled through so that none of it is read from a cache.

    `captured_layers` calls are recorded together, so that starting a replay adds little to their time.
    """

    name: str
    device: torch.device
    memory_bytes: int
    rotation_bytes: int
    captured_layers: int
    default_tokens: tuple[int, ...]

    @abstractmethod
    def time(self, calls: Sequence[Work]) -> list[float]:
        """Run the calls in turn, and give the seconds of each."""

    @abstractmethod
    def bandwidth(self) -> float:
        """One sample of bytes read a second."""

    @abstractmethod
    def peak(self, scheme: Scheme) -> float:
        """One sample of operations a second, two for each multiply-add."""

    @abstractmethod
    def capture(self, call: Work) -> Work:
        """The call's kernels without the Python around them, as a server replays a decode step."""

    def check_fits(self, what: str, nbytes: float) -> None:
        if nbytes > 0.8 * self.memory_bytes:
            raise QmoeError(
                f"{what} needs {megabytes(nbytes)}, and {self.name} has {megabytes(self.memory_bytes)}; "
                "choose a smaller shape, fewer tokens or fewer peers"
            )


class Cpu(Machine):
    """The peak is that of the scheme's own multiply instructions, on registers."""

    rotation_bytes = 256 << 20
    captured_layers = 1
    default_tokens = (1, 4, 16, 64, 256, 512)

    def __init__(self) -> None:
        info = Path("/proc/cpuinfo")
        model = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.MULTILINE)
        self.name = f"{model[1] if model else platform.machine()} with {torch.get_num_threads()} threads"
        self.device = torch.device("cpu")
        self.memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._pieces = cycle(pages.allocate(2 * self.rotation_bytes).fill_(1).chunk(8))

    def time(self, calls: Sequence[Work]) -> list[float]:
        seconds = []
        for call in calls:
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        return seconds

    def bandwidth(self) -> float:
        piece = next(self._pieces)
        return piece.nbytes / self.time([limits.reader(piece)])[0]

    def peak(self, scheme: Scheme) -> float:
        products = torch.get_num_threads() << 27
        return 2 * products / self.time([limits.multiplier(scheme, products)])[0]

    def capture(self, call: Work) -> Work:
        kernels: list[Callable[[], None]] = []
        token = library.recorder.set(kernels.append)
        try:
            out = call()
        finally:
            library.recorder.reset(token)
        # With a second kernel there would be temporaries, which nothing here keeps alive.
        return call if len(kernels) != 1 else lambda: (kernels[0](), call, out)


class Gpu(Machine):
    """The peak is that of a large bfloat16 matmul."""

    rotation_bytes = 512 << 20
    captured_layers = 16
    default_tokens = (1, 4, 16, 64, 256, 1024, 4096)

    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        properties = torch.cuda.get_device_properties(device)
        self.name, self.device, self.memory_bytes = properties.name, device, properties.total_memory
        self._memory: Tensor = torch.ones(self.rotation_bytes // 2, device=device)
        self._matrix = torch.randn(4096, 4096, device=device, dtype=torch.bfloat16)

    def time(self, calls: Sequence[Work]) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
        self._memory.sum()  # Keeps the device busy while the calls are queued.
        events[0].record()
        for call, event in zip(calls, events[1:], strict=True):
            call()
            event.record()
        events[-1].synchronize()
        return [start.elapsed_time(stop) / 1e3 for start, stop in pairwise(events)]

    def bandwidth(self) -> float:
        return self._memory.nbytes / self.time([self._memory.sum])[0]

    def peak(self, scheme: Scheme) -> float:
        return 2 * len(self._matrix) ** 3 / self.time([lambda: self._matrix @ self._matrix.T])[0]

    def capture(self, call: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()

        def replay() -> Work:
            graph.replay()
            return call  # which keeps alive the tensors that the graph reads

        return replay


def open_machine(device: str | None) -> Machine:
    """By default, a GPU if there is one."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cpu":
        return Cpu()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    device = "cuda:0" if device == "cuda" else device
    if device not in gpus:
        raise QmoeError(f"there is no device {device!r}; use {' or '.join(['cpu', *gpus])}")
    return Gpu(torch.device(device))
