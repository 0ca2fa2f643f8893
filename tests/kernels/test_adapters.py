"""`fused_moe` with adapters gives what the weights with each token's adapter merged give."""

import pytest
import torch

from qmoe_kernels import SWIGLU, Activation, Adapter, Factors, QmoeError, fused_moe, pack, quantize
from qmoe_kernels.selfcheck import AdaptedMoeTrial, MoeTrial, check
from tests.kernels import oracle

EXPERTS, HIDDEN, INNER, SLOTS, RANK = 3, 64, 40, 2, 3
INDEX = torch.tensor([[0, 2], [2, -1], [1, 0], [EXPERTS, 2], [2, 0]])
CHOICES = torch.tensor([1, 0, 1, 1, 0])


def layer(halves, slots=SLOTS, dtype=torch.float32):
    """The weights of gate and up and of down, and the factors of each."""
    shapes = (halves * INNER, HIDDEN), (HIDDEN, INNER)
    weights = [quantize(torch.randn(EXPERTS, *shape) / 8, "int4-g32") for shape in shapes]
    factors = [
        Factors(*(torch.randn(EXPERTS * slots, *shape).div(4).to(dtype) for shape in ((RANK, k), (n, RANK))))
        for n, k in shapes
    ]
    return weights, factors


def merged(weights, factors, slot, slots):
    pairs = zip(weights, factors, strict=True)
    return [oracle.real(weight) + (b.double() @ a.double())[slot::slots] for weight, (a, b) in pairs]


def packed(target, factors, choices=CHOICES):
    return Adapter(*(Factors(*map(target.pack, pair)) for pair in factors), SLOTS, choices.to(target.device))


@pytest.mark.parametrize(
    ("gated", "dtype"),
    [
        (True, torch.bfloat16),
        (False, torch.float32),
        pytest.param(True, torch.float16, marks=pytest.mark.slow),
    ],
)
def test_each_token_gets_its_own_adapter(target, gated, dtype):
    weights, factors = layer(1 + gated, dtype=dtype)
    x, shares = torch.randn(len(INDEX), HIDDEN).to(dtype), torch.rand(INDEX.shape)
    options = {
        "gate_up_bias": torch.randn(EXPERTS, (1 + gated) * INNER),
        "down_bias": torch.randn(EXPERTS, HIDDEN),
    }
    options["weight_on_input"] = not gated
    activation, act = (
        (SWIGLU, oracle.swiglu) if gated else (Activation("relu2", False), lambda v: v.relu() ** 2)
    )
    adapter = packed(target, factors)
    found = target(fused_moe, x, *weights, INDEX, shares, activation=activation, adapter=adapter, **options)
    each = [
        oracle.moe(x, *merged(weights, factors, s, SLOTS), INDEX, shares, act, **options)
        for s in range(SLOTS)
    ]
    oracle.assert_near(found, torch.where(CHOICES[:, None] == 1, each[1], each[0]))


@pytest.mark.slow
def test_a_broken_adapter_spoils_only_its_own_tokens(target):
    weights, factors = layer(2)
    factors[0].a[1::SLOTS] = torch.nan
    x, shares = torch.randn(len(INDEX), HIDDEN), torch.rand(INDEX.shape)
    found = target(fused_moe, x, *weights, INDEX, shares, adapter=packed(target, factors))
    expected = oracle.moe(x, *merged(weights, factors, 0, SLOTS), INDEX, shares)
    oracle.assert_near(found[CHOICES == 0], expected[CHOICES == 0])


def test_gradients_reach_the_factors():
    weights, factors = layer(2, slots=1)
    x, shares, aim = torch.randn(len(INDEX), HIDDEN), torch.rand(INDEX.shape), torch.randn(len(INDEX), HIDDEN)
    leaves = [leaf.requires_grad_() for pair in factors for leaf in pair]
    found = fused_moe(x, *weights, INDEX, shares, adapter=Adapter(*factors))
    expected = oracle.moe(x, *merged(weights, factors, 0, 1), INDEX, shares)
    for ours, theirs in zip(
        *(torch.autograd.grad((y * aim).sum(), leaves) for y in (found, expected)), strict=True
    ):
        oracle.assert_near(ours.flatten(), theirs.flatten())


def test_factors_that_do_not_fit_are_named():
    weights, (gate_up, down) = layer(2)
    arguments = torch.randn(len(INDEX), HIDDEN), *weights, INDEX, torch.rand(INDEX.shape)
    with pytest.raises(QmoeError, match="2 slots needs `choices`"):
        fused_moe(*arguments, adapter=Adapter(gate_up, down, SLOTS))
    with pytest.raises(QmoeError, match=r"the adapter of down needs factors of shapes \[\[6, 3, 40\]"):
        fused_moe(*arguments, adapter=Adapter(gate_up, gate_up, SLOTS, CHOICES))


def test_packed_factors_follow_their_tensors(target):
    """An engine writes new adapters into them."""
    values = torch.zeros(2, RANK, HIDDEN, dtype=torch.bfloat16, device=target.device)
    assert pack(values, target.backend).operands[0].data_ptr() == values.data_ptr()


@pytest.mark.slow
def test_the_check_runs_adapters_and_finds_a_fault(target, monkeypatch):
    if target.backend == "reference":
        pytest.skip("it is what the others are checked against")
    weights, factors = layer(2)
    plain = MoeTrial([target.pack(weights[0])], target.pack(weights[1]), 2, torch.float32, repeats=1)
    trial, terms = AdaptedMoeTrial.of(plain, packed(target, factors), 4), Factors.terms
    check([trial])
    monkeypatch.setattr(
        Factors, "terms", lambda self, *args: terms(self, *args) * (self.a.spec.backend == "reference")
    )
    with pytest.raises(QmoeError, match="disagrees with the reference"):
        trial.verify(3)
