"""Float models in a real engine give transformers' logprobs, on one rank and on two."""

import asyncio

import pytest

from tests.host.models import FAMILIES, assert_matches, assert_serves, engine, random_prompts, save_model

pytestmark = pytest.mark.engine


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, tmp_path):
    model = save_model(family, tmp_path)
    with engine(tmp_path) as llm:
        assert_serves(llm, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [
        dict(tensor_parallel_size=2),
        dict(tensor_parallel_size=2, enable_expert_parallel=True),
        dict(pipeline_parallel_size=2),
    ],
    ids=["tensor", "expert", "pipeline"],
)
def test_two_ranks(split, tmp_path):
    model = save_model("gpt_oss", tmp_path)
    with engine(tmp_path, **split) as llm:
        assert_serves(llm, model)


@pytest.mark.slow
@pytest.mark.parametrize("expert_parallel", [False, True])
def test_data_parallel_ranks_with_different_prompts(expert_parallel, tmp_path):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    model = save_model("granitemoe", tmp_path)
    options = dict(dtype="float32", data_parallel_size=2, enable_expert_parallel=expert_parallel)

    async def ask(llm, rank, prompt):
        # The ranks finish at different times, so one also takes part with no tokens of its own.
        params = SamplingParams(max_tokens=3 + 6 * rank, ignore_eos=True, logprobs=3, prompt_logprobs=1)
        stream = llm.generate({"prompt_token_ids": prompt}, params, str(rank), data_parallel_rank=rank)
        return [output async for output in stream][-1]

    async def serve():
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(str(tmp_path), **options))
        try:
            asked = (ask(llm, rank, prompt) for rank, prompt in enumerate(random_prompts(50, 7)))
            return await asyncio.wait_for(asyncio.gather(*asked), 120)
        finally:
            llm.shutdown()

    assert_matches(model, asyncio.run(serve()))
