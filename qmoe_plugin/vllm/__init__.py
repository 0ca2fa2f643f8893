"""The vLLM plugin. vLLM calls `register` in every process, whether or not qmoe is asked for."""

import logging


def register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from qmoe_plugin.vllm.config import QmoeConfig
    from qmoe_plugin.vllm.names import NAMES

    for name in NAMES:
        register_quantization_config(name)(QmoeConfig)
    # vLLM warns that a custom scheduler may be slower. Ours extends the one that it would have chosen.
    logging.getLogger("vllm.config.scheduler").addFilter(lambda record: __name__ not in record.getMessage())
