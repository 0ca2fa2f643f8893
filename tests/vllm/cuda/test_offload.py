"""`--cpu-offload-gb` on vLLM's CUDA path. Our launches are only recorded."""

import pytest

from tests.vllm.cuda.process import Failure
from tests.vllm.cuda.worker import start

pytestmark = pytest.mark.engine


def start_offloaded(folder, **flags):
    """The cache's budget, the experts' size, our first launches, and the layers given to vLLM's offloader."""
    from vllm.model_executor.offloader import UVAOffloader

    from qmoe_kernels import selfcheck
    from qmoe_kernels.backends import use_backend
    from qmoe_kernels.triton.launching.launch import assuming, recording
    from qmoe_kernels.triton.launching.target import TARGETS
    from qmoe_plugin.vllm.loading.weights import ModelWeights

    def look(runner):
        cache = ModelWeights.of(runner.get_model()).offload.cache
        size = sum(shelf.experts * shelf.expert_bytes for shelf in cache.shelves)
        return cache.budget, size, {launch.kernel.__name__ for launch in launches}, wrapped

    wrapped, selfcheck._run = [], lambda *_: []
    UVAOffloader.wrap_modules = lambda self, modules: wrapped.extend(type(x).__name__ for x in modules)
    with use_backend("triton"), assuming(TARGETS["sm90"]), recording() as launches:
        return start(folder, look, **flags)


def test_experts_go_first_and_linear_layers_make_up_the_rest(on_gpu, tiny):
    folder = tiny("qwen3_moe", "awq")
    budget, size, kernels, wrapped = on_gpu(start_offloaded, folder, cpu_offload_gb=2**-13, compiled=True)
    assert (budget, wrapped) == (size - 2**17, [])
    assert {"_plan", "_move", "product"} <= kernels
    budget, size, _, wrapped = on_gpu(start_offloaded, folder, cpu_offload_gb=1)
    assert size / 2 < budget < size * 0.6 and set(wrapped) == {"QuantLinear"}


def test_one_budget_only(on_gpu, tiny):
    with pytest.raises(Failure, match="give one of them"):
        both = {"cpu_offload_gb": 1, "additional_config": {"qmoe": {"expert_memory": "1GB"}}}
        on_gpu(start, tiny("qwen3_moe", "awq"), **both)
