"""compressed-tensors, with the tensor names and config that llm-compressor writes."""

import re
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels import QuantizedTensor, Scheme
from qmoe_kernels.codes import pack_bits
from qmoe_kernels.schemes import FP8_TENSOR, NVFP4, Element, ScaleCode, Shift
from qmoe_plugin.checkpoint.config import Config, quantization_settings
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.stored import StoredWeight
from qmoe_plugin.checkpoint.writers.base import Writer, static_input_scale, tensor_scale

_VERSION = "0.20.1"
"""The release of compressed-tensors whose layout this is."""

_SCALE_DTYPES = {ScaleCode.E4M3: torch.float8_e4m3fn, ScaleCode.E8M0: torch.uint8}
_Schemes = tuple[Scheme, Scheme | None]


class CompressedTensorsWriter(Writer):
    name = "compressed-tensors"
    has_mixed_experts = has_pruning = True
    integer_shift = Shift.ZERO_POINT

    def scheme_refusal(self, weight: StoredWeight) -> str | None:
        scheme = weight.scheme
        if scheme.shift is Shift.OFFSET:
            return f"it has no float offsets; use {scheme}-zp or {scheme}-sym"
        return None

    def module_refusal(self, weight: StoredWeight) -> str | None:
        if weight.scheme.block_n == 1 and weight.shape[1] % (weight.scheme.block_k or 1):
            return f"its {weight.shape[1]} inputs are not whole groups"
        return None

    def encode(self, weight: QuantizedTensor) -> dict[str, Tensor]:
        scheme = weight.scheme
        if scheme.element is Element.UINT:
            tensors = {"weight_packed": _words(weight.codes), "weight_shape": torch.tensor(weight.shape)}
        elif scheme.element is Element.E2M1:
            tensors = {"weight_packed": weight.codes}
        else:
            tensors = {"weight": weight.codes.view(torch.float8_e4m3fn)}
        if weight.zero is not None:
            tensors["weight_zero_point"] = _words(pack_bits(weight.zero.T, scheme.bits)).T
        if scheme == NVFP4:
            tensors["weight_global_scale"] = tensor_scale(weight).reciprocal()
        if (input_scale := static_input_scale(weight)) is not None:
            if weight.input_scheme == NVFP4:
                tensors["input_global_scale"] = input_scale.reciprocal()
            else:
                tensors["input_scale"] = self._narrowed(input_scale)
        return tensors | {"weight_scale": self._scale(weight)}

    def _scale(self, weight: QuantizedTensor) -> Tensor:
        if weight.scale is None:
            by_row = weight.row_scale if weight.scheme.block_n else None
            return self._narrowed(tensor_scale(weight) if by_row is None else by_row[:, None])
        coded = _SCALE_DTYPES.get(weight.scheme.scale_code)
        return weight.scale.view(coded) if coded else self._narrowed(weight.scale)

    def _narrowed(self, scale: Tensor) -> Tensor:
        """In the model's dtype, as is usual, if that loses nothing."""
        narrow = scale.to(self.dtype)
        return narrow if (narrow == scale).all() else scale

    def settings(self) -> Config:
        groups = [_group(schemes, targets) for schemes, targets in self._targets().items()]
        formats = {group["format"] for group in groups} or {"dense"}
        source = quantization_settings(self.contents.config)
        settings = {
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "global_compression_ratio": None,
            "ignore": self.float_layers(),
            "kv_cache_scheme": source.get("kv_cache_scheme"),
            "moe_sparsity_config": source.get("moe_sparsity_config"),
            "quant_method": self.name,
            "quantization_status": "compressed",
            "sparsity_config": {},
            "transform_config": {},
            "version": _VERSION,
        }
        return {"quantization_config": settings}

    def _targets(self) -> dict[_Schemes, list[str]]:
        """The commonest schemes go to the class `Linear`, and the others to modules by name."""
        targets: dict[_Schemes, list[str]] = defaultdict(list)
        for name, weight in self.contents.weights.items():
            targets[weight.scheme, weight.input_scheme].append(name)
        for projection in self.contents.projections():
            each = [(weight.scheme, weight.input_scheme) for weight in projection.weights]
            if len(set(each)) == 1:
                pattern = re.escape(self.expert_name(projection, "NUMBER")).replace("NUMBER", r"\d+")
                targets[each[0]].append(f"re:{pattern}$")
            else:
                for number, schemes in enumerate(each):
                    targets[schemes].append(self.expert_name(projection, number))
        ranked = sorted((key for key in targets if not key[0].is_float), key=lambda key: -len(targets[key]))
        if not ranked:
            return {}
        named = [name for name in targets[ranked[0]] if role_of(name) is not Role.PROJECTION]
        return {key: targets[key] for key in ranked} | {ranked[0]: ["Linear", *named]}


def _words(stream: Tensor) -> Tensor:
    return F.pad(stream, (0, -stream.shape[-1] % 4)).flatten().view(torch.int32).view(len(stream), -1)


def _group(schemes: _Schemes, targets: list[str]) -> Config:
    weights, inputs = schemes
    if weights.element is Element.UINT:
        layout = "pack-quantized"
    elif weights.element is Element.E2M1:
        layout = f"{weights}-pack-quantized"
    elif weights.scale_code is ScaleCode.E8M0:
        layout = "mxfp8-quantized"
    else:
        layout = "float-quantized" if inputs else "naive-quantized"
    return {
        "format": layout,
        "input_activations": inputs and _input_arguments(inputs),
        "output_activations": None,
        "targets": targets,
        "weights": _arguments(weights) | {"dynamic": False, "observer": "memoryless_minmax"},
    }


def _input_arguments(scheme: Scheme) -> Config:
    arguments = _arguments(scheme)
    if scheme in (FP8_TENSOR, NVFP4):
        return arguments | {"dynamic": scheme == NVFP4 and "local", "observer": "static_minmax"}
    return arguments | {"dynamic": True} | ({} if scheme.block_k else {"strategy": "token"})


def _arguments(scheme: Scheme) -> Config:
    arguments: Config = {
        "group_size": None,
        "num_bits": scheme.bits,
        "strategy": "channel" if scheme.block_n else "tensor",
        "symmetric": scheme.shift is not Shift.ZERO_POINT,
        "type": "int" if scheme.element is Element.UINT else "float",
    }
    if scheme.block_n > 1:
        return arguments | {"strategy": "block", "block_structure": [scheme.block_n, scheme.block_k]}
    if scheme.block_k:
        arguments |= {
            "strategy": "tensor_group" if scheme == NVFP4 else "group",
            "group_size": scheme.block_k,
        }
    if coded := _SCALE_DTYPES.get(scheme.scale_code):
        arguments["scale_dtype"] = str(coded)
    return arguments
