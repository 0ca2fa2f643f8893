"""AWQ's GEMM layout, as AutoAWQ, GPTQModel, AutoRound and Quark write it."""

import torch
from pydantic import AliasChoices, BaseModel, Field

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.schemes import WHOLE, Shift, affine
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.settings import GroupSize, by_module, layout_name, parse_settings
from qmoe_plugin.checkpoint.fields import AWQ_ORDER, PackedOutputs
from qmoe_plugin.checkpoint.matrix import StoredMatrix
from qmoe_plugin.checkpoint.modules import Module
from qmoe_plugin.checkpoint.stored import StoredWeight

_BITS = 4


class _Settings(BaseModel):
    bits: int = Field(_BITS, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(validation_alias=AliasChoices("group_size", "q_group_size"))


def _scheme(settings: Config) -> Scheme:
    parsed = parse_settings(_Settings, settings)
    layout = "llm-awq" if settings.get("backend") == "llm-awq" else layout_name(settings, "gemm")
    if layout != "gemm" or parsed.bits != _BITS:
        raise QmoeError(f"{parsed.bits}-bit {layout!r} AWQ is not supported; qmoe reads 4-bit gemm")
    return affine(_BITS, max(parsed.group_size, WHOLE), Shift.ZERO_POINT)


class Awq(Dialect):
    name = "awq"

    def __init__(self, settings: Config, config: Config) -> None:
        self._scheme = by_module(settings, _scheme)
        # Only Quark names a `pack_method`. Without zero points its codes are signed, unlike everyone else's.
        self._signed = "pack_method" in settings and settings.get("zero_point") is False
        self._order = None if settings.get("pack_method") == "order" else AWQ_ORDER

    def restore(self, modules: list[Module]) -> tuple[list[Module], dict[str, StoredWeight]]:
        """Quark names even a float head's weight `qweight`."""
        for module in modules:
            if (
                module.parts.keys() - {"bias"} == {"qweight"}
                and module.parts["qweight"].dtype in FLOAT_DTYPES
            ):
                module.parts["weight"] = module.parts.pop("qweight")
        return modules, {}

    def holds_matrix(self, module: Module) -> bool:
        if module.name.endswith(".act") and (scales := module.find("scales")):
            raise QmoeError(f"{scales.name}: AWQ's scaled activations are not supported")
        return super().holds_matrix(module)

    def quantized(self, module: Module) -> StoredMatrix:
        codes = module.matrix("qweight", torch.int32)
        return StoredMatrix(
            module.name,
            (codes.shape[1] * len(AWQ_ORDER), codes.shape[0]),
            self._scheme(module.name),
            PackedOutputs(codes, _BITS, self._order),
            scale=module.matrix("scales", *FLOAT_DTYPES).T,
            zero=PackedOutputs(module.require("qzeros"), _BITS, self._order),
            signed=self._signed,
            signed_zero=self._signed,
        )
