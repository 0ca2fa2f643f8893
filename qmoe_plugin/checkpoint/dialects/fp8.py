"""`quant_method: fp8` and `mxfp8`, as DeepSeek, Qwen and transformers write them."""

from typing import Literal

import torch
from pydantic import BaseModel, PositiveInt

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.schemes import FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, NVFP4, fp8_block
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.dialects.base import Dialect, parse_settings
from qmoe_plugin.checkpoint.dialects.minifloat import (
    FP4_DTYPES,
    minifloat_matrix,
    optional_factor,
    unblocked_fp8,
)
from qmoe_plugin.checkpoint.matrix import E8M0_DTYPES, StoredMatrix
from qmoe_plugin.checkpoint.modules import Module
from qmoe_plugin.checkpoint.raw import RawTensor


class _Settings(BaseModel):
    activation_scheme: Literal["static", "dynamic", "none"] | None = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


class Fp8(Dialect):
    name = "fp8"

    def __init__(self, settings: Config, config: Config) -> None:
        parsed = parse_settings(_Settings, settings)
        self._activations = parsed.activation_scheme
        self._block = fp8_block(*parsed.weight_block_size) if parsed.weight_block_size else None

    def quantized(self, module: Module) -> StoredMatrix:
        codes = module.matrix("weight", torch.float8_e4m3fn, *FP4_DTYPES)
        # Despite its name, `weight_scale_inv` multiplies.
        names = ("weight_scale_inv", "weight_scale") if self._block else ("weight_scale", "weight_scale_inv")
        scale = module.require(*names, "scale_inv", "scale", "qscale_weight")
        input_scale = module.find("input_scale", "activation_scale", "qscale_act")
        scheme = self._scheme(codes, scale)
        return minifloat_matrix(
            module.name,
            scheme,
            codes,
            scale,
            row_scale=optional_factor(module.require("weight_scale_2") if scheme == NVFP4 else None),
            input_scheme=self._input_scheme(scheme, input_scale is not None),
            input_scale=optional_factor(input_scale),
        )

    def _scheme(self, codes: RawTensor, scale: RawTensor) -> Scheme:
        if codes.dtype in FP4_DTYPES:
            return NVFP4 if scale.dtype == torch.float8_e4m3fn else MXFP4
        if scale.dtype in E8M0_DTYPES and (not self._block or scale.shape == MXFP8.grid(*codes.shape)):
            return MXFP8
        if self._block and len(scale.shape) == 2:
            return self._block
        if scale.layout.squeeze().ndim > 1:
            raise QmoeError(
                f"{scale.name} ({scale}) scales blocks, but the config has no `weight_block_size`"
            )
        return unblocked_fp8(scale)

    def _input_scheme(self, scheme: Scheme, has_input_scale: bool) -> Scheme | None:
        if self._activations == "none" or scheme == MXFP4:
            return None
        if scheme in (NVFP4, MXFP8):
            return scheme
        if self._activations == "static" or has_input_scale:
            return FP8_TENSOR
        return fp8_block(1, scheme.block_k) if scheme.block_k else FP8_CHANNEL


class Mxfp8(Fp8):
    name = "mxfp8"

    def __init__(self, settings: Config, config: Config) -> None:
        super().__init__(settings, config)
        self._block = self._block or MXFP8
