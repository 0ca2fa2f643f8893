"""Stored tensors, grouped by the module that they belong to."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.raw import RawTensor

_STACKED_PARAMETER = re.compile(
    r"(.*\.experts\.(?:(?:gate_up|gate|up|down)_proj|w(?:13|2)_weight))(?:_(\w+))?"
)
_SHARD = re.compile(r"(.*)\.shard_\d+")
_TABLE_SCALES = {"weight_scale", "weight_scale_2"}


@dataclass(frozen=True, slots=True)
class Module:
    """A module's tensors by suffix: `weight`, `weight_scale`, `bias`.

    Stacked experts are bare parameters, and join their suffixes to the name with an underscore.
    """

    name: str
    parts: dict[str, RawTensor]
    separator: str = "."

    def find(self, *suffixes: str) -> RawTensor | None:
        """The tensor that goes by one of these names, if any."""
        found = [self.parts[suffix] for suffix in suffixes if suffix in self.parts]
        if len(found) > 1:
            raise QmoeError(f"{found[0].name} and {found[1].name} are both present; expected only one")
        return found[0] if found else None

    def require(self, *suffixes: str) -> RawTensor:
        found = self.find(*suffixes)
        if found is None:
            present = ", ".join(f"{suffix} ({part})" for suffix, part in self.parts.items())
            raise QmoeError(f"{self.name}{self.separator}{suffixes[0]} is missing; the module has {present}")
        return found

    def matrix(self, suffix: str, *dtypes: torch.dtype) -> RawTensor:
        """A tensor that must have two axes and one of these dtypes."""
        return expect(self.require(suffix), dtypes, (None, None))


def expect(tensor: RawTensor, dtypes: Collection[torch.dtype], shape: tuple[int | None, ...]) -> RawTensor:
    """The tensor, once it is known to have one of the dtypes and the shape, in which None is any length."""
    found = tensor.shape
    if (
        tensor.dtype not in dtypes
        or len(found) != len(shape)
        or any(wanted not in (None, length) for wanted, length in zip(shape, found, strict=True))
    ):
        kinds = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        lengths = ", ".join("*" if length is None else str(length) for length in shape)
        raise QmoeError(f"{tensor.name}: expected {kinds} [{lengths}], found {tensor}")
    return tensor


def group_modules(tensors: Iterable[tuple[str, RawTensor]]) -> list[Module]:
    modules: dict[str, Module] = {}
    for name, tensor in tensors:
        if match := _STACKED_PARAMETER.fullmatch(name):
            module, separator, suffix = match[1], "_", match[2] or "weight"
        else:
            module, separator, suffix = name.rpartition(".")
        if module not in modules:
            modules[module] = Module(module, {}, separator)
        if other := modules[module].parts.get(suffix):
            raise QmoeError(f"{other.name} and {tensor.name} are both present; expected only one")
        modules[module].parts[suffix] = tensor
    return list(modules.values())


def with_shared_scales(modules: list[Module]) -> list[Module]:
    """A table that is stored as `shard_0`, `shard_1` and so on may keep one scale for all, beside them."""
    owners = {module.name: match[1] for module in modules if (match := _SHARD.fullmatch(module.name))}
    tables = set(owners.values())
    shared = {x.name: x.parts for x in modules if x.name in tables and x.parts.keys() <= _TABLE_SCALES}
    for module in modules:
        for suffix, scale in shared.get(owners.get(module.name, ""), {}).items():
            if (own := module.parts.setdefault(suffix, scale)) is not scale:
                raise QmoeError(f"{own.name} and {scale.name} are both present; expected only one")
    return [module for module in modules if module.name not in shared]
