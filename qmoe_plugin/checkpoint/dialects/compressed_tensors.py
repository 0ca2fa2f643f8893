"""compressed-tensors, as llm-compressor writes it."""

import re
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.schemes import (
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    WHOLE,
    Element,
    Shift,
    affine,
    fp8_block,
)
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.minifloat import minifloat_matrix
from qmoe_plugin.checkpoint.dialects.settings import BlockSize, GroupSize, compile_pattern, parse_settings
from qmoe_plugin.checkpoint.fields import Fields, PackedOutputs, PlainFields
from qmoe_plugin.checkpoint.matrix import Factor, StoredMatrix
from qmoe_plugin.checkpoint.modules import Module, expect
from qmoe_plugin.checkpoint.raw import RawTensor

_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "int-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)


class _Arguments(BaseModel):
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[BlockSize, BlockSize] | None = None
    dynamic: bool | Literal["local"] = False
    scale_dtype: str | None = None
    actorder: bool | str | None = None

    @property
    def group(self) -> int:
        return max(self.group_size or WHOLE, WHOLE)

    def float_scheme(self) -> Scheme | None:
        """The scheme of FP8 or FP4 weights or activations."""
        if self.num_bits == 4:
            return {NVFP4.block_k: NVFP4, MXFP4.block_k: MXFP4}.get(self.group)
        if self.num_bits != 8:
            return None
        if self.group == MXFP8.block_k and "uint8" in (self.scale_dtype or ""):
            return MXFP8
        if self.block_structure or self.group:
            return fp8_block(*(self.block_structure or (1, self.group)))
        return FP8_CHANNEL if self.dynamic or self.strategy in ("channel", "token") else FP8_TENSOR


class _Group(BaseModel):
    targets: list[str] = []
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    format: str | None = None


class _Settings(BaseModel):
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None


class _Rule:
    """One of `config_groups`: its schemes and the modules that it is meant for."""

    def __init__(self, name: str, group: _Group, weights: _Arguments) -> None:
        self.scheme, self.per_tensor = _weight_scheme(name, weights), weights.strategy == "tensor"
        self.shuffled = bool(weights.group) and str(weights.actorder).lower() in ("true", "group", "dynamic")
        inputs = group.input_activations
        # Activations that are integers or have a zero point have no kernel here, so they stay in float.
        has_kernel = inputs and inputs.type == "float" and inputs.symmetric
        self.input_scheme = inputs.float_scheme() if inputs and has_kernel else None
        self._names = set(group.targets)
        self._patterns = [compile_pattern(x[3:]) for x in group.targets if x.startswith("re:")]
        self._has_class = any(re.fullmatch(r"[A-Z]\w*", target) for target in group.targets)

    def distance(self, module: str) -> int:
        """A name beats a regex, which beats a class, which beats no match."""
        if module in self._names:
            return 0
        return 1 if any(pattern.match(module) for pattern in self._patterns) else 3 - self._has_class


class CompressedTensors(Dialect):
    name = "compressed-tensors"
    unused = ("weight_shape", "input_zero_point")

    def __init__(self, settings: Config, config: Config) -> None:
        parsed = parse_settings(_Settings, settings)
        groups = parsed.config_groups or {}
        sparsity = (parsed.sparsity_config or {}).get("format")
        for found in (parsed.format, sparsity, *(group.format for group in groups.values())):
            if found not in (None, *_FORMATS):
                raise QmoeError(f"the compressed-tensors format {found!r} is not supported")
        self._rules = [_Rule(name, group, group.weights) for name, group in groups.items() if group.weights]

    def quantized(self, module: Module) -> StoredMatrix:
        """Use the closest rule that fits the tensors: targets may spell a multimodal prefix otherwise."""
        errors, rules = [], sorted(self._rules, key=lambda rule: rule.distance(module.name))
        for rule in rules:
            try:
                matrix = _describe(module, rule)
            except QmoeError as error:
                errors.append(error)
                continue
            # Tensors that have lost their zero points fit a symmetric rule too.
            overruled = errors and rules[0].distance(module.name) < min(2, rule.distance(module.name))
            if overruled and rules[0].scheme == replace(rule.scheme, shift=Shift.ZERO_POINT):
                break
            return matrix
        raise errors[0] if errors else QmoeError(f"{module.name} is quantized, but `config_groups` is empty")


def _weight_scheme(name: str, weights: _Arguments) -> Scheme:
    if weights.type == "int" and (weights.group or weights.strategy in ("channel", "tensor")):
        return affine(
            weights.num_bits, weights.group, Shift.SYMMETRIC if weights.symmetric else Shift.ZERO_POINT
        )
    if weights.type == "float" and (scheme := weights.float_scheme()):
        return scheme
    raise QmoeError(
        f"`config_groups` {name!r}: {weights.num_bits}-bit {weights.type} weights with strategy "
        f"{weights.strategy!r} and group size {weights.group_size} are not supported"
    )


def _input_multiplier(divisor: Tensor) -> Tensor:
    """An expert that calibration never reached has a divisor of zero or infinity, and gets zero."""
    return divisor.reciprocal().masked_fill(divisor == 0, 0)


def _describe(module: Module, rule: _Rule) -> StoredMatrix:
    scheme = rule.scheme
    terms: dict[str, Any] = {"input_scheme": rule.input_scheme}
    if divisor := module.find("input_global_scale"):
        terms["input_scale"] = Factor(divisor, _input_multiplier)
    elif multiplier := module.find("input_scale"):
        terms["input_scale"] = Factor(multiplier)
    if scheme == NVFP4:
        terms["row_scale"] = Factor(module.require("weight_global_scale"), torch.reciprocal)
    if scheme.element is Element.UINT:
        return _integers(module, rule, terms)
    codes = module.require("weight" if scheme.element is Element.E4M3 else "weight_packed")
    zero = module.find("weight_zero_point")  # Early versions stored one for every scheme.
    scale = module.require("weight_scale")
    terms["fillers"] = (zero,) if zero and (zero.shape == scale.shape or not zero.layout.numel()) else ()
    return minifloat_matrix(module.name, scheme, codes, scale, **terms)


def _integers(module: Module, rule: _Rule, terms: dict[str, Any]) -> StoredMatrix:
    """Offset codes packed into words, or signed ones with a byte each."""
    scheme = rule.scheme
    codes: RawTensor | Fields
    if "weight_packed" in module.parts or "weight" not in module.parts:
        codes = module.matrix("weight_packed", torch.int32)
        size = expect(module.require("weight_shape"), (torch.int64, torch.int32), (2,))
        guess = codes.shape[0], codes.shape[1] * 32 // scheme.bits
        rows, width = size.read().tolist() if size.has_data else guess
    else:
        codes = module.matrix("weight", torch.int8)
        (rows, width), terms["signed"] = codes.shape, True
        codes = codes if scheme.bits == 8 else PlainFields(codes, scheme.bits)

    def as_grid(term: RawTensor) -> RawTensor:
        return term.for_rows(rows) if rule.per_tensor or term.shape == (rows,) else term

    scale, symmetric = as_grid(module.require("weight_scale")), scheme.shift is Shift.SYMMETRIC
    zero = module.find("weight_zero_point") if symmetric else module.require("weight_zero_point")
    if zero and symmetric and not zero.layout.numel():
        terms["fillers"] = (zero,)
    elif zero and (zero.dtype != torch.int32 or (as_grid(zero).shape == scale.shape and rows > 1)):
        terms |= {"zero": PlainFields(as_grid(zero), scheme.bits), "signed_zero": True}
    elif zero and not symmetric:  # Versions that pack them store none for symmetric weights.
        terms["zero"] = PackedOutputs(module.matrix("weight_zero_point", torch.int32).T, scheme.bits)
    groups = module.require("weight_g_idx") if rule.shuffled else module.find("weight_g_idx")
    return StoredMatrix(module.name, (rows, width), scheme, codes, scale, groups=groups, **terms)
