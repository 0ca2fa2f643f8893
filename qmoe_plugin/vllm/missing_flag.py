"""What vLLM says when it is given a checkpoint for qmoe without `--quantization qmoe`."""

from pathlib import Path
from typing import Any

from vllm.logger import init_logger

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import RECIPE_FILE, WEIGHTS_KEY


def ask_for_flag(settings: dict[str, Any], config: Any) -> None:
    """vLLM would take MLX for float weights. It has readers of its own for our other formats."""
    if not settings.get("quant_method") and {"bits", "group_size"} <= settings.keys():
        raise QmoeError(
            "this checkpoint is in the MLX format, which vLLM cannot read; add --quantization qmoe"
        )
    has_recipe = Path(getattr(config, "name_or_path", ""), RECIPE_FILE).is_file()
    if has_recipe or "qmoe" in str(getattr(config, WEIGHTS_KEY, "")):
        init_logger("vllm.qmoe").warning_once(
            "qmoe wrote this checkpoint; add --quantization qmoe to serve it."
        )
