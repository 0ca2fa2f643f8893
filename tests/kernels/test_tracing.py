"""An engine traces a layer once and drops the guards, so one graph must serve every token count."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qmoe_kernels import embedding, fused_moe, grouped_matmul, matmul, quantize
from tests.kernels.oracle import assert_near, moe, real, routing


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "qmoe":
            self.seen[func] = args
        return func(*args, **kwargs or {})


@pytest.fixture
def weights():
    return quantize(torch.randn(2, 32, 64) / 8, "int4-g32"), quantize(torch.randn(2, 64, 16) / 4, "nvfp4")


def test_opcheck(target, weights):
    x = torch.randn(3, 64)
    with Calls() as calls:
        target(matmul, x, weights[0][0], torch.randn(32))
        target(grouped_matmul, x, weights[0], torch.tensor([0, 1, 3]))
        target(fused_moe, x, *weights, *routing(3, 2, 2))
        target(embedding, torch.tensor([1, 5]), weights[0][0])
    assert len(calls.seen) == 4
    for op, args in calls.seen.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("split", [False, True], ids=["fused", "staged"])
def test_a_graph_traced_at_512_tokens_serves_1_and_7(target, weights, split):
    square = quantize(torch.randn(64, 64) / 8, "mxfp8")
    parts = (
        [quantize(half, "int4-g32") for half in weights[0].dequantize().chunk(2, 1)]
        if split
        else [weights[0]]
    )
    linear, down, *gate_up = (target.pack(weight) for weight in (square, weights[1], *parts))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    layer = torch.compile(
        lambda x, index, shares: fused_moe(matmul(x, linear), gate_up, down, index, shares),
        fullgraph=True,
        backend=backend,
    )
    for tokens in (512, 1, 7):
        inputs = [tensor.to(target.device) for tensor in (torch.randn(tokens, 64), *routing(tokens, 2, 2))]
        for tensor in inputs:
            torch._dynamo.decorators.mark_unbacked(tensor, 0, shape_id="tokens")
        expected = moe(
            real(inputs[0]) @ real(square).T, torch.cat([*map(real, parts)], 1), weights[1], *inputs[1:]
        )
        assert_near(layer(*inputs), expected)
    assert len(graphs) == 1
