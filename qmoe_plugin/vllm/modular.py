"""What our experts have in common, whatever format their tokens come in."""

from typing import Any

import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from qmoe_kernels import QmoeError
from qmoe_layers import QuantExperts
from qmoe_plugin.vllm import compat


class ModularExperts(compat.SupportsEverything, mk.FusedMoEExpertsModular):
    """The stage between dispatch and combine. `experts` knows which global ids are on this rank."""

    def __init__(self, moe: Any, experts: QuantExperts, *batch_sizes: int) -> None:
        super().__init__(moe, FUSED_MOE_UNQUANTIZED_CONFIG, *batch_sizes)
        self.experts = experts

    @property
    def post_gemm2_hook(self) -> None:
        return None

    @post_gemm2_hook.setter
    def post_gemm2_hook(self, hook: Any) -> None:
        raise QmoeError("qmoe does not support models that process each expert's output before the sum")
