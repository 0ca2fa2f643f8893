"""vLLM's CPU model runner, with the worker's side of a burst of decode steps."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.model_states.default import DefaultModelState
from vllm.v1.worker.cpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from qmoe_kernels.cpu.host_ops import TILE
from qmoe_plugin.vllm.bursts import Burst

from .attention import HostMetadataBuilder
from .draws import Draws


class HostRunner(StandaloneCPUModelRunner):
    """After a burst's first step, it moves that step's inputs on by one token in place, and runs it again."""

    _burst: Burst | None = None
    _inputs: Any = None
    draws: Draws | None = None

    def load_model(self, *args: Any, **options: Any) -> None:
        super().load_model(*args, **options)
        self.model.register_forward_pre_hook(self._note_inputs, prepend=True, with_kwargs=True)

    def _note_inputs(self, model: Any, args: Any, inputs: dict[str, Any]) -> None:
        if self._burst and self._inputs is None:
            self._inputs, self._context = inputs, get_forward_context()

    @cached_property
    def _steps_in_place(self) -> bool:
        """Otherwise the model or its attention derives inputs of its own from the batch."""
        builders = [type(group.get_metadata_builder()) for groups in self.attn_groups for group in groups]
        return type(self.model_state) in (DefaultModelState, MambaHybridModelState) and all(
            builder.build is HostMetadataBuilder.build for builder in builders
        )

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        for new in scheduler_output.scheduled_new_reqs:
            if self.draws:
                self.draws.add_request(self.req_states.req_id_to_index[new.req_id], new.sampling_params)

    def execute_model(self, scheduler_output: Any, *args: Any, **options: Any) -> Any:
        self._burst, self._inputs = getattr(scheduler_output, "burst", None), None
        return super().execute_model(scheduler_output, *args, **options)

    def sample(self, hidden: Tensor, batch: InputBatch, grammar_output: Any) -> tuple[Any, Tensor, Tensor]:
        self._draw = self.draws.of(batch) if self.draws and grammar_output is None else None
        return self._sample_again(hidden, batch, grammar_output)

    def _sample_again(
        self, hidden: Tensor, batch: InputBatch, grammar_output: Any
    ) -> tuple[Any, Tensor, Tensor]:
        if self._draw is None:
            return super().sample(hidden, batch, grammar_output)
        output = self._draw(hidden)
        return output, output.num_sampled, output.num_rejected

    def sample_tokens(self, grammar_output: Any) -> ModelRunnerOutput | None:
        state = self.execute_model_state
        output = super().sample_tokens(grammar_output)
        if self._burst and self._inputs and state and output and self._steps_in_place:
            has_more = output.sampling_masks is not None or output.num_nans_in_logits is not None
            if not (has_more or state.input_batch.has_prefill):
                with torch.inference_mode(), override_forward_context(self._context):
                    self._go_on(self._burst, state.input_batch, output)
        return output

    def _go_on(self, burst: Burst, batch: InputBatch, output: ModelRunnerOutput) -> None:
        """Adds the burst's later steps to the output of its first."""
        stops, advance = [burst.stops[name] for name in batch.req_ids], self._advancing(batch)
        drawn, logprobs, unnoted = output.sampled_token_ids, [output.logprobs], []
        last = [tokens[0] for tokens in drawn]
        for step in range(1, burst.steps):
            if any(map(set.__contains__, stops, last)):
                break
            advance(step, last)
            sampled, *counts = self._sample_again(self.model(**self._inputs), batch, None)
            unnoted.append((batch.idx_mapping, sampled.sampled_token_ids, *counts, batch.query_start_loc))
            if self._draw is None:  # Only vLLM's whole sampler looks at earlier tokens.
                self.postprocess_sampled(*unnoted.pop())
            last = [token for (token,) in sampled.sampled_token_ids.tolist()]
            for tokens, token in zip(drawn, last, strict=True):
                tokens.append(token)
            if sampled.logprobs_tensors is not None:
                logprobs.append(sampled.logprobs_tensors.tolists())
        for arguments in unnoted:
            self.postprocess_sampled(*arguments)
        if output.logprobs is not None:
            output.logprobs = _by_request(logprobs)

    def _advancing(self, batch: InputBatch) -> Callable[[int, list[int]], None]:
        """What moves the inputs on to a step of the burst, given the tokens of the one before."""
        tables, input_ids = self.block_tables, batch.input_ids.numpy()
        counters = [batch.seq_lens.numpy(), batch.positions.numpy()]
        counters += [slots for slots in tables.slot_mappings.numpy()[:, : batch.num_reqs] if slots[0] >= 0]
        if self._inputs["positions"] is not batch.positions:  # Those for images have several axes.
            counters.append(self._inputs["positions"].numpy())
        edges = {-position % TILE for position in batch.positions.tolist()}

        def advance(step: int, tokens: list[int]) -> None:
            input_ids[:] = tokens
            for counter in counters:
                counter += 1
            if step % TILE in edges:  # A request may enter a new block.
                tables.compute_slot_mappings(
                    batch.idx_mapping, batch.query_start_loc, batch.positions, batch.num_tokens
                )
            if self.uses_inputs_embeds:
                self.model_state.prepare_inputs_embeds({}, batch, self.req_states)

        return advance


def _by_request(steps: list[Any]) -> LogprobsLists:
    """The logprobs of several steps, with each request's rows together."""
    ids, values, ranks = (
        np.concatenate(np.stack(field, 1)) for field in zip(*(step[:3] for step in steps), strict=True)
    )
    return LogprobsLists(ids, values, ranks, list(range(0, len(ranks) + 1, len(steps))))
