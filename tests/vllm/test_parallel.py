"""Two real ranks give the logits of one. In float32, so that nothing but the order of sums differs."""

from functools import partial

import numpy as np
import pytest
from vllm.utils.network_utils import get_open_port

from tests.tiny import write_tiny
from tests.vllm.engine import expected_of, logits, with_engine, with_engines

pytestmark = pytest.mark.engine

TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("family", "dialect", "split"),
    [
        ("deepseek_v3", "fp8-block", TENSOR),
        ("mixtral", "gptq-actorder", EXPERT),
        ("granitemoe", "mlx", PIPELINE),
        slow("mixtral", "gptq-actorder", TENSOR),
        slow("granitemoe", "mlx", TENSOR),
        slow("gpt_oss", "mxfp4", TENSOR),
        slow("gpt_oss", "mlx", EXPERT),
        slow("llama4", "modelopt-nvfp4", TENSOR),
        slow("qwen2_moe", "mlx", TENSOR),
        slow("qwen2_moe", "awq", PIPELINE),
        slow("glm4_moe", "ct-mixed", EXPERT),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_two_ranks(family, dialect, split, tmp_path):
    ids, expected = expected_of(write_tiny(tmp_path, family, dialect))
    assert_same(with_engine(tmp_path, partial(logits, ids), dtype="float32", **split), expected)


@pytest.mark.parametrize(
    ("family", "dialect", "expert_parallel"),
    [("qwen3_moe", "ct-nvfp4", True), slow("llama4", "mlx", True), slow("gpt_oss", "mxfp4", False)],
)
def test_data_parallel_ranks_on_different_prompts(family, dialect, expert_parallel, tmp_path):
    ids, expected = expected_of(write_tiny(tmp_path, family, dialect))
    group = {
        "VLLM_DP_SIZE": "2",
        "VLLM_DP_MASTER_IP": "127.0.0.1",
        "VLLM_DP_MASTER_PORT": str(get_open_port()),
    }
    group["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    ends = [range(5), range(5, len(ids))]
    runs = [
        (
            partial(logits, ids, ends=ends[rank]),
            group | {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank)},
        )
        for rank in range(2)
    ]
    found = with_engines(tmp_path, runs, dtype="float32", enable_expert_parallel=expert_parallel)
    assert_same(np.concatenate(found), expected)
