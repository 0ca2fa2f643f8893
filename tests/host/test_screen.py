"""A screened head keeps every logit that a draw depends on, with the bits that the whole head gives."""

import pytest
import torch

from qmoe_kernels import QmoeError, matmul, pack, quantize
from qmoe_kernels.cpu.host_ops import sample
from qmoe_kernels.cpu.screen import Screen

VOCABULARY, SCALE = 3001, 1 / 6
KEEPS = torch.tensor([1, 0, 0, 0, 0, 5, 20, 0, 1])
TEMPERATURES = torch.tensor([0, 1, 1, 0.3, 4, 0.7, 1, 0.01, 0])


def uneven(weights, x):
    """Columns of any size, rows of any length, some of them zero, and a large part that all share."""
    gains, shared = torch.randn(x.shape[1]).mul(1.5).exp(), 3 * torch.randn(x.shape[1])
    lengths = torch.randn(len(weights), 1).mul(0.5).exp() * (torch.rand(len(weights), 1) > 0.01)
    return (weights * lengths + shared * weights.std()) * gains, x / gains


def outliers(weights, x):
    x[:, 5] *= 300
    weights[torch.randint(len(weights), (100,)), torch.randint(x.shape[1], (100,))] *= 50
    return weights, x


KINDS = {
    "even": lambda weights, x: (weights, x),
    "uneven": uneven,
    "outliers": outliers,
    "twins": lambda weights, x: (weights[:8].repeat(len(weights) // 8, 1) + weights / 200, x),
    # Rounding to the nearest level would give all of a row's weights the same error.
    "two values": lambda weights, x: (weights.sign() / 20 + 0.01, x.abs()),
}


def head_and_inputs(scheme, dtype, width=200, kind="even"):
    weights, x = KINDS[kind](torch.randn(3072, width) * width**-0.5, 18 * torch.randn(len(KEEPS), width))
    return pack(quantize(weights.to(dtype), scheme)), x.to(dtype)


def screened(head, x, keeps=KEEPS, screen=None):
    screen, seeds = screen or Screen(head, VOCABULARY, SCALE), torch.arange(len(x))
    return screen.of(head, keeps, TEMPERATURES[: len(x)], seeds, seeds + 7)(x)


def assert_same_draws(head, x, logits):
    whole, seeds = matmul(x, head, coarse=True)[:, :VOCABULARY] * SCALE, torch.arange(len(x))
    assert torch.equal(logits, whole.masked_fill(logits == -torch.inf, -torch.inf))
    for row, keep in enumerate(KEEPS.tolist()):
        assert not keep or logits[row][whole[row] >= whole[row].topk(keep).values[-1]].isfinite().all()
    sharp = (values.float() / TEMPERATURES.where(TEMPERATURES > 0, 1)[:, None] for values in (logits, whole))
    assert torch.equal(*(sample(values, KEEPS > 0, seeds, seeds + 7) for values in sharp))


@pytest.mark.parametrize(
    ("scheme", "dtype", "width"),
    [
        ("float", torch.bfloat16, 256),
        ("float", torch.float32, 77),
        ("int8-g64", torch.bfloat16, 200),
        ("int8-g32-sym", torch.float16, 1100),
        ("fp8-block", torch.bfloat16, 130),
    ],
    ids=str,
)
def test_every_scheme(isa, scheme, dtype, width):
    head, x = head_and_inputs(scheme, dtype, width)
    assert_same_draws(head, x, screened(head, x)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_any_weights_and_inputs(isa, kind):
    head, x = head_and_inputs("int8-g64", torch.bfloat16, kind=kind)
    screen = Screen(head, VOCABULARY, SCALE)
    assert_same_draws(head, x, screened(head, x, screen=screen)[0])
    # Kept whole, every logit is held against its estimate.
    assert screened(head, x, KEEPS + VOCABULARY, screen)[0].isfinite().all()


def test_a_clear_winner_takes_one_panel_and_agrees_with_float64(isa):
    head, _ = head_and_inputs("int8-g64", torch.bfloat16)
    weights = head.unpack().dequantize().double()
    x = (60 * weights[[2999]]).bfloat16()
    logits, share = screened(head, x, KEEPS[:1])
    assert share == 32 / VOCABULARY
    expected = (x.double() @ weights.T * SCALE)[:, 2976:VOCABULARY]
    torch.testing.assert_close(logits[:, 2976:].double(), expected, rtol=2**-7, atol=0.01)


def test_a_changed_head_or_a_nan_belies_the_sketch(isa):
    (head, x), (other, _) = (head_and_inputs("int8-g64", torch.bfloat16) for _ in range(2))
    screen = Screen(head, VOCABULARY, SCALE)
    assert screened(other, x, screen=screen) is None
    x[3, 9] = torch.nan
    assert screened(head, x, screen=screen) is None


def test_a_narrow_head_is_refused():
    with pytest.raises(QmoeError, match="cannot screen"):
        Screen(head_and_inputs("int4-g64", torch.bfloat16)[0], VOCABULARY)
