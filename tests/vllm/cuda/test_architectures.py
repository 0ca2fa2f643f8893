"""What stock vLLM starts on its CUDA path, qmoe starts too, and with the same weights."""

import pytest

from tests.vllm.cuda.published import PUBLISHED
from tests.vllm.cuda.registry import moe_architectures
from tests.vllm.cuda.sweep import DENSE, PASSES, STOCK_FAILS, VARIANTS, try_architecture, try_published

pytestmark = pytest.mark.engine

COVERING = [
    ("Qwen3MoeForCausalLM", tuple(VARIANTS)),
    ("MiniCPMForCausalLM", ()),  # It keeps its experts in parameters of its own.
    # It fuses projections only where their formats agree.
    pytest.param("NemotronHPuzzleForCausalLM", (), marks=pytest.mark.slow),
    # Its compiled forward pass reads the weights of a list of layers.
    pytest.param("K2HorizonForCausalLM", ("compiled",), marks=pytest.mark.slow),
]
IN_CI = "DeepSeek V3.2", "DeepSeek V4"


@pytest.mark.parametrize(("architecture", "variants"), COVERING)
def test_covering_architectures(on_gpu, architecture, variants):
    outcome = on_gpu(try_architecture, architecture, variants)
    assert outcome.source != "dummy"
    assert (outcome.result, outcome.variants) == (PASSES, dict.fromkeys(variants, PASSES))


@pytest.mark.parametrize(
    "family",
    [pytest.param(family, marks=() if family in IN_CI else pytest.mark.slow) for family in PUBLISHED],
)
def test_published_formats(on_gpu, family):
    assert on_gpu(try_published, family) == PASSES


@pytest.mark.slow
def test_nine_in_ten_of_the_registry(on_gpu):
    results = {name: on_gpu(try_architecture, name).result for name in on_gpu(moe_architectures)}
    tried = {name: result for name, result in results.items() if result not in (STOCK_FAILS, DENSE)}
    failed = {name: result for name, result in tried.items() if result != PASSES}
    assert {architecture for architecture, _ in PUBLISHED.values()} <= tried.keys() - failed.keys()
    assert len(tried) >= 80 and len(failed) <= 0.1 * len(tried), failed
    assert all(result.startswith("QmoeError") for result in failed.values()), failed
