"""Comparing a model's logits with a checkpoint's `expected.npz`."""

import torch

from tests.tiny import read_expected, relative_error
from tests.tiny.write import INPUT_IDS


@torch.no_grad()
def logits_of(model, input_ids=INPUT_IDS):
    return model(input_ids.to(model.device)).logits.float().cpu()


def assert_matches(model, folder):
    """Within 2% in 16 bits. In float32 every logit is held to the kernels' own rounding."""
    input_ids, expected = read_expected(folder)
    found = logits_of(model, input_ids)
    if model.dtype == torch.float32:
        assert_close(found, expected)
    else:
        assert relative_error(found, expected) < 0.02


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-4 * float(expected.abs().max()))
