"""`vllm serve` with each file of configs/serve, over the OpenAI API."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
from vllm.utils.network_utils import get_open_port

from tests.tiny import write_tiny
from tests.vllm.engine import expected_of

pytestmark = pytest.mark.engine

CONFIGS = Path(__file__).parents[2] / "configs/serve"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@contextmanager
def serving(log, *arguments):
    port = get_open_port()
    command = [
        Path(sys.executable).with_name("vllm"),
        "serve",
        *arguments,
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield client, client.models.list().data[0].id
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def check_answers(client, model):
    def ask(_=None, **options):
        return client.chat.completions.create(
            model=model, messages=QUESTION, max_tokens=12, temperature=0, **options
        )

    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in ask(stream=True))
    with ThreadPoolExecutor(8) as clients:
        assert all("Paris" in reply.choices[0].message.content for reply in clients.map(ask, range(8)))


def test_granite_at_four_bits(tmp_path):
    with serving(tmp_path / "log", "--config", CONFIGS / "granite-int4.yaml") as served:
        check_answers(*served)
    log = (tmp_path / "log").read_text()
    assert "qmoe: int4-g64 on the " in log
    assert "qmoe: in float: model.layers.*.block_sparse_moe.gate (24), norms and biases" in log
    assert "instead of 2.49 GiB in torch.bfloat16: saved 1.7" in log


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["qmoe", "qmoe-fp8-block", "qmoe-mxfp8", "qmoe-nvfp4"])
def test_granite_in_other_schemes(quantization, tmp_path):
    with serving(tmp_path / "log", GRANITE, "--quantization", quantization) as served:
        check_answers(*served)


@pytest.mark.parametrize("config", ["expert-parallel.yaml", "weight-only.yaml"])
def test_configs_for_any_model(config, tmp_path):
    ids, expected = expected_of(write_tiny(tmp_path, "qwen3_moe", "ct-nvfp4"))
    with serving(tmp_path / "log", tmp_path, "--config", CONFIGS / config, "--skip-tokenizer-init") as (
        client,
        model,
    ):
        reply = client.completions.create(
            model=model, prompt=ids, max_tokens=1, temperature=0, extra_body={"return_token_ids": True}
        )
    assert expected[-1][reply.choices[0].token_ids[0]] == pytest.approx(expected[-1].max(), rel=0.02)
