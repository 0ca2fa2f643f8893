"""vLLM with only some of the experts in RAM."""

import os
from functools import partial

import pytest
from safetensors.torch import load_file

from tests.offload.test_models import expert_bytes
from tests.vllm.engine import with_engines

pytestmark = pytest.mark.engine

PREFIX = list(range(5, 45))


def generate(llm, prompts):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=1, detokenize=False)
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)


def answers(llm):
    """One client, whose steps come to be replayed, and then 16 that find its prefix cached."""
    replies = generate(llm, [PREFIX]) + generate(llm, [[*PREFIX, 50 + number] for number in range(16)])
    assert [bool(reply.num_cached_tokens) for reply in replies] == [False] + [True] * 16
    return [
        [{token: x.logprob for token, x in step.items()} for step in reply.outputs[0].logprobs]
        for reply in replies
    ]


def replays(model):
    return len(getattr(model.forward, "recordings", ()))


def live_through_damage(cache_dir, folder, pipelined, llm):
    from vllm.v1.metrics.reader import get_metrics_snapshot

    found = answers(llm)
    metrics = {x.name.partition("cache_")[2]: x.value for x in get_metrics_snapshot() if "qmoe" in x.name}
    assert metrics["moved_bytes"] > 1000 * metrics["misses"] > 0 < metrics["hits"], metrics
    assert pipelined or set(llm.apply_model(replays)) == {2}

    path = max(cache_dir.glob("*/model.*"))
    intact, status = path.read_bytes(), path.stat()
    llm.reset_prefix_cache()
    os.truncate(path, 4096)
    (failed,) = generate(llm, [PREFIX])[0].outputs
    assert (failed.finish_reason, list(failed.token_ids)) == ("error", [])
    path.write_bytes(intact)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert answers(llm) == found

    llm.apply_model(partial(reload_tensors, folder, 2))
    llm.reset_prefix_cache()
    assert answers(llm) != found
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    assert answers(llm) == found
    return found


def reload_tensors(folder, factor, model):
    tensors = load_file(folder / "model.safetensors")
    model.load_weights((k, v * factor if "experts" in k and "scale" in k else v) for k, v in tensors.items())


@pytest.mark.parametrize(
    "split",
    [
        {},
        {"tensor_parallel_size": 2},
        pytest.param({"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=pytest.mark.slow),
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=lambda split: "+".join(split) or "one rank",
)
def test_the_same_tokens_or_an_error(tiny, cache_dir, split):
    folder, options = tiny("qwen3_moe", "awq"), split | {"enable_prefix_caching": True}
    environment = {"QMOE_CACHE_DIR": str(cache_dir.parent)}
    (resident,) = with_engines(folder, [(answers, environment)], cpu_offload_gb=1, **options)
    assert not cache_dir.exists()
    budget = {"qmoe": {"expert_memory": expert_bytes(folder) * 3 // 4}}
    check = partial(live_through_damage, cache_dir, folder, "pipeline_parallel_size" in split)
    assert with_engines(folder, [(check, environment)], additional_config=budget, **options) == [resident]
