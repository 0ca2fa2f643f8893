"""AMD's Quark: FP8, MXFP4, MXFP8, NVFP4 and integers, in its `real_quantized` export."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, BeforeValidator

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.schemes import FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, NVFP4, WHOLE, Shift, affine, fp8_block
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.minifloat import minifloat_matrix
from qmoe_plugin.checkpoint.dialects.settings import BlockSize, GroupSize, parse_settings
from qmoe_plugin.checkpoint.fields import AWQ_ORDER, Fields, PackedInputs, PackedOutputs, PlainFields
from qmoe_plugin.checkpoint.matrix import Factor, StoredMatrix
from qmoe_plugin.checkpoint.modules import Module
from qmoe_plugin.checkpoint.raw import RawTensor
from qmoe_plugin.checkpoint.unused import cache_scale_name

_INTEGER_BITS = {"int2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8}
_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")


class _Stage(BaseModel):
    dtype: str
    qscheme: str | None = None
    group_size: GroupSize | None = None
    block_size: tuple[BlockSize, BlockSize] | None = None
    ch_axis: int | None = None
    symmetric: bool | None = None
    is_dynamic: bool = False
    is_scale_quant: bool = False
    scale_format: str | None = None
    zero_point_type: str | None = None

    @property
    def is_grouped(self) -> bool:
        return self.qscheme == "per_group"


_Stages = Annotated[
    list[_Stage], BeforeValidator(lambda x: [] if x is None else x if isinstance(x, list) else [x])
]
"""A second stage quantizes the first one's scales, or its codes."""


class _Layer(BaseModel):
    weight: _Stages = []
    input_tensors: _Stages = []
    bias: _Stages = []


class _Export(BaseModel):
    weight_format: str = "real_quantized"
    pack_method: Literal["reorder", "order"] = "reorder"


class _Settings(BaseModel):
    global_quant_config: _Layer | None = None
    layer_type_quant_config: dict[str, _Layer] | None = None
    layer_quant_config: dict[str, _Layer] | None = None
    export: _Export = _Export()
    algo_config: list[Config] | Config | None = None


def _float_scheme(stages: list[_Stage]) -> Scheme | None:
    """The scheme of FP8 or FP4 weights or activations."""
    dtypes = [stage.dtype for stage in stages]
    if dtypes == ["fp4", "fp8_e4m3"] and stages[1].is_scale_quant and stages[0].group_size == NVFP4.block_k:
        return NVFP4
    if dtypes not in (["fp4"], ["fp8_e4m3"]):
        return None
    (stage,) = stages
    if stage.scale_format == "e8m0" and stage.is_grouped and stage.group_size == MXFP4.block_k:
        return MXFP4 if stage.dtype == "fp4" else MXFP8
    if stage.dtype == "fp4":
        return None
    if stage.is_grouped:
        return fp8_block(1, max(stage.group_size or WHOLE, WHOLE))
    if stage.qscheme == "per_block" and stage.block_size:
        return fp8_block(*stage.block_size)
    return FP8_CHANNEL if stage.is_dynamic or stage.qscheme == "per_channel" else FP8_TENSOR


def _integer_scheme(stages: list[_Stage]) -> Scheme | None:
    """Integers, alone or as the second stage after FP8 with one scale."""
    *before, stage = stages
    if [(x.dtype, x.qscheme) for x in before] not in ([], [("fp8_e4m3", "per_tensor")]):
        return None
    if stage.dtype not in _INTEGER_BITS or stage.zero_point_type == "float32" or stage.is_scale_quant:
        return None
    group = max(stage.group_size or WHOLE, WHOLE) if stage.is_grouped else WHOLE
    symmetric = stage.symmetric and stage.dtype.startswith("int")
    return affine(_INTEGER_BITS[stage.dtype], group, Shift.SYMMETRIC if symmetric else Shift.ZERO_POINT)


def _weight_scheme(layer: _Layer) -> Scheme | None:
    if layer.bias:
        raise QmoeError("Quark's quantized biases are not supported")
    if not layer.weight:
        return None
    scheme = _float_scheme(layer.weight) or _integer_scheme(layer.weight)
    axes = {"per_channel": (None, 0), "per_group": (None, 1, -1)}
    if scheme and all(x.ch_axis in axes.get(x.qscheme or "", (x.ch_axis,)) for x in layer.weight):
        return scheme
    found = " then ".join(f"{x.dtype!r} ({x.qscheme!r}, axis {x.ch_axis})" for x in layer.weight)
    raise QmoeError(
        f"Quark's weights in {found} are not supported; qmoe reads fp8_e4m3, MXFP4, NVFP4 and "
        f"{', '.join(_INTEGER_BITS)} with whole zero points"
    )


class Quark(Dialect):
    name = "quark"
    unused = ("input_zero_point", "output_scale", "output_zero_point")

    def __init__(self, settings: Config, config: Config) -> None:
        parsed = parse_settings(_Settings, settings)
        if parsed.export.weight_format != "real_quantized":
            raise QmoeError(
                f"Quark's `weight_format` {parsed.export.weight_format!r} is not supported; "
                "export the model as real_quantized"
            )
        algorithms = parsed.algo_config or []
        for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
            if any(map(algorithm.get, _ONLINE_ROTATIONS)):
                raise QmoeError("`algo_config` declares rotations at run time, which are not supported")
        self._order = AWQ_ORDER if parsed.export.pack_method == "reorder" else None
        usual = (parsed.layer_type_quant_config or {}).get("Linear", parsed.global_quant_config)
        layers = [*(parsed.layer_quant_config or {}).items(), ("*", usual or _Layer())]
        self._layers = [(pattern, layer, _weight_scheme(layer)) for pattern, layer in layers]

    def rename(self, name: str) -> str:
        return cache_scale_name(name)

    def quantized(self, module: Module) -> StoredMatrix:
        _, layer, scheme = next(entry for entry in self._layers if fnmatchcase(module.name, entry[0]))
        if scheme is None:
            raise QmoeError(f"{module.name} is quantized, but the config gives it no `weight` settings")
        # Activations without a scheme here, such as integers and FP6, stay in float.
        terms: dict[str, Any] = {"input_scheme": _float_scheme(layer.input_tensors)}
        if multiplier := module.find("input_scale", "input_scale_2"):
            terms["input_scale"] = Factor(multiplier)
        if scheme.shift is not Shift.NONE:
            return self._integers(module, scheme, layer.weight, terms)
        if scheme == NVFP4:
            terms["row_scale"] = Factor(module.require("weight_scale_2"))
        codes, scale = module.require("weight"), module.require("weight_scale")
        return minifloat_matrix(module.name, scheme, codes, scale, **terms)

    def _integers(
        self, module: Module, scheme: Scheme, stages: list[_Stage], terms: dict[str, Any]
    ) -> StoredMatrix:
        """With groups every tensor is transposed. Four bits are packed along the stored last axis."""
        stage, second = stages[-1], "_2" if len(stages) > 1 else ""
        if second:
            terms["row_scale"] = Factor(module.require("weight_scale"))
        scale, zero = module.require(f"weight_scale{second}"), module.require(f"weight_zero_point{second}")
        codes: RawTensor | Fields
        if scheme.bits == 4:
            words = module.matrix("weight", torch.int32)
            codes = (PackedOutputs if stage.is_grouped else PackedInputs)(words, 4, self._order)
            height, length = words.shape[0], words.shape[1] * 8
            rows, width = (length, height) if stage.is_grouped else (height, length)
        else:
            stored = module.matrix("weight", torch.int8, torch.uint8, torch.int32)
            stored = stored.T if stage.is_grouped else stored
            rows, width = stored.shape
            codes = stored if stored.dtype.itemsize * 8 == scheme.bits else PlainFields(stored, scheme.bits)

        def as_grid(term: RawTensor) -> RawTensor:
            return term.T if stage.is_grouped and len(term.shape) == 2 else term.for_rows(rows)

        zeros: Fields = PlainFields(as_grid(zero), scheme.bits)
        if scheme.bits == 4 and stage.qscheme != "per_tensor":
            zeros = PackedOutputs(zero.view(torch.atleast_2d), 4, self._order)
        terms["signed"] = terms["signed_zero"] = stage.dtype.startswith("int")
        return StoredMatrix(module.name, (rows, width), scheme, codes, as_grid(scale), zeros, **terms)
