"""Weights that no trained model has are refused, and unusual ones that a model may have are not."""

from functools import partial

import pytest
import torch

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import checkpoint_from_tensors
from tests.checkpoint.folders import assert_same, under, uneven
from tests.checkpoint.test_dialects import BLOCKS, DIVISORS, VARIANTS, changed, fp8_blocks, gptq, modelopt
from tests.tiny import encoders

WEIGHT = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * 0.02


def read(settings, parts, name="mlp.up_proj", **part):
    checkpoint = checkpoint_from_tensors({"quantization_config": settings}, under(name, parts))
    return checkpoint.weights[name].read(**part).dequantize()


def altered(variant, suffix, function):
    settings, encoder, *_ = VARIANTS[variant]
    return settings, changed(encoder, **{suffix: lambda parts: function(parts[suffix])})


@pytest.mark.parametrize(
    ("settings", "encoder"),
    [
        (BLOCKS, partial(encoders.fp8_divisors, block=(128, 128))),
        (BLOCKS | DIVISORS, fp8_blocks),
        altered("ct channel", "weight_scale", torch.ones_like),
        altered("ct nvfp4", "weight_global_scale", torch.reciprocal),
        altered("modelopt nvfp4", "weight_scale_2", torch.ones_like),
        altered("ct mxfp4", "weight_scale", lambda codes: codes + 16),
        altered("gptq symmetric", "scales", torch.reciprocal),
        altered("mlx int4", "biases", lambda offsets: offsets + 100),
        altered("float", "weight", lambda weight: weight * 10_000),
    ],
)
@pytest.mark.parametrize("part", [{}, {"rows": range(32, 64)}, {"columns": range(128, 256)}])
def test_a_wrongly_scaled_projection_is_refused(settings, encoder, part):
    with pytest.raises(QmoeError, match=r"mlp\.up_proj(\.weight)? has .*no trained model"):
        read(settings, encoder(WEIGHT)[0], **part)


def test_one_absurd_scale_is_refused_unless_its_block_is_zero():
    weight = WEIGHT.clone()
    weight[:, :32] = 0
    parts, real = encoders.mx(weight, 8)
    parts["weight_scale"][5, 0] = 200
    assert_same(read(modelopt("MXFP8"), parts, "o_proj"), real)
    parts["weight_scale"][5, 1] = 200
    with pytest.raises(QmoeError, match="o_proj has a weight of size"):
        read(modelopt("MXFP8"), parts, "o_proj")


@pytest.mark.parametrize("bits", [2, 3, 4])
@pytest.mark.parametrize(("version", "label"), [(1, "gptq_v2"), (2, "gptq")])
def test_zero_points_that_are_off_by_one_are_refused(bits, version, label):
    parts, _ = encoders.gptq(uneven(64, 256), bits, version=version)
    with pytest.raises(QmoeError, match="zero points are off by one"):
        read(gptq(bits, 64, False, checkpoint_format=label), parts)


def with_outliers(weight):
    weight = weight.clone()
    weight[:4] *= 10_000
    weight[:, 7] = 3000
    return weight


@pytest.mark.parametrize(
    "variant", ["fp8 block divisors", "ct nvfp4", "ct mxfp4", "mlx int4", "gptq int2", "awq", "float"]
)
@pytest.mark.parametrize(
    ("name", "weight"),
    [
        ("mlp.up_proj", WEIGHT * (torch.arange(256) < 64) * (torch.arange(64) == 0)[:, None]),
        ("mlp.up_proj", WEIGHT * 200),
        ("mlp.up_proj", WEIGHT.abs()),
        ("mlp.up_proj", torch.ones(64, 256)),
        ("mlp.up_proj", with_outliers(WEIGHT)),
        ("mlp.down_proj", WEIGHT * 5000),
    ],
    ids=["pruned", "large", "positive", "ones", "outliers", "large residual"],
)
def test_unusual_weights_load(variant, name, weight):
    settings, encoder, *_ = VARIANTS[variant]
    parts, real = encoder(weight)
    assert_same(read(settings, parts, name), real)


@pytest.mark.parametrize("variant", ["fp8 block", "mlx int4", "gptq int4", "awq", "float"])
def test_a_matrix_of_zero_bytes_loads_as_zeros(variant):
    settings, encoder, *_ = VARIANTS[variant]
    parts = {key: x if key == "g_idx" else torch.zeros_like(x) for key, x in encoder(WEIGHT)[0].items()}
    assert not read(settings, parts).any()
