"""The model runner's bookkeeping ops, under the names and arguments of `vllm._cpu_ops`.

`idx_mapping[i]` is the row of the batch's request `i` in the per-request state, and its tokens in the batch
are `query_start_loc[i]:query_start_loc[i + 1]`. Each step samples at most one token a request, since the
runner has no speculative decoding. NumPy views cost far less per call than torch indexing.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def _requests(idx_mapping: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's state row, and the start and end of its tokens in the batch."""
    bounds = query_start_loc.tolist()
    return zip(idx_mapping.tolist(), bounds, bounds[1:], strict=False)


def gather_block_table_cpu(
    block_table: Tensor, output: Tensor, idx_mapping: Tensor, num_blocks: Tensor, num_reqs_padded: int
) -> None:
    table, gathered, counts = block_table.numpy(), output.numpy(), num_blocks.numpy()
    for i, row in enumerate(idx_mapping.tolist()):
        gathered[i, : counts[row]] = table[row, : counts[row]]


def compute_slot_mapping_cpu(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    slots = slot_mapping.numpy()
    slots.fill(pad_slot_id)
    if mapping_enabled:
        bounds = query_start_loc.numpy()
        rows = idx_mapping.numpy().repeat(bounds[1:] - bounds[:-1])
        blocks, offsets = np.divmod(positions.numpy()[: len(rows)], block_size)
        slots[: len(rows)] = block_table.numpy()[rows, blocks].astype(np.int64) * block_size + offsets


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,  # read by speculative decoding only
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    inputs, tokens = input_ids.numpy(), all_token_ids.numpy()
    computed, prefill = num_computed_tokens.numpy(), prefill_len.numpy()
    for row, start, end in _requests(idx_mapping, query_start_loc):
        if computed[row] < prefill[row]:
            inputs[start:end] = tokens[row, computed[row] : computed[row] + end - start]


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """The token that follows each of the batch's tokens."""
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for row, start, end in _requests(idx_mapping, query_start_loc):
        known = all_token_ids[row, int(num_computed_tokens[row]) + 1 :][: end - start]
        following[start : start + len(known)] = known
    return following


def prepare_pos_seq_lens_cpu(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, pos: Tensor, seq_lens: Tensor
) -> None:
    bounds, lengths = query_start_loc.numpy(), seq_lens.numpy()
    computed = num_computed_tokens.numpy()[idx_mapping.numpy()]
    counts = bounds[1:] - bounds[:-1]
    lengths[: len(counts)] = computed + counts
    lengths[len(counts) :] = 0
    pos.numpy()[: bounds[-1]] = np.arange(bounds[-1]) + (computed - bounds[:-1]).repeat(counts)


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    by_request = prefill_positions.unflatten(0, (-1, len(positions)))
    for row, start, end in _requests(idx_mapping, query_start_loc):
        first = int(num_computed_tokens[row])
        if first < prefill_lens[row]:
            positions[:, start:end] = by_request[row, :, first : first + end - start]
        else:
            positions[:, start:end] = torch.arange(first, first + end - start) + prefill_delta[row]


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    """Feeds each decoding request its last token. Returns where in the batch logits are needed."""
    rows = idx_mapping.numpy()
    last = query_start_loc.numpy()[1:].astype(np.int64) - 1
    decoding = seq_lens.numpy() > prefill_len.numpy()[rows]
    input_ids.numpy()[last[decoding]] = last_sampled_tokens.numpy()[rows[decoding], 0]
    return torch.from_numpy(last)


def post_update_cpu(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: None,  # the CPU sampler counts from all_token_ids
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    """Records a step's tokens. An early pipeline stage counts its tokens itself, and passes no bounds."""
    last, tokens, lengths = last_sampled_tokens.numpy(), all_token_ids.numpy(), total_len.numpy()
    for row, (token,), count in zip(
        idx_mapping.tolist(), sampled_tokens.tolist(), num_sampled.tolist(), strict=True
    ):
        if row >= 0 and count:
            last[row] = token
            # A slice, as a token sampled at the maximum length has no place and no later use.
            tokens[row, lengths[row] : lengths[row] + 1] = token
            lengths[row] += 1
    if query_start_loc is not None:
        bounds = query_start_loc.numpy()
        num_computed_tokens.numpy()[idx_mapping.numpy()] += bounds[1:] - bounds[:-1]
