"""Real vLLM engines for tests, each in its own process, forked from one that has imported vLLM."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "vllm.entrypoints.llm",
        "vllm.v1.engine.core",
        "vllm.v1.worker.gpu_worker",
        "transformers.modeling_utils",
        "vllm.model_executor.models.transformers",
        "qmoe_plugin.vllm.loading.loader",
    ]
)


def _start(check, model, options, environment):
    os.environ.update({"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"})
    os.environ.update(environment)
    from vllm import LLM
    from vllm.platforms import current_platform
    from vllm.utils import system_utils

    if current_platform.is_cpu():
        # There is no CUDA state to spoil, and forked workers need not import vLLM again.
        system_utils.cuda_is_in_bad_fork = lambda: False
    defaults = {
        "quantization": "qmoe",
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "max_model_len": 64,
        "max_logprobs": -1,
        "logprobs_mode": "raw_logits",
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": 1 << 25,
    }
    llm = LLM(str(model), **defaults | options)
    try:
        return check(llm)
    finally:
        llm.llm_engine.engine_core.shutdown()


def with_engines(model, runs, **options):
    """Start an engine for each `(check, environment)` at once. Returns each `check(llm)`."""
    with ProcessPoolExecutor(len(runs), PROCESSES) as pool:
        futures = [pool.submit(_start, check, model, options, environment) for check, environment in runs]
        return [future.result() for future in futures]


def with_engine(model, check, **options):
    """`check(llm)`. `check` crosses a process boundary, so it must be importable."""
    return with_engines(model, [(check, {})], **options)[0]


def logits(ids, llm, ends=None):
    """The logits at positions `ends` of `ids` (by default, all), from one batch of those prefixes."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": ids[: end + 1]} for end in ends or range(len(ids))]
    outputs = llm.generate(
        prompts, SamplingParams(max_tokens=1, logprobs=-1, detokenize=False), use_tqdm=False
    )
    rows = [output.outputs[0].logprobs[0] for output in outputs]
    return np.array([[row[token].logprob for token in range(len(row))] for row in rows])


def expected_of(folder):
    data = np.load(folder / "expected.npz")
    return data["input_ids"][0].tolist(), data["logits"][0]


def assert_logits_match(found, expected, bound=0.02):
    """Within `bound` over all logits, and no single logprob far out."""
    found, expected = torch.as_tensor(found).double(), torch.as_tensor(expected).double()
    assert (found - expected).norm() <= bound * expected.norm()
    worst = (found.log_softmax(-1) - expected.log_softmax(-1)).abs().max()
    assert worst <= 4 * bound * expected.abs().max()
