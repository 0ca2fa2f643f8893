"""Which quantized format a checkpoint's settings name."""

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.dialects.auto_round import AutoRound
from qmoe_plugin.checkpoint.dialects.awq import Awq
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.compressed_tensors import CompressedTensors
from qmoe_plugin.checkpoint.dialects.fp8 import Fp8, Mxfp8, W4aFp8
from qmoe_plugin.checkpoint.dialects.gpt_oss import GptOss
from qmoe_plugin.checkpoint.dialects.gptq import Gptq
from qmoe_plugin.checkpoint.dialects.mlx import Mlx
from qmoe_plugin.checkpoint.dialects.modelopt import ModelOpt
from qmoe_plugin.checkpoint.dialects.quark import Quark
from qmoe_plugin.checkpoint.dialects.settings import refuse_unsupported
from qmoe_plugin.checkpoint.foreign import refuse_method

DIALECTS = {
    dialect.name: dialect
    for dialect in (Fp8, Mxfp8, W4aFp8, CompressedTensors, ModelOpt, GptOss, Mlx, Gptq, Awq, AutoRound, Quark)
}


def quantized_dialect(settings: Config, config: Config) -> Dialect:
    method = _method(settings)
    refuse_method(method)
    if method not in DIALECTS:
        raise QmoeError(f"`quant_method` {method!r} is not supported; qmoe reads {', '.join(DIALECTS)}")
    refuse_unsupported(settings)
    return DIALECTS[method](settings, config)


def _method(settings: Config) -> str:
    if method := settings.get("quant_method"):
        name = str(method).lower().replace("_", "-").removeprefix("intel/")
        return ModelOpt.name if name.startswith(ModelOpt.name) else name
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_algo" in settings or "quantization" in settings:
        return ModelOpt.name
    if "bits" in settings and "group_size" in settings:
        return Mlx.name
    raise QmoeError("the quantization settings in config.json have no `quant_method`")
