"""`quant_method: fp8` and `mxfp8`, as DeepSeek, Qwen, transformers and GPTQModel write them."""

import re
from typing import Literal

import torch
from pydantic import BaseModel

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.schemes import FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, NVFP4, fp8_block
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.minifloat import FP4_DTYPES, minifloat_matrix, unblocked_fp8
from qmoe_plugin.checkpoint.dialects.settings import BlockSize, by_module, parse_settings
from qmoe_plugin.checkpoint.matrix import E8M0_DTYPES, Factor, StoredMatrix
from qmoe_plugin.checkpoint.modules import Module, expect
from qmoe_plugin.checkpoint.raw import RawTensor


class _Settings(BaseModel):
    activation_scheme: Literal["static", "dynamic", "none"] | None = "dynamic"
    weight_block_size: tuple[BlockSize, BlockSize] | None = None
    scale_fmt: Literal["float", "float32", "fp32", "ue8m0", "e8m0"] | None = None
    weight_scale_semantics: Literal["inverse"] | None = None


_OTHER_CODES = re.compile(r"e5m2|fnuz|e8m0|\bu?int\d", re.IGNORECASE)


def _block(settings: Config) -> Scheme | None:
    size = parse_settings(_Settings, settings).weight_block_size
    return fp8_block(*size) if size else None


class Fp8(Dialect):
    name = "fp8"

    def __init__(self, settings: Config, config: Config) -> None:
        for key in ("fmt", "format", "expert_dtype", "store_dtype"):
            if _OTHER_CODES.search(code := str(settings.get(key))):
                raise QmoeError(f"`{key}` {code!r} is not supported; {self.name} holds E4M3 or E2M1 codes")
        # GPTQModel's scales divide, whether or not it says so, and it quantizes only weights.
        self._divides = "weight_scale_semantics" in settings or "weight_scale_method" in settings
        if self._divides:
            settings = {"activation_scheme": "none"} | settings
        self._activations = parse_settings(_Settings, settings).activation_scheme
        self._block = by_module(settings if self._divides else settings | {"dynamic": None}, _block)

    def quantized(self, module: Module) -> StoredMatrix:
        codes = module.matrix("weight", torch.float8_e4m3fn, *FP4_DTYPES)
        block = self._block(module.name)
        # Despite its name, everyone else's `weight_scale_inv` multiplies.
        names = ("weight_scale_inv", "weight_scale") if block else ("weight_scale", "weight_scale_inv")
        scale = module.require(*names, "scale_inv", "scale", "qscale_weight")
        if self._divides:
            expect(module.require("weight_scale_inv"), FLOAT_DTYPES, scale.shape)
        input_scale = module.find("input_scale", "activation_scale", "qscale_act")
        scheme = self._scheme(codes, scale, block)
        return minifloat_matrix(
            module.name,
            scheme,
            codes,
            scale,
            self._divides,
            row_scale=Factor(module.require("weight_scale_2")) if scheme == NVFP4 else None,
            input_scheme=self._input_scheme(scheme, input_scale is not None),
            input_scale=input_scale and Factor(input_scale),
        )

    def _scheme(self, codes: RawTensor, scale: RawTensor, block: Scheme | None) -> Scheme:
        if codes.dtype in FP4_DTYPES:
            return NVFP4 if scale.dtype == torch.float8_e4m3fn else MXFP4
        if scale.dtype in E8M0_DTYPES and (not block or scale.shape == MXFP8.grid(*codes.shape)):
            return MXFP8
        if block and len(scale.shape) == 2:
            return block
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
        block = _block(settings) or MXFP8
        self._block = lambda module: block
