"""Experts trade places between two real ranks, and the logits stay those of the checkpoint."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.utils.network_utils import get_open_port

from qmoe_kernels import QmoeError, get_scheme, quantize
from qmoe_layers import QuantExperts
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.loading.builder import Builder
from tests.vllm.engine import PROCESSES, expected_of, logits, with_engine, with_engines
from tests.vllm.test_parallel import EXPERT, assert_same, slow

pytestmark = pytest.mark.engine

BALANCED = SimpleNamespace(moe_parallel_config=SimpleNamespace(enable_eplb=True))


def balancing(redundant=0, interval=1000):
    settings = {"num_redundant_experts": redundant, "window_size": interval, "step_interval": interval}
    return {"dtype": "float32", "enable_eplb": True, "eplb_config": settings}


def placement(worker):
    (state,) = worker.model_runner.eplb.state.model_states.values()
    return state.physical_to_logical_map.tolist()


def rebalance(worker):
    with torch.inference_mode():
        worker.model_runner.eplb.state.rearrange()


def before_and_after(ids, llm):
    """The logits and the placement at first, after rebalancing, and after a reload."""
    found = []
    for step in (placement, rebalance, "reload_weights"):
        llm.collective_rpc(step)
        found.append((logits(ids, llm), llm.collective_rpc(placement)[0]))
    return found


def first_rank(places):
    return [set(layer[: len(layer) // 2]) for layer in places]


@pytest.mark.parametrize(
    ("family", "dialect", "redundant"),
    [
        ("qwen3_moe", "ct-nvfp4", 2),
        slow("deepseek_v3", "fp8-block", 0),
        slow("mixtral", "gptq-actorder", 0),
        slow("glm4_moe", "mlx", 2),
    ],
)
def test_rebalancing_leaves_the_logits(family, dialect, redundant, tiny):
    folder = tiny(family, dialect)
    ids, expected = expected_of(folder)
    steps = with_engine(folder, partial(before_and_after, ids), **EXPERT, **balancing(redundant))
    (before, start), (after, moved), (reloaded, kept) = steps
    assert len(start[0]) == len(set(start[0])) + redundant
    assert first_rank(moved) != first_rank(start) and kept == moved
    assert_same(before, expected)
    assert_same(after, expected)
    np.testing.assert_array_equal(reloaded, after)


def while_balancing(ids, ends, finished, llm):
    """Each rank needs the other until both have `finished`."""
    start = llm.collective_rpc(placement)[0]
    found = logits(ids, llm, ends)
    moved = llm.collective_rpc(placement)[0]
    finished.wait(120)
    return found, start, moved


@pytest.mark.slow
def test_data_parallel_ranks_rebalance_by_themselves_while_one_is_idle(tiny):
    """Each prompt takes a step of its own, and the first rank has fewer."""
    folder = tiny("qwen3_moe", "ct-nvfp4")
    ids, expected = expected_of(folder)
    group = {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    group["VLLM_DP_MASTER_PORT"] = str(get_open_port())
    with PROCESSES.Manager() as manager:
        finished = manager.Barrier(2)
        runs = [
            (
                partial(while_balancing, ids, ends, finished),
                group | {"VLLM_DP_RANK": rank, "VLLM_DP_RANK_LOCAL": rank},
            )
            for rank, ends in {"0": range(5), "1": range(5, len(ids))}.items()
        ]
        first, (found, start, moved) = with_engines(
            folder, runs, enable_expert_parallel=True, max_num_seqs=1, **balancing(2, 4)
        )
    assert moved != start
    assert_same(np.concatenate([first[0], found]), expected)


def settings(**options):
    balanced = SimpleNamespace(**{"rebalance": True, "use_async": False} | options)
    return SimpleNamespace(parallel_config=SimpleNamespace(enable_eplb=True, eplb_config=balanced))


def test_layers_of_two_formats_are_refused_from_the_headers_unless_nothing_moves(tiny):
    from qmoe_plugin.vllm.loading.balancing import check_movable

    layer = SimpleNamespace(moe_config=BALANCED)
    first, second = open_checkpoint(tiny("qwen3_moe")).experts.values()
    builder = Builder(torch.device("cpu"), torch.bfloat16, {second.down.name: get_scheme("int4-g64")})
    check_movable([(layer, first), (layer, second)], builder, settings(rebalance=False))
    with pytest.raises(QmoeError, match=r"layers\.0.*down_proj is float and .*layers\.1.* is int4-g64"):
        check_movable([(layer, first), (layer, second)], builder, settings())


def test_a_reload_is_refused_while_experts_may_move_in_the_background():
    from qmoe_plugin.vllm.loading.balancing import check_reloadable

    check_reloadable(settings(use_async=True, rebalance=False))
    with pytest.raises(QmoeError, match="use_async=false"):
        check_reloadable(settings(use_async=True))


def test_a_layout_that_only_one_rank_has_is_refused(monkeypatch):
    """Gate and up are packed as one only where they share their input scales."""
    from qmoe_plugin.vllm.loading import balancing

    def experts(up_scale):
        weight = replace(
            quantize(torch.randn(2, 16, 16), "fp8-tensor"), input_scheme=get_scheme("fp8-tensor")
        )
        gate, up = (replace(weight, input_scale=torch.tensor([1.0, scale])) for scale in (1.0, up_scale))
        return QuantExperts.from_quantized([gate, up], gate)

    def check(theirs):
        def gather(ranks, mine, group):
            ranks[:] = mine, {"layer": balancing.signature_of(theirs)}

        monkeypatch.setattr(balancing.dist, "all_gather_object", gather)
        layer = SimpleNamespace(layer_name="layer", moe_config=BALANCED, quantized=experts(1.0))
        balancing.check_same_layout([layer], settings())

    monkeypatch.setattr(balancing, "get_ep_group", lambda: SimpleNamespace(world_size=2, cpu_group=None))
    check(experts(1.0))
    with pytest.raises(QmoeError, match="layer on rank 1 differs"):
        check(experts(2.0))
