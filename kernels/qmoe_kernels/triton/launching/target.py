"""What the kernels need to know about a GPU."""

import functools
from dataclasses import dataclass

import torch
import triton

from qmoe_kernels.errors import QmoeError


class Parameters:
    """A dataclass that a kernel takes as one constant. No field may have a name that `str` has."""


@dataclass(frozen=True, eq=False)
class Target(Parameters):
    """`name` is as in "sm90" or "gfx942". `shared_memory` is the most that one block may use, in bytes."""

    name: str
    shared_memory: int
    processors: int

    @functools.cached_property
    def capability(self) -> int:
        """NVIDIA's compute capability, as in 90. It is zero on AMD."""
        return int(self.name[2:]) if self.name.startswith("sm") else 0

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89 or self.name in ("gfx942", "gfx950")

    @property
    def has_fnuz(self) -> bool:
        """Whether its FP8 is E4M3FNUZ, in which a byte means half as much and 0x80 is NaN."""
        return self.name == "gfx942"

    @property
    def has_nvfp4(self) -> bool:
        return self.capability >= 100

    @property
    def has_mx(self) -> bool:
        return self.has_nvfp4 or self.name == "gfx950"

    @property
    def has_async_products(self) -> bool:
        """Whether its tensor cores read operands from shared memory, which leaves registers for the sums."""
        return 90 <= self.capability < 120

    @functools.cached_property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90


TARGETS = {
    target.name: target
    for target in (
        Target("sm80", 166_912, 108),
        Target("sm86", 101_376, 84),
        Target("sm89", 101_376, 142),
        Target("sm90", 232_448, 132),
        Target("sm100", 232_448, 148),
        Target("sm120", 101_376, 170),
        Target("gfx942", 65_536, 304),
        Target("gfx950", 163_840, 256),
    )
}
"""A typical device of each architecture that the audit compiles for."""


@functools.cache
def query(index: int) -> Target:
    """The GPU with that index."""
    found = torch.cuda.get_device_properties(index)
    if not torch.version.hip and found.major < 8:
        raise QmoeError(
            f"the kernels need compute capability 8.0 or later; {found.name} has {found.major}.{found.minor}"
        )
    name = found.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{found.major}{found.minor}"
    limits = triton.runtime.driver.active.utils.get_device_properties(index)
    return Target(name, limits["max_shared_mem"], found.multi_processor_count)
