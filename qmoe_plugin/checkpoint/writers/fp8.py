"""`quant_method: fp8` and `mxfp8`: one scheme for the whole model, with FP8 activations."""

import torch
from torch import Tensor

from qmoe_kernels import QuantizedTensor
from qmoe_kernels.schemes import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, MXFP8, fp8_block
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.stored import StoredWeight
from qmoe_plugin.checkpoint.writers.base import Writer, static_input_scale, tensor_scale

_INPUT_SCHEMES = {FP8_BLOCK: [fp8_block(1, 128)], FP8_TENSOR: [FP8_CHANNEL, FP8_TENSOR], MXFP8: [MXFP8]}


class Fp8Writer(Writer):
    name = "fp8"
    fp8_scale_dtype = torch.float32

    def scheme_refusal(self, weight: StoredWeight) -> str | None:
        if weight.scheme not in _INPUT_SCHEMES:
            return f"its schemes are {', '.join(map(str, _INPUT_SCHEMES))}"
        if weight.input_scheme not in _INPUT_SCHEMES[weight.scheme]:
            return "its readers always quantize activations to FP8, and this weight does not declare that"
        return None

    def module_refusal(self, weight: StoredWeight) -> str | None:
        if role_of(weight.name) is not Role.PROJECTION:
            return "its readers keep embeddings, heads and routers in float"
        if weight.scheme == MXFP8 and weight.shape[1] % MXFP8.block_k:
            return f"its {weight.shape[1]} inputs are not whole groups"
        return None

    def check(self) -> None:
        super().check()
        self._require_alike(self.quantized, "it has one scheme for the whole model")

    def encode(self, weight: QuantizedTensor) -> dict[str, Tensor]:
        tensors = {"weight": weight.codes.view(torch.float8_e4m3fn)}
        if (input_scale := static_input_scale(weight)) is not None:
            tensors["input_scale"] = input_scale[0]
        if weight.scale is None:
            return tensors | {"weight_scale": tensor_scale(weight)[0]}
        return tensors | {
            "weight_scale_inv": weight.scale if weight.scheme == MXFP8 else weight.scale.float()
        }

    def settings(self) -> Config:
        first, ignored = self.quantized[0], self.float_layers()
        scheme = first.scheme
        settings = {
            "quant_method": "mxfp8" if scheme == MXFP8 else self.name,
            "activation_scheme": "static" if first.input_scheme == FP8_TENSOR else "dynamic",
            "weight_block_size": [scheme.block_n, scheme.block_k] if scheme.block_k else None,
            "modules_to_not_convert": ignored,
            "ignored_layers": ignored,
        }
        return {"quantization_config": settings}
