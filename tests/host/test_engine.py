"""One engine on a float gpt-oss, which has windows, sinks and experts, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.host.models import (
    EOS,
    LETTER,
    assert_matches,
    assert_serves,
    engine,
    generate,
    logits_of,
    random_prompts,
    save_model,
)

pytestmark = pytest.mark.engine
(PROMPT,) = random_prompts(9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gpt_oss")


@pytest.fixture(scope="module")
def model(folder):
    return save_model("gpt_oss", folder)


@pytest.fixture(scope="module")
def llm(folder, model):
    with engine(folder, enable_sleep_mode=True, worker_extension_cls="tests.host.models.Probe") as llm:
        yield llm


def complete(llm, prompt=PROMPT, **options):
    return generate(llm, [prompt], **options)[0].outputs


def greedy(model, steps, adjust):
    """Decodes with `adjust(logits, tokens so far)` applied at each step."""
    tokens = []
    for _ in range(steps):
        logits = logits_of(model, PROMPT + tokens)[-1]
        adjust(logits, tokens)
        tokens.append(int(logits.argmax()))
    return tokens


def test_logprobs_with_chunked_prefill_and_replayed_decoding(llm, model):
    assert_serves(llm, model)
    assert 3 in llm.collective_rpc("replayed_sizes")[0]


def test_prefix_caching(llm, model):
    (prefix,) = random_prompts(70, seed=1)
    generate(llm, [prefix], max_tokens=1)
    outputs = generate(llm, [prefix + PROMPT], max_tokens=5, logprobs=3)
    assert outputs[0].num_cached_tokens == 64
    assert_matches(model, outputs)


def test_a_sequence_may_reach_the_maximum_length(llm, model):
    outputs = generate(
        llm, random_prompts(250), max_tokens=20, ignore_eos=True, logprobs=1, prompt_logprobs=1
    )
    assert len(outputs[0].outputs[0].token_ids) == 6
    assert_matches(model, outputs)


@pytest.mark.parametrize("option", [dict(top_k=5), dict(top_p=0.4), dict(min_p=0.3)], ids=str)
def test_truncated_sampling(llm, model, option):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    warper = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}[
        next(iter(option))
    ]
    expected = warper(**option)(None, logits_of(model, PROMPT)[-1:] / 0.7).softmax(-1)[0] * 200
    outputs = complete(llm, n=200, temperature=0.7, max_tokens=1, seed=1, **option)
    counts = torch.tensor([output.token_ids[0] for output in outputs]).bincount(minlength=len(expected))
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


def test_a_seed_fixes_the_output_whatever_the_batch(llm):
    options = dict(max_tokens=12, ignore_eos=True)
    alone = complete(llm, seed=7, **options)[0].token_ids
    assert generate(llm, [*random_prompts(30, 5), PROMPT], seed=7, **options)[2].outputs[0].token_ids == alone
    assert complete(llm, seed=8, **options)[0].token_ids != alone
    assert len({tuple(output.token_ids) for output in complete(llm, n=3, **options)}) == 3


def test_penalties_bias_and_allowed_tokens(llm, model):
    allowed, bias = [*PROMPT[:3], 5, 6, 7], {5: 4.0, 6: -1.5, 200: 50.0}

    def adjust(logits, tokens):
        logits[[token for token in range(len(logits)) if token not in allowed]] = -torch.inf
        logits[list(bias)] += torch.tensor(list(bias.values()))
        for token in {*PROMPT, *tokens}:
            logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
            logits[token] -= 0.4 * tokens.count(token) + 0.9 * (token in tokens)

    penalties = dict(repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=0.9)
    (output,) = complete(
        llm, temperature=0, max_tokens=16, allowed_token_ids=allowed, logit_bias=bias, **penalties
    )
    assert output.token_ids == greedy(model, 16, adjust)


def test_bad_words(llm):
    bias = {LETTER["a"]: 100, LETTER["b"]: 50}
    assert complete(llm, temperature=0, max_tokens=6, logit_bias=bias, bad_words=["aaa"])[0].text == "aabaab"


def test_min_tokens(llm):
    tokens = complete(llm, temperature=0, min_tokens=4, logit_bias={EOS: 100})[0].token_ids
    assert tokens.index(EOS) == 4


def test_structured_output(llm):
    from vllm.sampling_params import StructuredOutputsParams

    schema = {
        "type": "object",
        "properties": {"on": {"type": "boolean"}},
        "required": ["on"],
        "additionalProperties": False,
    }
    (output,) = complete(llm, seed=0, max_tokens=200, structured_outputs=StructuredOutputsParams(json=schema))
    assert json.loads(output.text) in ({"on": True}, {"on": False})
    # Once the grammar is done, stopping outranks min_tokens.
    choice = StructuredOutputsParams(choice=["yes", "no"])
    assert complete(llm, min_tokens=9, structured_outputs=choice)[0].text in ("yes", "no")


def test_sleep_and_reload(llm, model, tmp_path):
    llm.sleep(level=1)
    llm.wake_up()
    assert_serves(llm, model)

    other = save_model("gpt_oss", tmp_path, seed=1)
    for weights, expected in ((tmp_path, other), (llm.model_config.model, model)):
        llm.sleep(level=2)
        llm.wake_up()
        with pytest.raises(ValueError, match="weights are incomplete"):
            complete(llm)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(weights)})
        assert_serves(llm, expected)


def test_a_checkpoint_that_lacks_a_tensor_is_refused(llm, model, tmp_path):
    save_model("gpt_oss", tmp_path, seed=1)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.self_attn.k_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(
        Exception, match=r"1\.self_attn\.k_proj: expected the shape \[32, 192\], found no such"
    ):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path)})
    assert_serves(llm, model)


def test_a_failed_reload_stops_serving_until_a_good_one(llm, model):
    with pytest.raises(Exception, match="the stream broke"):
        llm.collective_rpc("reload_from_a_broken_stream")
    with pytest.raises(ValueError, match="weights are incomplete"):
        complete(llm)
    llm.collective_rpc("reload_weights")
    assert_serves(llm, model)
