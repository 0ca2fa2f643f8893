"""Norms, rotary embedding, routing and drawing tokens, against float64."""

import pytest
import torch

from qmoe_kernels import QmoeError
from qmoe_kernels.cpu.host_ops import Router, gated_rms_norm, rms_norm, rotate, sample

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@dtypes
@pytest.mark.parametrize("shape", [(0, 8), (1, 1024), (3, 2, 5), (70, 577)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_rms_norm(shape, dtype, weighted, adds):
    x = (torch.randn(*shape, 2) * 300).to(dtype)[..., 0]  # strided, and its squares overflow float16
    residual = torch.randn(shape).to(dtype) if adds else None
    weight = torch.randn(shape[-1]).to(dtype) if weighted else None
    total = (x + residual if adds else x).double()
    expected = total * (total.square().mean(-1, keepdim=True) + 0.1).rsqrt() * (weight if weighted else 1)
    torch.testing.assert_close(rms_norm(x, weight, 0.1, residual), expected.to(dtype))
    assert not adds or torch.equal(residual.double(), total)


@dtypes
def test_a_centered_weight_is_not_rounded_after_adding_one(dtype):
    x, weight = torch.randn(9, 70).to(dtype), (torch.randn(70) / 100).to(dtype)
    expected = x.double() * x.double().square().mean(-1, keepdim=True).rsqrt() * (1 + weight.double())
    error = (rms_norm(x, weight, 0, centered=True) - expected).abs() / expected.abs()
    assert error.max() <= torch.finfo(dtype).eps / 2 + 1e-6


@dtypes
@pytest.mark.parametrize(("size", "weights"), [(128, 128), (5, 15), (96, 288)])
@pytest.mark.parametrize(("gate_first", "silu"), [(True, True), (False, True), (False, False)])
def test_gated_rms_norm(size, weights, gate_first, silu, dtype):
    x, gate = (torch.randn(70, 2, 3, size) * 3).to(dtype).unbind(1)
    weight = torch.randn(weights).to(dtype)
    factor = gate.double().sigmoid() * (gate if silu else 1)
    measured = x * factor if gate_first else x.double()
    expected = x * factor * (measured.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight.view(-1, size)
    torch.testing.assert_close(
        gated_rms_norm(x, gate, weight, size, 0.1, gate_first, silu), expected.to(dtype)
    )
    with pytest.raises(QmoeError, match="cannot normalize"):
        gated_rms_norm(x, gate, weight[1:], size, 0.1, gate_first, silu)


@dtypes
@pytest.mark.parametrize(("size", "width"), [(64, 64), (24, 6), (80, 36)])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_rotate(size, width, interleaved, flat, dtype):
    angles = torch.randn(50, width // 2)
    table, positions = torch.cat([angles.cos(), angles.sin()], 1).to(dtype), torch.randint(50, (200,))
    whole = torch.randn(200, 5, size if flat else size + 3).to(dtype)
    expected = whole.double()
    part = expected[:, 1:4, :width]
    a, b = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.complex(a, b) * torch.complex(*table[positions, None].double().chunk(2, -1))
    a[:], b[:] = turned.real, turned.imag
    x = whole[:, 1:4, :size]
    rotate(x.flatten(1) if flat else x, positions, table, size, interleaved)
    torch.testing.assert_close(whole, expected.to(dtype))


@pytest.mark.parametrize("position", [-1, 4])
def test_a_position_outside_the_rotary_table_is_an_error(position):
    with pytest.raises(QmoeError, match=f"position {position} is outside"):
        rotate(torch.ones(1, 8), torch.tensor([position]), torch.ones(4, 8), 8, False)


def route(router, logits, bias):
    """Each token's weights, spread over all experts."""
    scores = logits.double().sigmoid() if router.sigmoid else logits.double().softmax(-1)
    merits = (scores if bias is None else scores + bias).unflatten(1, (router.groups, -1))
    ranking = merits.amax(-1) if bias is None else merits.topk(2).values.sum(-1)
    rejected = ranking.argsort(descending=True)[:, router.top_groups :]
    merits = merits.scatter(1, rejected[..., None].expand(-1, -1, merits.shape[2]), -torch.inf)
    ids = merits.flatten(1).topk(router.top_k).indices
    weights = torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids))
    return router.scale * weights / (weights.sum(1, keepdim=True) if router.renormalize else 1)


@dtypes
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "router",
    [
        Router(8),
        Router(1, renormalize=False),
        Router(60, sigmoid=True),
        Router(6, sigmoid=True, scale=2.5, groups=10, top_groups=3),
        Router(4, renormalize=False, groups=4, top_groups=2),
    ],
)
def test_routing(router, biased, dtype):
    logits = (torch.rand(40, 60).argsort() / 8 - 4).to(dtype)  # no ties
    bias = torch.randn(60) / 4 if biased else None
    weights, ids = router(logits, bias)
    spread = torch.zeros(40, 60).scatter_add(1, ids.long(), weights)
    torch.testing.assert_close(spread, route(router, logits, bias).float())


@pytest.mark.parametrize("router", [Router(3), Router(3, sigmoid=True, groups=4, top_groups=2)])
def test_a_row_of_nan_gets_distinct_experts(router):
    ids = router(torch.full((1, 8), torch.nan))[1][0].tolist()
    assert len(set(ids) & set(range(8))) == 3


def test_more_experts_than_the_kept_groups_hold_is_an_error():
    with pytest.raises(QmoeError, match="cannot choose among 8 experts"):
        Router(3, groups=4, top_groups=1)(torch.ones(1, 8))


def draw(logits, seeds, positions, greedy=False):
    seeds, positions = torch.broadcast_tensors(torch.as_tensor(seeds), torch.as_tensor(positions))
    return sample(logits.expand(len(seeds), -1), torch.full(seeds.shape, greedy), seeds, positions)


@dtypes
def test_greedy_takes_the_first_maximum(dtype):
    logits = (torch.randint(-40, 0, (50, 101)) / 4).to(dtype)
    assert torch.equal(draw(logits, range(50), 0, greedy=True), logits.argmax(1))


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_softmax(varied):
    logits, draws = torch.randn(45) * 2 - 30, 200_000
    logits[::7] = -torch.inf
    tokens = (
        draw(logits, torch.arange(draws), 3) if varied == "seed" else draw(logits, -5, torch.arange(draws))
    )
    expected = logits.double().softmax(0) * draws
    assert ((tokens.bincount(minlength=45) - expected).abs() <= 4.5 * expected.sqrt()).all()


def test_a_draw_does_not_depend_on_the_batch():
    logits = torch.randn(9, 1000)
    assert draw(logits, range(9), 7)[4] == draw(logits[4], [4], 7)[0]
