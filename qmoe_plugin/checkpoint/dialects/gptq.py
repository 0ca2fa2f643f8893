"""GPTQ, as GPTQModel and AutoGPTQ write it."""

import torch
from pydantic import AliasChoices, BaseModel, Field

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.schemes import WHOLE, Shift, affine
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.dialects.base import Dialect, compile_pattern, parse_settings
from qmoe_plugin.checkpoint.fields import PackedOutputs
from qmoe_plugin.checkpoint.matrix import StoredMatrix
from qmoe_plugin.checkpoint.modules import Module


class _Settings(BaseModel):
    bits: int = Field(validation_alias=AliasChoices("bits", "wbits"))
    group_size: int = -1
    sym: bool = True
    format: str = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    is_marlin_format: bool = False
    rotation: str | None = None
    dynamic: dict[str, Config | None] | None = None

    def scheme(self) -> Scheme:
        if self.format == "gptq_p" or self.bits in (5, 6, 7):
            raise QmoeError(f"planar GPTQ ({self.bits} bits, format {self.format}) is not supported")
        if self.is_marlin_format or self.format not in ("gptq", "gptq_v2"):
            found = "marlin" if self.is_marlin_format else self.format
            raise QmoeError(f"the GPTQ format {found!r} is not supported; qmoe reads gptq and gptq_v2")
        if self.rotation:
            raise QmoeError(f"`rotation: {self.rotation}` declares rotations, which are not supported")
        return affine(
            self.bits, max(self.group_size, WHOLE), Shift.SYMMETRIC if self.sym else Shift.ZERO_POINT
        )


class Gptq(Dialect):
    name = "gptq"

    def __init__(self, settings: Config, config: Config) -> None:
        parsed = parse_settings(_Settings, settings)
        self._scheme, self._stores_one_less = parsed.scheme(), parsed.format == "gptq"
        self._overrides = [
            (compile_pattern(key.removeprefix("+:")), parse_settings(_Settings, settings | changes).scheme())
            for key, changes in (parsed.dynamic or {}).items()
            if changes is not None and not key.startswith("-:")
        ]

    def quantized(self, module: Module) -> StoredMatrix:
        scheme = next((found for key, found in self._overrides if key.match(module.name)), self._scheme)
        codes, groups = module.matrix("qweight", torch.int32).T, module.find("g_idx")
        width = groups.layout.numel() if groups else codes.shape[1] * 32 // scheme.bits
        return StoredMatrix(
            module.name,
            (codes.shape[0], width),
            scheme,
            codes,
            scale=module.matrix("scales", *FLOAT_DTYPES).T,
            zero=PackedOutputs(module.require("qzeros"), scheme.bits, one_less=self._stores_one_less),
            groups=groups,
        )
