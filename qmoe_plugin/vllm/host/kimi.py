"""Kimi Linear from vLLM's portable layers. Its default model is built on NVIDIA's kernels."""

from typing import NoReturn

from vllm.models.kimi_k3.xpu import linear


class KimiLinearForCausalLM(linear.KimiLinearForCausalLM):
    @property
    def get_model_state_cls(self) -> NoReturn:
        """The parent names the GPU runner's state for hybrid models. Without it, the CPU's takes its own."""
        raise AttributeError
