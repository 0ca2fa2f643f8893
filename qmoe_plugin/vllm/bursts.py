"""Bursts: several decode steps for one round of the scheduler, on a CPU.

There, scheduling, preparing a batch and streaming its tokens take the very cores that run the model. While
every request is only decoding, the scheduler therefore lets the worker go on for a few tokens by itself.
"""

import time
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from qmoe_plugin.vllm.settings import read_options

MAX_STEPS = 16


@dataclass(frozen=True)
class Burst:
    """Leave to take up to `steps` steps. The burst ends once a request draws one of its `stops`."""

    steps: int
    stops: dict[str, set[int | None]]


def can_burst(vllm_config: Any) -> bool:
    """Other schedulers or pipeline stages would have to keep step with each token."""
    parallel = vllm_config.parallel_config
    return (
        vllm_config.device_config.device_type == "cpu"
        and str(parallel.worker_cls).startswith(__package__)
        and parallel.world_size_across_dp == parallel.tensor_parallel_size
        and parallel.distributed_executor_backend != "external_launcher"
        and not parallel.enable_eplb
    )


class BurstScheduler(Scheduler):
    """Sets `burst` on the output of a step that only decodes, and counts the tokens that come back."""

    def __init__(self, vllm_config: Any, **options: Any) -> None:
        super().__init__(vllm_config, **options)
        self._seconds = read_options(vllm_config).burst_ms / 1000
        self._steps = 1  # as many as fit in that time, by the last round
        self._started: float | None = None

    def schedule(self, *args: Any, **options: Any) -> Any:
        started, steps = time.monotonic(), self._steps
        # Each request may need a new block in every group, and none is preempted for that.
        blocks = len(self.running) * len(self.kv_cache_config.kv_cache_groups)
        if self.kv_cache_manager.block_pool.get_num_free_blocks() < blocks:
            steps = 1
        self.num_lookahead_tokens = steps - 1
        output = super().schedule(*args, **options)
        requests = [self.requests[name] for name in output.num_scheduled_tokens]
        self._started = None
        if requests and output.total_num_scheduled_tokens == len(requests):
            self._started = started
            if (steps := min(steps, *map(self._steps_allowed, requests))) > 1:
                output.burst = Burst(steps, {request.request_id: _stops(request) for request in requests})
        return output

    def _steps_allowed(self, request: Request) -> int:
        """For a request whose next token has just been scheduled."""
        needs_scheduler = (
            request.is_prefill_chunk
            or not request.num_output_tokens
            or request.use_structured_output
            or request.resumable
            or request.sampling_params is None
            or request.sampling_params.repetition_detection is not None
        )
        if needs_scheduler:
            return 1
        steps = min(request.max_tokens - request.num_output_tokens, self.max_model_len - request.num_tokens)
        if self.has_mamba_layers and self.cache_config.enable_prefix_caching:
            # At each such edge the state may be kept for later requests, and moves to another block.
            steps = min(steps, 1 + -request.num_computed_tokens % self.hash_block_size)
        return steps

    def update_from_output(self, scheduler_output: Any, output: Any) -> Any:
        steps = len(output.sampled_token_ids[0]) if hasattr(scheduler_output, "burst") else 1
        for name in scheduler_output.num_scheduled_tokens if steps > 1 else ():
            if (request := self.requests.get(name)) and request.status == RequestStatus.RUNNING:
                request.num_computed_tokens += steps - 1
        fitting = self._seconds * steps / (time.monotonic() - self._started) if self._started else 1
        self._steps = max(1, min(round(fitting), MAX_STEPS))
        return super().update_from_output(scheduler_output, output)


def _stops(request: Request) -> set[int | None]:
    sampling = request.sampling_params
    assert sampling is not None
    return {sampling.eos_token_id, *sampling.stop_token_ids_set}
