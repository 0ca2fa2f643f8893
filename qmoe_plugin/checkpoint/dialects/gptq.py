"""GPTQ, as GPTQModel and AutoGPTQ write it."""

import torch
from pydantic import AliasChoices, BaseModel, Field

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.schemes import WHOLE, Shift, affine
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.config import Config, text_config
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.settings import GroupSize, by_module, layout_name, parse_settings
from qmoe_plugin.checkpoint.fields import PackedOutputs
from qmoe_plugin.checkpoint.matrix import StoredMatrix
from qmoe_plugin.checkpoint.modules import Module
from qmoe_plugin.checkpoint.rearranged import transposed
from qmoe_plugin.checkpoint.roles import Role, is_head, role_of
from qmoe_plugin.checkpoint.stored import StoredWeight


class _Settings(BaseModel):
    bits: int = Field(validation_alias=AliasChoices("bits", "wbits", "w_bit"))
    group_size: GroupSize = Field(-1, validation_alias=AliasChoices("group_size", "q_group_size"))
    sym: bool = True
    desc_act: bool | None = False
    static_groups: bool | None = False


def _interpret(settings: Config, dense: bool) -> tuple[Scheme, bool]:
    """The scheme, and whether only `g_idx` can say which group an input is in."""
    parsed = parse_settings(_Settings, settings)
    if parsed.bits in (5, 6, 7) and not dense:
        raise QmoeError(f"planar GPTQ ({parsed.bits} bits) is not supported")
    shift = Shift.SYMMETRIC if parsed.sym else Shift.ZERO_POINT
    scheme = affine(parsed.bits, max(parsed.group_size, WHOLE), shift)
    return scheme, bool(parsed.desc_act and scheme.block_k and not parsed.static_groups)


class Gptq(Dialect):
    name = "gptq"
    dense = False
    """Whether codes of 5 and 6 bits are a bit stream, as those of other widths are."""

    def __init__(self, settings: Config, config: Config) -> None:
        layout = "marlin" if settings.get("is_marlin_format") else layout_name(settings, "gptq")
        if layout == "gptq_p":
            raise QmoeError("planar GPTQ (format gptq_p) is not supported")
        if layout not in ("gptq", "gptq_v2"):
            raise QmoeError(f"the GPTQ format {layout!r} is not supported; qmoe reads gptq and gptq_v2")
        self._meaning = by_module(settings, lambda merged: _interpret(merged, self.dense))
        self._stores_one_less = layout == "gptq"
        self._vocabulary = text_config(config).get("vocab_size")

    def restore(self, modules: list[Module]) -> tuple[list[Module], dict[str, StoredWeight]]:
        """GPTQModel packs an embedding as a linear layer whose inputs are the vocabulary."""
        weights: dict[str, StoredWeight] = {}
        for module in modules:
            is_table = "qweight" in module.parts and role_of(module.name) is Role.EMBEDDING
            if is_table and not is_head(module.name) and self.quantized(module).shape[1] == self._vocabulary:
                weights[module.name] = transposed(module.name, self.describe_expert(module))
        return [module for module in modules if module.name not in weights], weights

    def quantized(self, module: Module) -> StoredMatrix:
        scheme, shuffled = self._meaning(module.name)
        codes = module.matrix("qweight", torch.int32).T
        groups = module.require("g_idx") if shuffled else module.find("g_idx")
        zero, empty = module.require("qzeros"), []
        if groups and not shuffled and not groups.layout.numel():
            empty, groups = [groups], None
        if scheme.shift is Shift.SYMMETRIC and not zero.layout.numel():
            empty.append(zero)
        width = groups.layout.numel() if groups else codes.shape[1] * 32 // scheme.bits
        return StoredMatrix(
            module.name,
            (codes.shape[0], width),
            scheme,
            codes,
            scale=module.matrix("scales", *FLOAT_DTYPES).T,
            zero=None if zero in empty else PackedOutputs(zero, scheme.bits, one_less=self._stores_one_less),
            groups=groups,
            fillers=tuple(empty),
        )
