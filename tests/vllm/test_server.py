"""`vllm serve` with each file of configs/serve, over the OpenAI API."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.tiny import write_tiny
from tests.vllm.server import assert_predicts, serving

pytestmark = pytest.mark.engine

CONFIGS = Path(__file__).parents[2] / "configs/serve"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def check_answers(client, model):
    def ask(_=None, **options):
        return client.chat.completions.create(
            model=model, messages=QUESTION, max_tokens=12, temperature=0, **options
        )

    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in ask(stream=True))
    with ThreadPoolExecutor(8) as clients:
        assert all("Paris" in reply.choices[0].message.content for reply in clients.map(ask, range(8)))


def test_granite_at_four_bits(tmp_path):
    with serving(tmp_path, "--config", CONFIGS / "granite-int4.yaml") as served:
        check_answers(*served)
    log = (tmp_path / "log").read_text()
    assert "qmoe: int4-g64 on the " in log
    assert "qmoe: in float: model.layers.*.block_sparse_moe.gate (24), norms and biases" in log
    assert "instead of 2,669.4 MB in torch.bfloat16: saved 1,8" in log


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["qmoe", "qmoe-fp8-block", "qmoe-mxfp8", "qmoe-nvfp4"])
def test_granite_in_other_schemes(quantization, tmp_path):
    with serving(tmp_path, GRANITE, "--quantization", quantization) as served:
        check_answers(*served)


@pytest.mark.parametrize("config", ["expert-parallel.yaml", "weight-only.yaml"])
def test_configs_for_any_model(config, tmp_path):
    folder = write_tiny(tmp_path / "model", "qwen3_moe", "ct-nvfp4")
    with serving(tmp_path, folder, "--config", CONFIGS / config, "--skip-tokenizer-init") as served:
        assert_predicts(*served, folder)
