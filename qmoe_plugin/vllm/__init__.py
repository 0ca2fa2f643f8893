"""The vLLM plugin. vLLM calls `register` in every process, whether or not qmoe is asked for."""


def register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from qmoe_plugin.vllm.config import NAMES, QmoeConfig

    for name in NAMES:
        register_quantization_config(name)(QmoeConfig)
