"""The bookkeeping that a text model on one rank never reaches."""

import torch

from qmoe_plugin.vllm.host.batch import post_update_cpu, prepare_mrope_positions_cpu


def test_mrope_positions_come_from_the_prompt_and_then_count_on():
    positions, prompts = torch.zeros(2, 4, dtype=torch.int64), torch.arange(20).view(4, 5)
    deltas, rows, bounds, prompt_lengths, computed = map(
        torch.tensor, ([-2, 9], [0, 1], [0, 1, 3], [5, 4], [7, 1])
    )
    prepare_mrope_positions_cpu(positions, prompts, deltas, rows, bounds, prompt_lengths, computed)
    assert positions.tolist() == [[5, 11, 12, 0], [5, 16, 17, 0]]


def test_an_early_pipeline_stage_skips_requests_that_ended_or_sampled_nothing():
    computed, lengths, last, tokens = (
        torch.ones(shape, dtype=torch.int32) for shape in (3, 3, (3, 1), (3, 2))
    )
    rows, sampled, counts = map(torch.tensor, ([1, -1, 0], [[7], [8], [9]], [1, 1, 0]))
    post_update_cpu(rows, computed, last, None, sampled, counts, torch.zeros(3), None, tokens, lengths)
    assert tokens.tolist() == [[1, 1], [1, 7], [1, 1]]
    assert (last.flatten().tolist(), lengths.tolist(), computed.tolist()) == ([1, 7, 1], [1, 2, 1], [1, 1, 1])
