"""`quant_method: fp8`, `mxfp8` and `w4afp8`, as DeepSeek, Qwen, transformers and others write them."""

import re
from typing import Literal

import torch
from pydantic import BaseModel

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.schemes import FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, NVFP4, Shift, affine, fp8_block
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.minifloat import FP4_DTYPES, minifloat_matrix, unblocked_fp8
from qmoe_plugin.checkpoint.dialects.settings import BlockSize, by_module, parse_settings
from qmoe_plugin.checkpoint.families import PROJECTION_OF
from qmoe_plugin.checkpoint.matrix import E8M0_DTYPES, Factor, StoredMatrix
from qmoe_plugin.checkpoint.modules import Module, expect
from qmoe_plugin.checkpoint.raw import RawTensor
from qmoe_plugin.checkpoint.stored import StoredWeight
from qmoe_plugin.checkpoint.unused import cache_scale_name


class _Settings(BaseModel):
    activation_scheme: Literal["static", "dynamic", "none"] | None = "dynamic"
    weight_block_size: tuple[BlockSize, BlockSize] | None = None
    scale_fmt: Literal["float", "float32", "fp32", "ue8m0", "e8m0"] | None = None
    weight_scale_semantics: Literal["inverse"] | None = None


_OTHER_CODES = re.compile(r"e5m2|fnuz|e8m0|\bu?int\d", re.IGNORECASE)

_INT4 = affine(4, 128, Shift.SYMMETRIC)
"""The scheme of `w4afp8`'s experts, whose codes are signed."""
_NUMBERED_INPUT = re.compile(r"(?<=\d\.)(w[123])$")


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

    def rename(self, name: str) -> str:
        return cache_scale_name(name)

    def restore(self, modules: list[Module]) -> tuple[list[Module], dict[str, StoredWeight]]:
        """`w4afp8` keeps an expert's input scales under `w1`, `w3` and `w2`, whatever its weights' names."""
        by_name = {module.name: module for module in modules}
        for module in (module for module in modules if module.parts.keys() == {"input_scale"}):
            name = _NUMBERED_INPUT.sub(lambda match: PROJECTION_OF[match[1]], module.name)
            if (owner := by_name.get(name)) and "input_scale" not in owner.parts:
                by_name[name] = Module(name, owner.parts | by_name.pop(module.name).parts)
        return list(by_name.values()), {}

    def quantized(self, module: Module) -> StoredMatrix:
        codes = module.matrix("weight", torch.float8_e4m3fn, *FP4_DTYPES)
        block = self._block(module.name)
        # Despite its name, everyone else's `weight_scale_inv` multiplies.
        names = ("weight_scale_inv", "weight_scale") if block else ("weight_scale", "weight_scale_inv")
        scale = module.require(*names, "scale_inv", "scale", "qscale_weight")
        if self._divides:
            expect(module.require("weight_scale_inv"), FLOAT_DTYPES, scale.shape)
        input_scale = module.find("input_scale", "activation_scale", "qscale_act")
        if codes.dtype in FP4_DTYPES and scale.dtype in FLOAT_DTYPES and (int4 := self._int4(codes, scale)):
            return StoredMatrix(
                module.name,
                (codes.shape[0], 2 * codes.shape[1]),
                int4,
                codes,
                scale,
                signed=True,
                input_scheme=None if self._activations == "none" else FP8_TENSOR,
                input_scale=Factor(input_scale) if input_scale else None,
            )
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

    def _int4(self, codes: RawTensor, scale: RawTensor) -> Scheme | None:
        """Some `w4afp8` files are labelled `fp8`. No FP4 format has groups of their size."""
        return _INT4 if scale.shape == _INT4.grid(codes.shape[0], 2 * codes.shape[1]) else None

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


class _W4Settings(BaseModel):
    group_size: BlockSize = _INT4.block_k


class W4aFp8(Fp8):
    name = "w4afp8"

    def __init__(self, settings: Config, config: Config) -> None:
        super().__init__(
            settings | {"weight_block_size": settings.get("weight_block_size") or (128, 128)}, config
        )
        self._experts = affine(4, parse_settings(_W4Settings, settings).group_size, Shift.SYMMETRIC)

    def _int4(self, codes: RawTensor, scale: RawTensor) -> Scheme:
        return self._experts
