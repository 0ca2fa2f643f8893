"""What only a real GPU can show."""

import shutil

import pytest
import torch

from qmoe_kernels import embedding, fused_moe, matmul, pack
from qmoe_kernels.selfcheck.samples import SAMPLES
from tests.kernels.oracle import assert_near, routing

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["int4-g64 x bfloat16", "fp8-block x fp8-block-1x128"])
def layer(request):
    sample = next(sample for sample in SAMPLES if sample.name == request.param)
    weights = [
        pack(sample.weight(shape, torch.device("cuda"))) for shape in ((16, 512, 1024), (16, 1024, 256))
    ]
    return lambda x, index, shares: matmul(fused_moe(x, *weights, index, shares), weights[0][3])


def batch(tokens):
    return [part.cuda() for part in (torch.randn(tokens, 1024).bfloat16(), *routing(tokens, 16, 4))]


@pytest.mark.parametrize("tokens", [1, 40, 700])
def test_a_captured_graph_follows_new_routing_and_repeats_itself(layer, tokens):
    """Capturing also fails on any wait for the host."""
    inputs, graph = batch(tokens), torch.cuda.CUDAGraph()
    layer(*inputs)
    with torch.cuda.graph(graph):
        out = layer(*inputs)
    for _ in range(10):
        for held, fresh in zip(inputs, batch(tokens), strict=True):
            held.copy_(fresh)
        graph.replay()
        assert torch.equal(out, layer(*inputs))


def test_two_streams_share_nothing(layer):
    batches, streams = [batch(8), batch(8)], [torch.cuda.Stream(), torch.cuda.Stream()]
    expected = [layer(*inputs) for inputs in batches]
    torch.cuda.synchronize()
    found = []
    for turn in range(100):
        with torch.cuda.stream(streams[turn % 2]):
            found.append(layer(*batches[turn % 2]))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected[turn % 2]) for turn, out in enumerate(found))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    weight = SAMPLES[0].weight((64, 128), torch.device("cuda:1"))
    assert_near(embedding(torch.tensor([5], device="cuda:1"), weight), weight.dequantize()[5:6])


@pytest.mark.slow
def test_compute_sanitizer_finds_nothing(compiling):

    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not installed")
    # Without torch's caching allocator, each tensor has its own bounds.
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--error-exitcode=1"]
    result = compiling(
        "-m", "pytest", "-q", "tests/gpu/test_targets.py", "tests/ops/test_coded.py", under=command
    )
    assert result.returncode == 0, result.stdout[-4000:]
