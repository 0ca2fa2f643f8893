"""One module for each checkpoint format, and how to tell which one a checkpoint is in."""

from qmoe_plugin.checkpoint.config import Config, quantization_settings
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.mlx_models import MlxModel
from qmoe_plugin.checkpoint.headers import Header


def detect_dialect(config: Config, header: Header | None = None) -> Dialect:
    settings = quantization_settings(config)
    if not settings:
        from_mlx = header and (header.framework == "mlx" or any(".switch_mlp." in x for x in header.tensors))
        return (MlxModel if from_mlx else Dialect)(settings, config)
    # Imported late: reading settings needs pydantic, and a float checkpoint does not.
    from qmoe_plugin.checkpoint.dialects.methods import quantized_dialect

    return quantized_dialect(settings, config)
