"""Top-k and top-p against transformers' warpers."""

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from qmoe_plugin.vllm.host.sampling import apply_top_k_top_p


@pytest.mark.parametrize("spread", [0.1, 3.0, 30.0])
def test_each_row_has_its_own_top_k_and_top_p(isa, spread):
    logits = torch.randn(6, 3000) * spread
    logits[:, ::5] = -torch.inf
    k, p = [3000, 1, 50, 3000, 3000, 2900], [1.0, 0.5, 0.8, 0.9, 1e-9, 1.0]
    expected = [
        TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, row[None].double())) if top_p < 1
        else TopKLogitsWarper(top_k)(None, row[None].double())
        for row, top_k, top_p in zip(logits, k, p, strict=True)
    ]  # fmt: skip
    assert torch.equal(apply_top_k_top_p(logits, torch.tensor(k), torch.tensor(p)), torch.cat(expected))


def test_top_k_keeps_ties_and_top_p_does_not(isa):
    assert apply_top_k_top_p(torch.zeros(1, 8), torch.tensor([2]), None).isfinite().sum() == 8
    assert apply_top_k_top_p(torch.zeros(1, 8), None, torch.tensor([0.3])).isfinite().sum() == 3
    assert apply_top_k_top_p(torch.zeros(1, 7), None, torch.tensor([1e-20])).isfinite().sum() == 1


@pytest.mark.parametrize("vocabulary", [1, 3, 17, 1001])
@pytest.mark.parametrize("p", [0.05, 0.6, 0.999])
def test_top_p_keeps_the_fewest_tokens_that_reach_it(isa, vocabulary, p):
    """Logits in bfloat16 have many ties, of which the first are kept. These are all below zero."""
    logits = (torch.randn(3, vocabulary + 5) * 4 - 40).bfloat16().float()[:, :vocabulary]
    values, order = logits.double().sort(stable=True, descending=True)
    before = values.softmax(-1).cumsum(-1) - values.softmax(-1)
    expected = logits.scatter(1, order, values.masked_fill(before >= p, -torch.inf).float())
    assert torch.equal(apply_top_k_top_p(logits, None, torch.full((3,), p)), expected)


def test_a_row_without_a_finite_logit_spoils_no_other(isa):
    logits = torch.tensor([[-torch.inf] * 3, [0, torch.nan, 1], [0, 9, 1]])
    found = apply_top_k_top_p(logits, torch.tensor([2, 2, 2]), torch.full((3,), 0.5))
    assert found[2].tolist() == [-torch.inf, 9, -torch.inf]
