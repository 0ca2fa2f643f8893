"""The sampler's ops, under the names and arguments that vLLM's CPU sampler calls."""

import numpy as np
import torch
from torch import Tensor

from qmoe_kernels.cpu import host_ops


def gumbel_sample_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """The sampler has applied the temperature already, and the noise is always float64."""
    requests = expanded_idx_mapping.numpy()
    greedy = torch.from_numpy(temperature.numpy()[requests] == 0)
    seeds = torch.from_numpy(seeds.numpy()[requests])
    return host_ops.sample(logits, greedy, seeds, positions)


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    if k is not None or p is not None:
        host_ops.truncate(logits := logits.float(), k, p)
    return logits


def _keep_only(row: np.ndarray, tokens: np.ndarray) -> None:
    kept = row[tokens]
    row.fill(-np.inf)
    row[tokens] = kept


def apply_logit_bias_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    """Allowed tokens, then logit bias, then `min_tokens`, in place."""
    for row, request, position in zip(
        logits.numpy(), expanded_idx_mapping.tolist(), positions.tolist(), strict=True
    ):
        if count := int(num_allowed_token_ids[request]):
            _keep_only(row, allowed_token_ids[request, :count].numpy())
        if count := int(num_logit_bias[request]):
            row[logit_bias_token_ids[request, :count].numpy()] += logit_bias[request, :count].numpy()
        if (count := int(num_stop_token_ids[request])) and position + 1 < min_lens[request]:
            stops = stop_token_ids[request, :count].numpy()
            before = row[stops]
            row[stops] = -np.inf
            # A finished grammar allows nothing but a stop token.
            if restore_when_all_masked[request] and row.max() == -np.inf:
                row[stops] = before
