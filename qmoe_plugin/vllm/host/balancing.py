"""Expert load balancing, which vLLM's CPU model runner lacks. The policy and the transfers are vLLM's own."""

import time
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.v1.worker.gpu.eplb_utils import EPLBController, step_eplb_after

from qmoe_plugin.vllm import compat

from .runner import HostRunner


def to_physical(
    topk_ids: Tensor,
    expert_load_view: Tensor,
    logical_to_physical_map: Tensor,
    logical_replica_count: Tensor,
    record_enabled: Tensor,
    num_unpadded_tokens: Tensor | None = None,
) -> Tensor:
    """Tokens take an expert's replicas in turn, and each one's load is counted. No batch here is padded."""
    logical, tokens = topk_ids.clamp(min=0), torch.arange(len(topk_ids))[:, None]
    physical = logical_to_physical_map[logical, tokens % logical_replica_count[logical]]
    if record_enabled:
        expert_load_view += physical[topk_ids >= 0].bincount(minlength=len(expert_load_view))
    return physical.masked_fill(topk_ids < 0, -1).to(topk_ids.dtype)


class _Event(torch.Event):
    """vLLM's stand-in for a device's event cannot time a rearrangement."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.record = self._note  # type: ignore[method-assign]

    def _note(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, other: Any) -> float:
        return 1000 * (other.time - self.time)


class BalancingRunner(compat.BalancesDummyRuns, HostRunner):
    """Counts a step after each batch, as the GPU's runner does."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        compat.replace(base_router, "eplb_map_to_physical_and_record", to_physical)
        compat.replace(torch, "Event", _Event)
        super().__init__(vllm_config, device)
        self.eplb = EPLBController(self.parallel_config, device)

    def load_model(self, *args: Any, **options: Any) -> None:
        self.eplb.prepare_load()
        super().load_model(*args, **options)
        self.eplb.maybe_register_model(self.model, self.model_config)

    sample_tokens = step_eplb_after()(HostRunner.sample_tokens)
    pool = step_eplb_after()(HostRunner.pool)
