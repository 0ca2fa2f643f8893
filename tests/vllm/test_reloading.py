"""A reload is refused with nothing changed, or succeeds, or leaves an engine that gives only errors."""

import json
import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.utils.network_utils import get_open_port

from tests.tiny import write_tiny
from tests.vllm.engine import PROCESSES, with_engines

pytestmark = pytest.mark.engine

FIRST, LAST = "model.layers.0.", "model.layers.1."
PROMPT = list(range(5, 45))  # Longer than a block of the prefix cache.


def narrower_scales(module):
    def change(tensors, config):
        tensors[f"{module}.weight_scale_inv"] = tensors[f"{module}.weight_scale_inv"].bfloat16()

    return change


def in_float(module):
    def change(tensors, config):
        del tensors[f"{module}.weight_scale_inv"]
        tensors[f"{module}.weight"] = tensors[f"{module}.weight"].bfloat16() / 1000

    return change


def nan_in(module):
    return lambda tensors, config: tensors[f"{module}.weight"].view(torch.uint8)[3, 3].fill_(0x7F)


REFUSED = {
    r"no tensor for model\.layers\.1\.input_layernorm": lambda t, _: t.pop(LAST + "input_layernorm.weight"),
    r"model\.norm\.weight of shape \[5\]": lambda t, _: t.update({"model.norm.weight": torch.ones(5)}),
    r"1\.self_attn\.o_proj: the new weights are float": in_float(LAST + "self_attn.o_proj"),
    r"1\.self_attn\.qkv_proj: the new .*bfloat16 scales": narrower_scales(LAST + "self_attn.k_proj"),
    r"1\.mlp\.experts\.3\.up_proj: the new .*bfloat16 scales": narrower_scales(
        LAST + "mlp.experts.3.up_proj"
    ),
    r"`num_experts_per_tok` 1": lambda _, config: config.update(num_experts_per_tok=1),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The running checkpoint, and ones whose norms and linear layers all differ from it."""
    running = write_tiny(tmp_path_factory.mktemp("running"), "qwen3_moe", "fp8-block")

    def changed(change):
        folder = shutil.copytree(running, tmp_path_factory.mktemp("new"), dirs_exist_ok=True)
        tensors = load_file(folder / "model.safetensors")
        tensors |= {name: x * 1.5 for name, x in tensors.items() if "norm" in name or "scale_inv" in name}
        config = json.loads((folder / "config.json").read_text()) | {"use_cache": False}
        change(tensors, config)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return {message: changed(change) for message, change in REFUSED.items()} | {
        "running": running,
        "good": changed(lambda *_: None),
        "nan": changed(nan_in(FIRST + "mlp.experts.3.down_proj")),
    }


def answer(llm):
    """Tokens and their logprobs, over enough steps for the host platform to replay some."""
    from vllm import SamplingParams

    options = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, options, use_tqdm=False)[0].outputs
    return output.finish_reason, [entry.logprob for step in output.logprobs or () for entry in step.values()]


def reload(llm, folder=None):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder and str(folder)})


def assert_only_errors(llm):
    from vllm.platforms import current_platform

    # Without the host platform's early check, the request reaches the scheduler as it does in a server.
    with patch.object(type(current_platform), "validate_request"):
        assert answer(llm) == answer(llm) == ("error", [])


def life_cycle(folders, llm):
    answer(llm)
    before = answer(llm)
    assert len(before[1]) == 8
    for message in REFUSED:
        with pytest.raises(Exception, match=message):
            reload(llm, folders[message])
        assert answer(llm) == before

    with pytest.raises(Exception, match=r"experts\.3\.down_proj.*NaN"):
        reload(llm, folders["nan"])
    assert_only_errors(llm)
    with pytest.raises(Exception, match="no tensor"):
        reload(llm, folders[next(iter(REFUSED))])
    assert_only_errors(llm)
    reload(llm)
    answer(llm)
    assert answer(llm) == before

    reload(llm, folders["good"])
    replaced = answer(llm)
    assert replaced != before
    llm.sleep(level=2)
    llm.wake_up()
    assert_only_errors(llm)
    reload(llm)
    # Sleep empties the prefix cache, so the earlier answer owed nothing to the old weights' cache.
    assert answer(llm) == replaced


@pytest.mark.parametrize(
    ("split", "own_process"),
    [
        ({}, "0"),
        ({"pipeline_parallel_size": 2}, "1"),
        pytest.param(
            {"tensor_parallel_size": 2, "enable_expert_parallel": True}, "1", marks=pytest.mark.slow
        ),
    ],
    ids=["one rank", "pipeline", "expert"],
)
def test_life_cycle(folders, split, own_process):
    run = partial(life_cycle, folders), {"VLLM_ENABLE_V1_MULTIPROCESSING": own_process}
    with_engines(folders["running"], [run], enable_sleep_mode=True, enable_prefix_caching=True, **split)


def one_replica_fails(folders, turns, rank, llm):
    """Only rank 1 holds the damaged expert."""
    before = answer(llm)
    for recovers in (True, False):
        turns.wait()
        if rank == 1:
            with pytest.raises(Exception, match="NaN"):
                reload(llm, folders["nan"])
        else:
            reload(llm, folders["nan"])
        turns.wait()
        if recovers:
            reload(llm, folders["running"])
            turns.wait()
            assert answer(llm) == before
    if rank == 0:
        with pytest.raises(Exception, match="weights are incomplete"):
            llm.apply_model(compute_logits)
    turns.wait()


def compute_logits(model):
    model.compute_logits(torch.ones(1, model.config.hidden_size, dtype=torch.bfloat16))


@pytest.mark.slow
def test_a_data_parallel_rank_does_not_use_the_experts_of_a_failed_one(folders):
    group = {
        "VLLM_DP_SIZE": "2",
        "VLLM_DP_MASTER_IP": "127.0.0.1",
        "VLLM_DP_MASTER_PORT": str(get_open_port()),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    }
    with PROCESSES.Manager() as manager:
        turns = manager.Barrier(2, timeout=300)
        runs = [
            (
                partial(one_replica_fails, folders, turns, rank),
                group | {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank)},
            )
            for rank in range(2)
        ]
        with_engines(folders["running"], runs, enable_expert_parallel=True)
