"""One module for each checkpoint format, and how to tell which one a checkpoint is in."""

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import Config, quantization_settings
from qmoe_plugin.checkpoint.dialects.awq import Awq
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.compressed_tensors import CompressedTensors
from qmoe_plugin.checkpoint.dialects.fp8 import Fp8, Mxfp8
from qmoe_plugin.checkpoint.dialects.gpt_oss import GptOss
from qmoe_plugin.checkpoint.dialects.gptq import Gptq
from qmoe_plugin.checkpoint.dialects.mlx import Mlx
from qmoe_plugin.checkpoint.dialects.mlx_models import MlxModel
from qmoe_plugin.checkpoint.dialects.modelopt import ModelOpt
from qmoe_plugin.checkpoint.dialects.settings import refuse_unsupported
from qmoe_plugin.checkpoint.headers import Header

DIALECTS = {
    dialect.name: dialect for dialect in (Fp8, Mxfp8, CompressedTensors, ModelOpt, GptOss, Mlx, Gptq, Awq)
}


def detect_dialect(config: Config, header: Header | None = None) -> Dialect:
    settings = quantization_settings(config)
    if not settings:
        from_mlx = header and (header.framework == "mlx" or any(".switch_mlp." in x for x in header.tensors))
        return (MlxModel if from_mlx else Dialect)(settings, config)
    method = _method(settings)
    if method not in DIALECTS:
        raise QmoeError(f"`quant_method` {method!r} is not supported; qmoe reads {', '.join(DIALECTS)}")
    refuse_unsupported(settings)
    return DIALECTS[method](settings, config)


def _method(settings: Config) -> str:
    if method := settings.get("quant_method"):
        name = str(method).lower().replace("_", "-")
        return ModelOpt.name if name.startswith(ModelOpt.name) else name
    if "quant_algo" in settings or "quantization" in settings:
        return ModelOpt.name
    if "bits" in settings and "group_size" in settings:
        return Mlx.name
    raise QmoeError("the quantization settings in config.json have no `quant_method`")
