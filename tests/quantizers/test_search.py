"""The scale search and error feedback."""

import pytest
import torch

from qmoe_kernels import SCHEMES, QmoeError, quantize
from qmoe_kernels.quantizers import InputMoments, guess_importance, quantize_together
from qmoe_kernels.schemes import get_scheme

KINDS = ["int2-g32", "int4-g64", "int8-g128", "int3-g32-sym", "int4-g128-zp", "nvfp4", "mxfp4", "mxfp8"]
KINDS += ["fp8-block", "fp8-channel", "fp8-tensor"]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def squared_error(weight, quantized):
    return (quantized.dequantize(torch.float64) - weight.double()).square()


def correlated_inputs(width):
    return randn(2000, width, seed=1) @ (
        randn(width, width, seed=2) * torch.logspace(-1.5, 0, width)[:, None]
    )


@pytest.mark.parametrize("name", SCHEMES)
def test_no_block_is_worse_than_plain_rounding(name):
    weight, costs = randn(16, 256).pow(3).bfloat16(), randn(256, seed=1).exp()
    weight[0], weight[1] = 0.3, weight[1].abs()
    size = SCHEMES[name].block_k or 256
    plain, searched = (
        (squared_error(weight, quantize(weight, name, importance=importance)) * costs).view(-1, size).sum(-1)
        for importance in (None, costs)
    )
    assert (searched <= plain * 1.001).all()


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    ("name", "ratio"),
    [("int2-g64", 0.7), ("int4-g64", 0.83), ("int4-g128-sym", 0.87), ("int4-g32-zp", 0.92), ("nvfp4", 0.78)],
)
def test_search_lowers_the_error(name, ratio):
    weight = randn(64, 512).bfloat16()
    searched, plain = (squared_error(weight, quantize(weight, name, search=on)).sum() for on in (True, False))
    assert searched < ratio * plain


def test_search_comes_close_to_an_exhaustive_one():
    weight = randn(32, 64)
    values = weight.double()[:, None]
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    below, above = torch.cartesian_prod(*[torch.linspace(-0.05, 0.15, 60)] * 2).T[..., None]
    offset, scale = low + below * (high - low), (high - low) * (1 - below - above) / 15
    rounded = ((values - offset) / scale).round().clamp(0, 15) * scale + offset
    best = (rounded - values).square().sum(-1).amin(-1).sum()
    assert squared_error(weight, quantize(weight, "int4-g64", search=True)).sum() < 1.03 * best


@pytest.mark.usefixtures("backend")
def test_importance_protects_the_columns_that_matter():
    weight, costs = randn(64, 128), torch.ones(128)
    costs[::32] = 1000
    weighted = squared_error(weight, quantize(weight, "int4-g64", importance=costs))
    even = squared_error(weight, quantize(weight, "int4-g64", search=True))
    assert weighted[:, ::32].sum() < 0.2 * even[:, ::32].sum()


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("name", KINDS)
def test_feedback_lowers_the_error_of_the_output(name):
    weight, inputs = randn(70, 200).bfloat16(), correlated_inputs(200)
    fed = quantize(weight, name, inputs=InputMoments(inputs.T @ inputs))
    errors = [(inputs @ (q.dequantize() - weight).T).square().sum() for q in (fed, quantize(weight, name))]
    assert errors[0] < 0.5 * errors[1]
    assert fed.columns is None


@pytest.mark.usefixtures("backend")
def test_feedback_is_gptq():
    """Against the published algorithm in float64, which updates the inverse after every column."""
    weight, inputs = randn(8, 64), correlated_inputs(64)
    moments = inputs.T @ inputs
    found = quantize(weight, "int3-g32", inputs=InputMoments(moments))
    energy = moments.diagonal()
    order = sorted(range(64), key=lambda k: (-energy[k // 32 * 32 :][:32].max(), -energy[k]))
    inverse, expected = (moments + 0.01 * energy.mean() * torch.eye(64)).double().inverse(), weight.double()
    for k in order:
        scale, offset = found.scale[:, k // 32].double(), found.offset[:, k // 32].double()
        miss = expected[:, k] - (((expected[:, k] - offset) / scale).round().clamp(0, 7) * scale + offset)
        expected -= miss[:, None] * inverse[k] / inverse[k, k]
        inverse = inverse - inverse[:, k, None] * inverse[k] / inverse[k, k]
    torch.testing.assert_close(found.dequantize(torch.float64), expected, atol=1e-5, rtol=0)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("name", KINDS)
def test_matrices_that_are_rounded_together_come_out_as_they_do_alone(name):
    weights, inputs = randn(3, 70, 200).bfloat16(), correlated_inputs(200)
    moments = [InputMoments(x.T @ x) for x in (inputs, inputs.flip(1), inputs.roll(70, 1))]
    together = quantize_together(list(weights), get_scheme(name), moments, torch.bfloat16, [None] * 3)
    for found, weight, own in zip(together, weights, moments, strict=True):
        alone = quantize(weight, name, inputs=own, scale_dtype=torch.bfloat16)
        assert torch.equal(found.dequantize(), alone.dequantize())


def test_inputs_that_were_all_zero_give_the_unweighted_search():
    weight = randn(8, 128)
    fed = quantize(weight, "int4-g64", inputs=InputMoments(torch.zeros(128, 128)))
    torch.testing.assert_close(fed.dequantize(), quantize(weight, "int4-g64", search=True).dequantize())


@pytest.mark.parametrize("importance", [torch.ones(63), -torch.ones(64), torch.full((64,), torch.nan)])
def test_bad_importance_is_refused(importance):
    with pytest.raises(QmoeError, match="importance must be 64 finite values"):
        quantize(randn(4, 64), "int4-g64", importance=importance)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", KINDS)
def test_a_gpu_quantizes_as_well_as_the_cpu(name):
    weight, inputs = randn(256, 256).bfloat16(), correlated_inputs(256)

    def error(device):
        fed = quantize(weight.to(device), name, inputs=InputMoments((inputs.T @ inputs).to(device)))
        return float((inputs @ (fed.dequantize().cpu() - weight).T).square().sum())

    assert error("cuda") == pytest.approx(error("cpu"), rel=0.05)


def test_columns_of_unusual_size_are_guessed_to_matter():
    weight = randn(512, 64)
    weight[:, :3] *= torch.tensor([0.0, 0.25, 4.0])
    guess = guess_importance(weight)
    assert guess[:3].min() > 20 and guess[3:].max() < 1.1 and guess.isfinite().all()
    assert guess_importance(torch.zeros(64, 8)).tolist() == guess_importance(randn(2, 8)).tolist() == [1] * 8
