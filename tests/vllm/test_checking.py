"""A wrong kernel stops vLLM's load. `tests/gpu/test_check.py` has the other front ends."""

from concurrent.futures import ProcessPoolExecutor

import pytest

from qmoe_kernels.backends import load_backend
from tests.conftest import HAS_GPU
from tests.vllm.engine import PROCESSES
from tests.vllm.test_loading import load_model, nothing

pytestmark = pytest.mark.engine


def load_with_wrong(op, folder):
    backend = load_backend("triton" if HAS_GPU else "cpu")
    sound = getattr(backend, op)
    setattr(backend, op, lambda *arguments: sound(*arguments) * 1.1)
    load_model(folder, nothing, {})


@pytest.mark.parametrize("op", ["matmul", "fused_moe"])
def test_a_wrong_kernel_stops_the_load(op, tiny):
    with ProcessPoolExecutor(1, PROCESSES) as pool, pytest.raises(ValueError, match=f"{op} .* disagrees"):
        pool.submit(load_with_wrong, op, tiny("qwen3_moe", "mxfp8")).result()
