"""A real `vllm serve` process."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
from vllm.utils.network_utils import get_open_port

from tests.vllm.engine import expected_of


@contextmanager
def serving(scratch, *arguments, python=sys.executable):
    """Yields a client and the model's name. The server runs in `scratch`, and logs to `log` there."""
    port, log = get_open_port(), scratch / "log"
    command = [Path(python).with_name("vllm"), "serve", *arguments, "--host=127.0.0.1", f"--port={port}"]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=scratch, stdout=output, stderr=output, start_new_session=True)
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


def assert_predicts(client, model, folder):
    """The greedy token after a tiny model's prompt is the expected one, or ties with it."""
    ids, expected = expected_of(folder)
    reply = client.completions.create(
        model=model, prompt=ids, max_tokens=1, temperature=0, extra_body={"return_token_ids": True}
    )
    assert expected[-1][reply.choices[0].token_ids[0]] == pytest.approx(expected[-1].max(), rel=0.02)
