"""vLLM's own DeepEP adapters around our experts. A stand-in for DeepEP's buffer pads with NaN."""

import math
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from qmoe_kernels import QmoeError, quantize
from qmoe_layers import ExpertBank, QuantExperts
from tests.kernels.oracle import assert_near, real, swiglu
from tests.vllm.engine import assert_logits_match, expected_of, logits, with_engine
from tests.vllm.test_parallel import EXPERT, assert_same, slow

pytestmark = pytest.mark.engine

ROOM = 512


class Buffer:
    """Every rank has all the tokens, as under tensor parallelism, and takes those of its own experts."""

    num_max_tokens_per_rank = ROOM
    event = SimpleNamespace(event=None)

    def __init__(self, moe):
        first = moe.ep_rank * moe.num_local_experts
        self.experts = range(first, first + moe.num_local_experts)

    def low_latency_dispatch(self, x, ids, *_, **options):
        pairs = [(ids == expert).nonzero().T for expert in self.experts]
        batches = x.new_full((len(pairs), ROOM, x.shape[1]), math.nan)
        for batch, (tokens, _) in zip(batches, pairs, strict=True):
            batch[: len(tokens)] = x[tokens]
        return batches, torch.tensor([each.shape[1] for each in pairs]).int(), pairs, None, lambda: None

    def low_latency_combine(self, batches, ids, shares, pairs, out, **options):
        out.zero_()
        for batch, (tokens, places) in zip(batches, pairs, strict=True):
            out.index_add_(0, tokens, (batch[: len(tokens)] * shares[tokens, places, None]).to(out.dtype))
        return out, None, lambda: None

    def dispatch(self, x, topk_idx, topk_weights, **options):
        """Expanded: a row for each pair, by expert, and then the padding."""
        pairs = [(topk_idx == expert).nonzero() for expert in self.experts]
        tokens, places = torch.cat(pairs).T
        rows, shares = (
            x.new_full((len(tokens) + 5, x.shape[1]), math.nan),
            torch.full((len(tokens) + 5,), math.nan),
        )
        rows[:-5], shares[:-5] = x[tokens], topk_weights[tokens, places]
        ends = torch.tensor([len(each) for each in pairs]).cumsum(0)
        handle = SimpleNamespace(psum_num_recv_tokens_per_expert=ends, expert_alignment=1, tokens=tokens, x=x)
        return rows, None, shares, handle, self.event

    def combine(self, x, handle, **options):
        return torch.zeros_like(handle.x).index_add_(0, handle.tokens, x[:-5]), None, self.event


def exchange_for(name, moe, *_, **options):
    with patch.dict(sys.modules, deep_ep=MagicMock()):
        from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ll, deepep_v2

    buffer = Buffer(moe)
    if name == "low latency":
        exchange = deepep_ll.DeepEPLLPrepareAndFinalize(buffer, ROOM, 1)
        exchange.SUPPORTED_HIDDEN_SIZES = [moe.hidden_dim]
    else:
        sizes = buffer.experts.start, moe.num_experts, moe.experts_per_token
        exchange = deepep_v2.DeepEPV2PrepareAndFinalize(buffer, 1, 1, *sizes, do_expand=True)
    exchange.output_is_reduced = lambda: False
    return exchange


def switch_to(name, model):
    """The host platform has no all-to-all of its own to ask for. Gives the kinds of trial that passed."""
    from qmoe_kernels.selfcheck import check
    from qmoe_plugin.vllm import experts

    trials = []
    for layer in model.modules():
        if isinstance(method := vars(layer).get("quant_method"), experts.QmoeMoEMethod):
            method.moe_kernel = None
            with patch.object(experts, "maybe_make_prepare_finalize", partial(exchange_for, name)):
                method.process_weights_after_loading(layer)
            trials += method.trials(layer, method.moe.in_dtype)
    check(trials)
    return {trial.op for trial in trials}


def logits_with(names, ids, llm):
    return [(llm.apply_model(partial(switch_to, name))[0], logits(ids, llm)) for name in names]


@pytest.mark.parametrize(
    ("family", "dialect", "split"),
    [
        slow("glm4_moe", "ct-mixed", EXPERT),
        slow("mixtral", "gptq-actorder", EXPERT),
        slow("gpt_oss", "mxfp4", {}),
        slow("llama4", "mlx", {}),
    ],
)
def test_padded_batches_give_the_logits(family, dialect, split, tiny):
    ids, expected = expected_of(tiny(family, dialect))
    check = partial(logits_with, ["low latency"], ids)
    ((ops, found),) = with_engine(tiny(family, dialect), check, dtype="float32", **split)
    assert ops == {"masked_matmul"}
    assert_same(found, expected)


def test_both_formats_in_bfloat16(tiny):
    ids, expected = expected_of(folder := tiny("deepseek_v3", "fp8-block"))
    batched, padded = with_engine(folder, partial(logits_with, ["low latency", "v2"], ids))
    assert (batched[0], padded[0]) == ({"masked_matmul"}, {"fused_moe"})
    assert_logits_match(batched[1], expected)
    assert_logits_match(padded[1], expected)


def test_banks_of_two_formats_and_a_padded_hidden_size():
    from qmoe_plugin.vllm.batched import QmoeBatchedExperts

    schemes = {(3, 5): "int4-g32", (4,): "mxfp8"}
    weights = {
        members: [quantize(torch.randn(len(members), *shape) / 4, scheme) for shape in ((32, 32), (32, 16))]
        for members, scheme in schemes.items()
    }
    experts = object.__new__(QmoeBatchedExperts)
    experts.experts = QuantExperts(
        [ExpertBank(*pair, members=members) for members, pair in weights.items()], 6
    )
    experts.moe_config, experts.num_dispatchers = SimpleNamespace(hidden_dim_unpadded=32), 2
    x, out, counts = torch.randn(3, 4, 40), torch.full((3, 4, 40), math.nan), torch.tensor([2, 4, 1])
    expert_map = torch.tensor([-1, -1, -1, 0, 1, 2], dtype=torch.int32)
    experts.apply(out, x, torch.zeros(2, 2), expert_map, SimpleNamespace(expert_num_tokens=counts))
    for members, (gate_up, down) in weights.items():
        for place, member in enumerate(members):
            rows = member - 3, slice(counts[member - 3]), slice(32)
            assert_near(out[rows], (real(down[place]) @ swiglu(real(gate_up[place]) @ real(x[rows]).T)).T)
    assert not out[..., 32:].any()


def test_passthrough_is_refused_while_the_model_is_built():
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    from qmoe_plugin.vllm.experts import QmoeMoEMethod

    moe = SimpleNamespace(activation=MoEActivation.SILU, swiglu_limit=None, use_passthrough_all2all=True)
    with pytest.raises(QmoeError, match="sends tokens between ranks itself"):
        QmoeMoEMethod(moe).create_weights(None)
