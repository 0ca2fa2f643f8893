"""Float models in a real engine give transformers' logprobs, on one rank and on two."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import save_file

from tests.host.models import (
    assert_matches,
    assert_serves,
    engine,
    generate,
    random_prompts,
    save_model,
)
from tests.tiny import FAMILIES

pytestmark = [pytest.mark.engine, pytest.mark.slow]


# vLLM caches no prefixes of a Nemotron-H without Mamba layers. test_hybrids.py has one with them.
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "nemotron_h"])
def test_family(family, tmp_path):
    model = save_model(family, tmp_path)
    with engine(tmp_path) as llm:
        assert_serves(llm, model)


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
    with engine(tmp_path, worker_extension_cls="tests.host.models.Probe", **split) as llm:
        assert_serves(llm, model)
        if "tensor_parallel_size" in split:
            assert all(llm.collective_rpc("replayed_sizes"))


@pytest.mark.parametrize(
    ("family", "expert_parallel"), [("granitemoe", False), ("granitemoe", True), ("qwen3_next", True)]
)
def test_data_parallel_ranks_with_different_prompts(family, expert_parallel, tmp_path):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    model = save_model(family, tmp_path)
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


@pytest.mark.parametrize(
    ("family", "projection", "settings"),
    [("gemma2", "q_proj", {}), ("deepseek_v3", "kv_b_proj", dict(first_k_dense_replace=2))],
)
def test_lora_on_a_dense_model(family, projection, settings, tmp_path):
    from vllm.lora.request import LoRARequest

    model, name = save_model(family, tmp_path / "base", **settings), f"model.layers.1.self_attn.{projection}"
    outputs, inputs = model.get_submodule(name).weight.shape
    down, up = torch.randn(8, inputs) / 7, torch.randn(outputs, 8) / 4
    tensors = {f"base_model.model.{name}.lora_{part}.weight": t for part, t in (("A", down), ("B", up))}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(
        json.dumps(dict(r=8, lora_alpha=8, target_modules=[projection]))
    )
    with engine(tmp_path / "base", enable_lora=True) as llm:
        assert_serves(llm, model)
        model.get_submodule(name).weight.data += up @ down
        assert_serves(llm, model, LoRARequest("adapter", 1, str(tmp_path)))


def test_mla_with_long_prompts_beside_short_ones(tmp_path):
    """Long ones have their keys expanded, the second time after a cached prefix."""
    model = save_model("deepseek_v3", tmp_path, max_position_embeddings=2400)
    options = dict(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)
    short, medium, long = random_prompts(9, 140, 2300)
    with engine(tmp_path, max_num_batched_tokens=600) as llm:
        assert_matches(model, generate(llm, [short, medium, medium[::-1], short[1:], long[:2120]], **options))
        assert_matches(model, outputs := generate(llm, [long], **options))
        assert outputs[0].num_cached_tokens == 2112


def test_embeddings_from_a_decoder(tmp_path):
    model, prompts = save_model("gemma2", tmp_path), random_prompts(5, 70)
    with engine(tmp_path, runner="pooling") as llm:
        outputs = llm.embed([{"prompt_token_ids": prompt} for prompt in prompts], use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        last = model.model(torch.tensor([prompt])).last_hidden_state[0, -1]
        torch.testing.assert_close(
            torch.tensor(output.outputs.embedding), last / last.norm(), atol=1e-4, rtol=0
        )


def test_mla_caches_one_vector_for_each_token(tmp_path):
    model = save_model("deepseek_v3", tmp_path)
    bytes_per_token = 2 * (128 + 8) * 4  # layers, the latent and the rotated key, float32
    with engine(tmp_path, kv_cache_memory_bytes=(128 + 16) * bytes_per_token) as llm:
        assert llm.model_config.max_model_len == 128
        assert_serves(llm, model)


def test_a_small_cache_shortens_the_context_and_preempts(tmp_path):
    model = save_model("granitemoe", tmp_path)
    bytes_per_token = 2 * 2 * 2 * 32 * 4  # layers, key and value, heads, head size, float32
    with engine(tmp_path, kv_cache_memory_bytes=(96 + 16) * bytes_per_token) as llm:
        assert llm.model_config.max_model_len == 96
        assert_matches(
            model, generate(llm, random_prompts(20, 20, 20), max_tokens=50, ignore_eos=True, logprobs=2)
        )
