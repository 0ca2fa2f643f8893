"""NVIDIA's ModelOpt."""

import re

import torch
from pydantic import BaseModel

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.schemes import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, MXFP8, NVFP4, fp8_block
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.minifloat import minifloat_matrix, unblocked_fp8
from qmoe_plugin.checkpoint.dialects.settings import GroupSize, parse_settings, refuse_unsupported
from qmoe_plugin.checkpoint.matrix import E8M0_DTYPES, Factor, StoredMatrix
from qmoe_plugin.checkpoint.modules import Module
from qmoe_plugin.checkpoint.raw import RawTensor

_ALGORITHMS: dict[str, tuple[Scheme, Scheme | None]] = {
    "FP8": (FP8_TENSOR, FP8_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": (FP8_CHANNEL, FP8_CHANNEL),
    "FP8_PB_WO": (FP8_BLOCK, None),
    "NVFP4": (NVFP4, NVFP4),
    "W4A16_NVFP4": (NVFP4, None),
    "MXFP8": (MXFP8, MXFP8),
}
"""The schemes of the weights and of the activations."""


class _Layer(BaseModel):
    quant_algo: str | None = None
    group_size: GroupSize | None = None
    weight_scale_encoding: object = None


class _Settings(_Layer):
    quantized_layers: dict[str, _Layer] | None = None


class ModelOpt(Dialect):
    name = "modelopt"

    def __init__(self, settings: Config, config: Config) -> None:
        parsed = parse_settings(_Settings, settings.get("quantization", settings))
        layers = parsed.quantized_layers or {}
        self._default = _schemes(parsed)
        self._layers = {_without_prefix(name): _schemes(layer) for name, layer in layers.items()}

    def quantized(self, module: Module) -> StoredMatrix:
        codes = module.matrix("weight", torch.float8_e4m3fn, torch.uint8)
        scale = module.require("weight_scale")
        declared, input_scheme = self._declared(module.name)
        input_scale, scheme = module.find("input_scale"), _stored_scheme(codes, scale, declared)
        if len(scale.shape) == 4:
            scale = scale.view(lambda layout: layout.squeeze(1, 3))
        if declared != scheme:
            input_scheme = scheme if input_scale and scheme in (FP8_TENSOR, NVFP4) else None
        return minifloat_matrix(
            module.name,
            scheme,
            codes,
            scale,
            row_scale=Factor(module.require("weight_scale_2")) if scheme == NVFP4 else None,
            input_scheme=input_scheme,
            input_scale=input_scale and Factor(input_scale),
        )

    def _declared(self, module: str) -> tuple[Scheme | None, Scheme | None]:
        """The entry for the module or the nearest one above it, as a key may name all experts."""
        name = _without_prefix(module)
        while name and name not in self._layers:
            name = name.rpartition(".")[0]
        return self._layers.get(name, self._default)


def _without_prefix(name: str) -> str:
    return re.sub(r"^(model\.|language_model\.)+", "", name)


def _schemes(layer: _Layer) -> tuple[Scheme | None, Scheme | None]:
    refuse_unsupported(dict(layer))
    algorithm = " ".join((layer.quant_algo or "").upper().split())
    if algorithm not in ("", "MIXED_PRECISION", *_ALGORITHMS):
        cause = ", as it scales inputs by `pre_quant_scale`" if re.search("AWQ|SVD|_SQ", algorithm) else ""
        raise QmoeError(
            f"ModelOpt's {algorithm} is not supported{cause}; qmoe reads {', '.join(_ALGORITHMS)}"
        )
    if algorithm == "FP8_PB_WO" and (size := max(layer.group_size or 0, 0)):
        return fp8_block(size, size), None
    return _ALGORITHMS.get(algorithm, (None, None))


def _stored_scheme(codes: RawTensor, scale: RawTensor, declared: Scheme | None) -> Scheme:
    if codes.dtype == torch.uint8:
        return NVFP4
    if scale.dtype in E8M0_DTYPES:
        return MXFP8
    if len(scale.shape) < 2 or scale.shape == (codes.shape[0], 1):
        return unblocked_fp8(scale)
    return declared if declared and declared.block_n > 1 else FP8_BLOCK
