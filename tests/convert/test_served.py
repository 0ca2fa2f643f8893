"""Converted checkpoints in a real vLLM engine."""

from functools import partial

import pytest

from qmoe_kernels import SCHEMES
from qmoe_plugin.convert.job import convert
from tests.convert.folders import IDS, logits_of
from tests.vllm.engine import assert_logits_match, logits, with_engine

pytestmark = [pytest.mark.engine, pytest.mark.slow]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def answer(llm):
    from vllm import SamplingParams

    question = [{"role": "user", "content": "What is the capital of France?"}]
    return llm.chat(question, SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)[0].outputs[0].text


def ask(folder):
    return with_engine(folder, answer, skip_tokenizer_init=False, max_model_len=256)


@pytest.mark.parametrize("name", SCHEMES)
def test_a_tiny_granite_in_every_scheme(name, tiny, out):
    convert(tiny("granitemoe"), out, name)
    assert_logits_match(with_engine(out, partial(logits, IDS[0].tolist())), logits_of(out)[0])


@pytest.mark.parametrize("name", ["int4-g64", "int4-g128-sym", "nvfp4", "fp8-block"])
def test_granite_answers(name, out):
    convert(GRANITE, out, name)
    assert "Paris" in ask(out)
