"""Which encoder each producer uses for which module, and the config that it writes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from tests.tiny import encoders


@dataclass(frozen=True)
class Dialect:
    """`encode(name, matrix)` is an encoder's result, or None to leave that module in float."""

    settings: dict
    encode: Callable

    @property
    def method(self):
        return self.settings.get("quant_method", "mlx")


def _is_projection(name):
    return not name.endswith(("gate", "router", "router.layer", "embed_tokens", "embeddings", "lm_head"))


def _projections(encoder, **extra):
    def encode(name, matrix):
        if not _is_projection(name) or len(matrix) % 32:
            return None
        parts, real = encoder(matrix)
        return parts | extra, real

    return encode


def ct_group(weights, inputs=None, targets=("Linear",)):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def ct_settings(format, *groups):
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "ignore": ["lm_head", "re:.*gate$", "re:.*router.*"],
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
    }


def ct_integers(bits, group, symmetric):
    strategy = "group" if group else "channel"
    return {
        "num_bits": bits,
        "type": "int",
        "strategy": strategy,
        "group_size": group,
        "symmetric": symmetric,
    }


CT_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
CT_FP8_CHANNEL = {"num_bits": 8, "type": "float", "strategy": "channel"}
CT_FP8_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}


def _ct_mixed(name, matrix):
    """Three formats in one layer's experts, and a float shared expert."""
    if not _is_projection(name) or "shared_expert" in name:
        return None
    if name.endswith(("down_proj", "w2")):
        return encoders.ct_int(matrix, 8, 64, symmetric=True)
    if name.endswith(("up_proj", "w3")):
        return encoders.ct_nvfp4(matrix)
    return encoders.fp8(matrix, (1, matrix.shape[1]))


def _mlx(name, matrix):
    """Everything is quantized. Down projections and routers get 8 bits, and have no entry in the config."""
    wide = name.endswith(("gate", "router", "router.layer", "down_proj"))
    return encoders.mlx_affine(matrix, 8 if wide else 4)


_STATIC = torch.tensor(16 / 448)

DIALECTS = {
    "fp8-block": Dialect(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        _projections(partial(encoders.fp8, block=(128, 128), suffix="weight_scale_inv")),
    ),
    "fp8-tensor": Dialect(
        {"quant_method": "fp8", "activation_scheme": "static"},
        _projections(partial(encoders.fp8, scale_shape=()), input_scale=_STATIC),
    ),
    "mxfp8": Dialect(
        {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
        _projections(partial(encoders.mx, bits=8, scales="weight_scale_inv")),
    ),
    "ct-nvfp4": Dialect(
        ct_settings("nvfp4-pack-quantized", ct_group(CT_NVFP4, CT_NVFP4 | {"dynamic": "local"})),
        _projections(encoders.ct_nvfp4),
    ),
    "ct-actorder": Dialect(
        ct_settings("pack-quantized", ct_group(ct_integers(4, 32, False) | {"actorder": "group"})),
        _projections(partial(encoders.ct_int, shuffled=True)),
    ),
    "ct-mixed": Dialect(
        ct_settings(
            "mixed-precision",
            ct_group(CT_FP8_CHANNEL, CT_FP8_TOKEN),
            ct_group(ct_integers(8, 64, True), targets=["re:.*(down_proj|w2)$"]),
            ct_group(CT_NVFP4, CT_NVFP4 | {"dynamic": "local"}, targets=["re:.*(up_proj|w3)$"]),
        ),
        _ct_mixed,
    ),
    "modelopt-nvfp4": Dialect(
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        _projections(encoders.nvfp4, input_scale=torch.tensor(16 / 2688)),
    ),
    "modelopt-fp8": Dialect(
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        _projections(partial(encoders.fp8, scale_shape=()), input_scale=_STATIC),
    ),
    "mxfp4": Dialect(
        {"quant_method": "mxfp4"},
        lambda name, matrix: encoders.mx(matrix, 4, "blocks", "scales") if ".experts." in name else None,
    ),
    "mlx": Dialect({"group_size": 64, "bits": 4}, _mlx),
    "gptq-actorder": Dialect(
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": True},
        _projections(partial(encoders.gptq, shuffled=True)),
    ),
    "awq": Dialect(
        {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"},
        _projections(encoders.awq),
    ),
}
