"""LoRA on vLLM's CUDA path. Our layers of experts give real numbers there; vLLM's own kernels give none."""

from functools import partial
from unittest.mock import PropertyMock, patch

import pytest
import torch

from qmoe_kernels.compat import TorchDispatchMode
from tests.kernels import oracle
from tests.tiny import write_tiny
from tests.tiny.adapters import Adapter
from tests.tiny.families import EXPERTS, HIDDEN
from tests.tiny.write import quantized_model
from tests.vllm.cuda.process import Failure
from tests.vllm.cuda.test_features import start_without_reading
from tests.vllm.cuda.worker import start

pytestmark = pytest.mark.engine

FAMILY, DIALECT, LORA = "qwen3_moe", "mlx", {"enable_lora": True, "max_loras": 3}
ADAPTERS = (2, 0, 1, 3, 2)
"""Of each token, where 0 is none. One more token pads the batch, as in a captured graph."""


def inputs():
    torch.manual_seed(0)
    index, shares = oracle.routing(len(ADAPTERS) + 1, EXPERTS, 2)
    return torch.randn(len(index), HIDDEN).bfloat16(), index.int(), shares


class Ops(TorchDispatchMode):
    """Notes our ops, and torch's that would wait on the device. `flag` is on the host."""

    def __init__(self, flag):
        super().__init__()
        self.seen, self.flag = [], flag

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        waits = name in ("item", "_local_scalar_dense", "nonzero", "is_nonzero") and args[0] is not self.flag
        self.seen += [name] * (waits or op.namespace == "qmoe")
        return op(*args, **kwargs or {})


def run_experts(paths, runner):
    """The first layer's results and ops, with adapters and without."""
    from vllm.lora.request import LoRARequest

    requests = {LoRARequest(path, number, path) for number, path in enumerate(paths, 1)}
    layer, results = runner.model.model.layers[0].mlp.experts.routed_experts, []
    (punica,) = runner.model.lora_manager.punica_wrapper_mapping.values()
    x, index, shares = inputs()
    with torch.inference_mode():
        for mapping in ADAPTERS, (0,) * len(ADAPTERS):
            runner._set_active_loras(mapping[-1:], mapping, requests if any(mapping) else set())
            punica.token_mapping_meta.token_lora_mapping[len(mapping) :] = 12345
            with Ops(punica.token_mapping_meta.no_lora_flag_cpu) as ops:
                out = layer.quant_method.apply(layer, x, shares, index, None, None)
            results.append((out.float().numpy(), ops.seen))
    return results


def staged_calls(runner):
    """In steps through the one compiled graph, with and without adapters, as vLLM runs them to capture."""
    calls, adapted = [], runner.model.lora_manager.modules["model.layers.0.mlp.experts.adapters"]
    adapted.experts.register_forward_pre_hook(lambda _, args: calls[-1].append(len(args) > 3))
    with torch.inference_mode():
        for active in 0, 4, 0:
            calls.append([])
            runner._dummy_run(7, skip_attn=True, is_profile=True, num_active_loras=active)
    return calls


def test_experts_follow_each_tokens_adapter_without_waiting(on_gpu, tmp_path):
    model, _ = quantized_model(FAMILY, DIALECT)
    adapters = [Adapter(model, FAMILY, seed) for seed in range(4)]
    changed = adapters[1].linear("q_proj"), adapters[2].stacked(), adapters[3].by_expert()
    paths = [adapter.save(tmp_path / str(number)) for number, adapter in enumerate(changed)]
    base = write_tiny(tmp_path / "base", FAMILY, DIALECT)
    (mixed, mixed_ops), (plain, plain_ops) = on_gpu(start, base, partial(run_experts, paths), **LORA)

    x, index, shares = inputs()
    for token, number in enumerate((*ADAPTERS, 0)):
        experts = adapters[number].model.model.layers[0].mlp.experts
        expected = oracle.moe(x, experts.gate_up_proj, experts.down_proj, index, shares)[token]
        oracle.assert_near(torch.from_numpy(mixed[token]).bfloat16(), expected)
        assert (mixed[token] == plain[token]).all() == (number < 2)
    assert (plain_ops, mixed_ops) == (["fused_moe"], ["fused_moe", *["grouped_matmul"] * 6])


@pytest.mark.slow
@pytest.mark.parametrize("sm", [80, 90])
def test_one_trace_serves_steps_with_and_without_adapters(on_gpu, small, sm):
    flags = LORA | {"compiled": True, "sm": sm, "enable_lora_embedding_modules": True}
    calls = on_gpu(start, small("Qwen3MoeForCausalLM"), staged_calls, **flags)
    assert calls == [[False], [False, True], [False]]


def start_with_sequence_parallel_experts(folder, **flags):
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    with patch.object(FusedMoEConfig, "is_sequence_parallel", PropertyMock(return_value=True)):
        start_without_reading(folder, **flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "cause"), [(None, "does not work with sequence-parallel"), (["o_proj"], "a tensor was read")]
)
def test_an_exchange_that_drops_the_slots_is_refused_before_reading(on_gpu, tmp_path, targets, cause):
    base = write_tiny(tmp_path, FAMILY, DIALECT)
    with pytest.raises(Failure, match=cause):
        on_gpu(start_with_sequence_parallel_experts, base, lora_target_modules=targets, **LORA)
