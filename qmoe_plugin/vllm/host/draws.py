"""A short way from a decode step's hidden states to its tokens, for ordinary sampling."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import CPUSampler, SamplerOutput

from qmoe_kernels.cpu import host_ops

from .head import ScreenedHead

_MAX_TOP_K = 128
_EVERY_LOGIT = -1


class Draws:
    """Knows which logits each request's token depends on."""

    def __init__(self, sampler: CPUSampler, head: ScreenedHead) -> None:
        self._sampler, self._head = sampler, head
        # By request row, as `Screen` takes them.
        self._keeps = np.full(len(sampler.needs_logits_processing), _EVERY_LOGIT)

    @staticmethod
    def suit(sampler: Any) -> bool:
        return (
            type(sampler) is CPUSampler
            and sampler.trace_replay_state is None
            and not (sampler.compute_nans or sampler.return_sampling_mask)
        )

    def add_request(self, row: int, sampling: SamplingParams) -> None:
        # Adding a request again changes nothing, and tells whether it uses the stage.
        stages = *self._sampler.logits_processors, self._sampler.thinking_budget_state
        if sampling.num_logprobs is not None or any(stage.add_request(row, sampling) for stage in stages):
            self._keeps[row] = _EVERY_LOGIT
        elif sampling.temperature == 0:
            self._keeps[row] = 1
        elif sampling.top_k > 0:
            self._keeps[row] = sampling.top_k if sampling.top_k <= _MAX_TOP_K else _EVERY_LOGIT
        else:
            self._keeps[row] = 0 if sampling.top_p == 1 and sampling.min_p == 0 else _EVERY_LOGIT

    def of(self, batch: InputBatch) -> Callable[[Tensor], SamplerOutput] | None:
        """For each step of this batch, or None if it needs vLLM's whole sampler."""
        rows, states = batch.idx_mapping_np, self._sampler.sampling_states
        if batch.has_prefill or self._keeps[rows].min() == _EVERY_LOGIT:
            return None
        settings = self._keeps, states.temperature_np, states.seeds_np
        keeps, temperatures, seeds = (torch.from_numpy(x[rows]) for x in settings)
        ones, zeros = (torch.full(rows.shape, count, dtype=torch.int32) for count in (1, 0))
        head, greedy = self._head.of(keeps, temperatures, seeds, batch.positions), temperatures == 0
        is_processed = self._sampler.needs_logits_processing[rows].any()

        def draw(hidden: Tensor) -> SamplerOutput:
            logits = head(hidden)
            if is_processed:
                return self._sampler(logits, batch)
            tokens = host_ops.sample(logits, greedy, seeds, batch.positions)
            return SamplerOutput(tokens.view(-1, 1), None, None, ones, zeros)

        return draw
