"""Every tiling that the tuner may try gives the float64 result, and indices out of range are errors."""

from dataclasses import replace

import pytest
import torch

from qmoe_kernels import (
    CLAMPED_SWIGLU,
    Activation,
    QmoeError,
    embedding,
    fused_moe,
    gather_matmul,
    grouped_matmul,
    matmul,
    pack,
    quantize,
)
from qmoe_kernels.protocol.operands import FP8_GROUP, Experts
from qmoe_kernels.triton.launching.launch import INTERPRETED, target_of
from qmoe_kernels.triton.loop.plans import Tiling
from qmoe_kernels.triton.ops.linear import linear_problem
from qmoe_kernels.triton.ops.moe import LayerTiling, moe_problem
from qmoe_kernels.triton.tuning.choices import RANGES, trying
from tests.kernels.oracle import assert_near, moe, real, routing

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
hopper = pytest.mark.skipif(target_of(DEVICE).capability != 90, reason="only sm90 has these tiles")
interpreted = pytest.mark.skipif(not INTERPRETED, reason="a failed assertion ends a GPU's context")


def weight(scheme, *shape):
    values = torch.randn(shape) * torch.linspace(0.2, 2, shape[-2])[:, None] / shape[-1] ** 0.5
    made = quantize(values.bfloat16(), scheme)
    return replace(made, input_scheme=FP8_GROUP) if scheme == "fp8-block" else made


def packed(w):
    return pack(w.to(DEVICE), "triton", True)


def own_candidates(problem):
    return {choice for end in RANGES for choice in problem.candidates(end) if not isinstance(choice, str)}


@pytest.mark.parametrize("scheme", ["int4-g64", "fp8-block"])
def test_linear(scheme):
    w, x, bias = weight(scheme, 144, 400), torch.randn(9, 400).bfloat16(), torch.randn(144)
    rounded = real(x) if w.input_scheme is None else real(quantize(x.float(), w.input_scheme))
    arguments = x.to(DEVICE), packed(w), bias.to(DEVICE)
    choices = own_candidates(linear_problem(arguments[1], x.dtype, arguments[2]))
    assert len(choices) > 8
    for choice in choices:
        with trying(choice):
            assert_near(matmul(*arguments), rounded @ real(w).T + bias)


@pytest.mark.parametrize("scheme", ["int4-g64", "fp8-block"])
def test_experts(scheme):
    """Whatever the tiles, a layer sums in the same order."""
    weights = weight(scheme, 8, 256, 64), weight(scheme, 8, 64, 128)
    x, (index, shares) = torch.randn(2, 64).bfloat16(), routing(2, 8, 2)
    index[1, 0] = -1
    arguments = x.to(DEVICE), *map(packed, weights), index.to(DEVICE), shares.to(DEVICE)
    expected = fused_moe(x, *(pack(w, "reference", True) for w in weights), index, shares)
    choices = own_candidates(moe_problem(Experts(*arguments[1:3], 8), x.dtype, 2))
    assert {choice.routing for choice in choices} == {"single", "scanned", "sorted"}
    for choice in choices:
        with trying(choice):
            assert_near(fused_moe(*arguments), expected)


@hopper
@pytest.mark.parametrize(
    "activation", [CLAMPED_SWIGLU, Activation("relu2", gated=False)], ids=["gated", "plain"]
)
@pytest.mark.parametrize(
    ("scheme", "tile"), [("int4-g64", (128, 256)), ("mxfp4", (64, 128)), ("int8-g64", (64, 128))]
)
def test_persistent_blocks_take_many_tiles(scheme, tile, activation, few_processors):
    projected = 144 * (1 + activation.gated)
    weights = weight(scheme, 3, projected, 144), weight(scheme, 3, 144, 144)
    biases = {"gate_up_bias": torch.randn(3, projected), "down_bias": torch.randn(3, 144)}
    x, (index, shares) = torch.randn(140, 144).bfloat16(), routing(140, 3, 2)
    index[:, 0], index[7] = 2, -1
    tiling = Tiling(*tile, persistent=True)
    with trying(LayerTiling("sorted", tiling, tiling)):
        found = fused_moe(
            *(x.to(DEVICE), *map(packed, weights), index.to(DEVICE), shares.to(DEVICE)),
            activation=activation,
            **{name: bias.to(DEVICE) for name, bias in biases.items()},
        )
    assert_near(found, moe(x, *weights, index, shares, activation, **biases))


@hopper
@pytest.mark.parametrize("intermediate", [256, 144])
def test_quantizing_in_the_epilogue_gives_the_codes_of_a_separate_pass(intermediate, few_processors):
    weights = weight("fp8-block", 2, 2 * intermediate, 400), weight("fp8-block", 2, 400, intermediate)
    x, (index, shares), bias = (
        torch.randn(70, 400).bfloat16(),
        routing(70, 2, 2),
        torch.randn(2, 2 * intermediate),
    )
    arguments = x.to(DEVICE), *map(packed, weights), index.to(DEVICE), shares.to(DEVICE)

    def layer(tiling):
        with trying(LayerTiling("sorted", tiling, tiling)):
            return fused_moe(*arguments, gate_up_bias=bias.to(DEVICE))

    separate = layer(Tiling(64, 128, coded=True))
    assert torch.equal(layer(Tiling(64, 256, coded=True, persistent=True)), separate)
    on_reference = (pack(w, "reference", True) for w in weights)
    assert_near(separate, fused_moe(x, *on_reference, index, shares, gate_up_bias=bias), 0.04)


@hopper
def test_a_persistent_linear_layer(few_processors):
    w, x = weight("fp8-block", 400, 144), torch.randn(130, 144).bfloat16()
    with trying(Tiling(64, 256, coded=True, persistent=True)):
        found = matmul(x.to(DEVICE), packed(w))
    assert_near(found, real(quantize(x.float(), FP8_GROUP)) @ real(w).T)


@interpreted
@pytest.mark.parametrize("bad", [-2, 4, 2**32, 2**32 + 1, -(2**32)])
def test_an_index_out_of_range_is_an_error_on_every_op(bad):
    w, x, ids = packed(weight("int4-g64", 3, 16, 16)), torch.randn(2, 16), torch.tensor([0, bad])
    calls = {
        "a token id": lambda: embedding(ids * 4, w[0]),
        "an expert id": lambda: fused_moe(
            x, w, w, ids[:, None], x[:, :1], activation=Activation(gated=False)
        ),
        "expert id is": lambda: grouped_matmul(x, w, torch.tensor([0, 1, 2]), ids),
        "offsets are": lambda: grouped_matmul(x, w, ids, ids[:1]),
        "id is out": lambda: gather_matmul(x[None], w, None, ids),
        "a left index": lambda: gather_matmul(x[None], w, ids, ids * 0),
    }
    for cause, call in calls.items():
        with pytest.raises(QmoeError, match=cause):
            call()


@interpreted
def test_offsets_must_rise():
    with pytest.raises(QmoeError, match="out of order"):
        grouped_matmul(torch.randn(4, 16), packed(weight("int4-g64", 2, 16, 16)), torch.tensor([0, 3, 2]))


@pytest.mark.parametrize(
    ("scheme", "field", "byte"),
    [
        ("fp8-channel", "codes", 0x7F),
        ("fp8-block", "codes", 0xFF),
        ("mxfp8", "codes", 0x7F),
        ("nvfp4", "scale", 0xFF),
        ("mxfp4", "scale", 0xFF),
    ],
)
def test_a_nan_code_is_refused_when_packed(scheme, field, byte):
    w = weight(scheme, 2, 16, 64)
    getattr(w, field)[1, 3, 1] = byte
    with pytest.raises(QmoeError, match="NaN"):
        packed(w)
