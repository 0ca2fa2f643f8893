"""Batched all-to-all under vLLM's GPU model runner, with its workspaces and our check after loading."""

from functools import partial
from unittest.mock import patch

import pytest

from tests.vllm.cuda.worker import start

pytestmark = [pytest.mark.engine, pytest.mark.slow]


def rooms_of_masked_calls(folder):
    from qmoe_plugin.vllm import batched, experts
    from tests.vllm.test_all_to_all import ROOM, exchange_for

    with (
        patch.object(experts, "maybe_make_prepare_finalize", partial(exchange_for, "low latency")),
        patch.object(batched, "masked_moe", wraps=batched.masked_moe) as calls,
    ):
        start(folder)
    return {call.args[0].shape[1] for call in calls.call_args_list}, ROOM


def test_the_profile_run_goes_through_masked_matmuls(on_gpu, small):
    found, room = on_gpu(rooms_of_masked_calls, small("Qwen3MoeForCausalLM"))
    assert found == {room}
