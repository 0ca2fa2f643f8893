"""Bursts of decode steps and a screened head change no token, in a real engine."""

import pytest

from tests.host.models import (
    LETTER,
    assert_matches,
    engine,
    generate,
    logits_of,
    random_prompts,
    save_model,
)
from tests.tiny.families import HIDDEN

pytestmark = pytest.mark.engine
PROMPTS = random_prompts(3, 14, 31)
LONG = dict(max_tokens=70, ignore_eos=True, detokenize=False)
LARGE_VOCABULARY = (17 << 20) // (4 * HIDDEN)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("granite")


def save(folder, seed=0):
    """Its logits are scaled, and its head is large enough to be screened."""
    return save_model(
        "granitemoe", folder, seed, vocab_size=LARGE_VOCABULARY, logits_scaling=0.3, tie_word_embeddings=False
    )


@pytest.fixture(scope="module")
def model(folder):
    return save(folder)


@pytest.fixture(scope="module")
def llm(folder, model):
    # So long that every burst has its most steps, however slow the machine.
    options = dict(additional_config={"qmoe": {"burst_ms": 10_000}}, max_model_len=200)
    with engine(folder, worker_extension_cls="tests.host.models.Probe", **options) as llm:
        llm.collective_rpc("count_calls")
        yield llm


def tokens_of(llm, prompts=PROMPTS, **options):
    """With the number of rounds that the scheduler made, and of runs of the whole head."""
    llm.collective_rpc("take_counts")
    tokens = [list(output.outputs[0].token_ids) for output in generate(llm, prompts, **LONG | options)]
    (counts,) = llm.collective_rpc("take_counts")
    return tokens, counts["sample_tokens"], counts.get("compute_logits", 0)


def assert_greedy(model, prompts, completions):
    for prompt, tokens in zip(prompts, completions, strict=True):
        assert tokens == logits_of(model, prompt + tokens[:-1])[len(prompt) - 1 :].argmax(-1).tolist()


def test_greedy_tokens_take_few_rounds_and_seldom_the_whole_head(llm, model):
    tokens, rounds, whole_heads = tokens_of(llm, temperature=0)
    assert_greedy(model, PROMPTS, tokens)
    assert list(map(len, tokens)) == [70] * 3
    assert rounds < 15
    assert whole_heads < 6


def test_logprobs_stay_with_their_request_and_step(llm, model):
    assert_matches(model, generate(llm, PROMPTS, seed=0, logprobs=2, **LONG))


@pytest.mark.parametrize(
    "options",
    [{}, dict(temperature=0.6), dict(top_k=4, top_p=0.9), dict(top_p=0.8), dict(top_k=3, min_p=0.2)],
    ids=str,
)
def test_a_seed_draws_what_it_does_from_every_logit(llm, options):
    """Asking for logprobs takes the whole head and vLLM's own sampler."""
    expected, _, whole_heads = tokens_of(llm, seed=3, logprobs=0, **options)
    assert whole_heads >= 70
    assert tokens_of(llm, seed=3, **options)[0] == expected


def test_a_stop_token_ends_one_request_inside_a_burst(llm):
    whole = tokens_of(llm, seed=5)[0]
    stop = whole[1][23]
    expected = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in whole]
    assert tokens_of(llm, seed=5, stop_token_ids=[stop])[0] == expected


def test_a_stop_string_drops_the_rest_of_its_burst(llm):
    letters = list(LETTER.values())
    options = dict(seed=1, max_tokens=60, allowed_token_ids=letters)
    whole = generate(llm, [letters], **options)[0].outputs[0]
    stop = whole.text[27:31]
    found = generate(llm, [letters], stop=[stop], **options)[0].outputs[0]
    assert found.text == whole.text[: whole.text.index(stop)]
    assert list(found.token_ids) == list(whole.token_ids[: len(found.text) + len(stop)])


def test_blocks_that_a_burst_filled_serve_as_a_prefix(llm, model):
    (prompt,) = random_prompts(10, seed=4)
    longer = prompt + tokens_of(llm, [prompt], seed=2)[0][0]
    outputs = generate(llm, [longer], max_tokens=5, logprobs=2, detokenize=False)
    assert outputs[0].num_cached_tokens == 64
    assert_matches(model, outputs)


def test_a_burst_ends_at_the_maximum_length(llm, model):
    tokens = tokens_of(llm, prompts := random_prompts(150, 163), temperature=0)[0]
    assert list(map(len, tokens)) == [50, 37]
    assert_greedy(model, prompts, tokens)


def test_a_hook_on_the_model_sees_every_step(llm, model):
    llm.collective_rpc("negate_hidden_states", args=(True,))
    tokens = tokens_of(llm, temperature=0)[0]
    llm.collective_rpc("negate_hidden_states", args=(False,))
    with model.lm_head.register_forward_hook(lambda layer, args, logits: -logits):
        assert_greedy(model, PROMPTS, tokens)


def test_the_screen_follows_the_weights(llm, folder, model, tmp_path):
    other = save(tmp_path, seed=1)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path)})
    tokens, _, whole_heads = tokens_of(llm, temperature=0)
    assert_greedy(other, PROMPTS, tokens)
    assert whole_heads < 6

    llm.collective_rpc("negate_head")  # behind the worker's back
    other.lm_head.weight.data.neg_()
    assert_greedy(other, PROMPTS, tokens_of(llm, temperature=0)[0])
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


@pytest.mark.slow
def test_both_can_be_turned_off(folder, model):
    options = dict(additional_config={"qmoe": {"burst_ms": 0, "screen_head": False}})
    with engine(folder, worker_extension_cls="tests.host.models.Probe", **options) as llm:
        llm.collective_rpc("count_calls")
        tokens, *counts = tokens_of(llm, PROMPTS[:1], temperature=0)
    assert_greedy(model, PROMPTS[:1], tokens)
    assert counts == [70, 70]
