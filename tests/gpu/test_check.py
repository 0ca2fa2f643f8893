"""The check after loading passes sound kernels, and fails those that are slightly or only sometimes wrong."""

import itertools

import pytest
import torch
from torch import nn

from qmoe_kernels import QmoeError, pack, selfcheck
from qmoe_kernels.backends import use_backend
from qmoe_kernels.selfcheck import MatmulTrial, MoeTrial
from qmoe_kernels.selfcheck.samples import SAMPLES
from qmoe_kernels.triton.launching.launch import INTERPRETED
from qmoe_kernels.triton.loop import kernel
from qmoe_kernels.triton.loop.plans import Tiling
from qmoe_kernels.triton.ops import linear, moe
from qmoe_kernels.triton.tuning.choices import trying
from qmoe_layers import QuantLinear, weight

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
FORMATS = {sample.name: sample for sample in SAMPLES}
QUICK = "int4-g64 x bfloat16", "fp8-block x fp8-block-1x128"
each_format = pytest.mark.parametrize("name", [*QUICK, "nvfp4 x nvfp4"])
each_op = pytest.mark.parametrize("op", ["matmul", "fused_moe"])


def trial(op, name, width=128):
    shapes = [(64, width)] if op == "matmul" else [(2, 128, width), (2, width, 64)]
    *first, last = (pack(FORMATS[name].weight(shape, DEVICE), "triton", True) for shape in shapes)
    return MoeTrial(first, last, 2, torch.bfloat16) if first else MatmulTrial(last, torch.bfloat16)


def spoil(monkeypatch, change):
    """Changes the result of each launch of the main loop that ends a product."""

    def spoiled(plan, x, w, out, *rest, sound=linear.run):
        sound(plan, x, w, out, *rest)
        if plan.gate is None:
            change(out.data)

    monkeypatch.setattr(linear, "run", spoiled)
    monkeypatch.setattr(moe, "run", spoiled)


@pytest.mark.skipif(not INTERPRETED, reason="replaces code that only the interpreter runs as Python")
@each_op
@pytest.mark.parametrize("name", QUICK)
def test_one_dropped_step_of_56(op, name, monkeypatch):
    made, span = trial(op, name, 7168), kernel._span
    made.repeats, tiling = 1, Tiling(32, 128, coded=bool(made.weights[0].spec.quantize_activations))

    def shortened(x, plan):
        start, count = span(x, plan)
        return start, count - (count == 56)

    with trying(
        tiling if op == "matmul" else moe.LayerTiling("single", tiling, tiling._replace(channels=2048))
    ):
        made.verify(1)
        monkeypatch.setattr(kernel, "_span", shortened)
        with pytest.raises(QmoeError, match="disagrees with the reference"):
            made.verify(1)


@each_op
@each_format
def test_a_result_times_1_1(op, name, monkeypatch):
    made = trial(op, name)
    made.verify(3)
    spoil(monkeypatch, lambda out: out.mul_(1.1))
    with pytest.raises(QmoeError, match="disagrees with the reference"):
        made.verify(3)


@each_op
@each_format
def test_a_result_that_differs_a_little_in_one_repeat(op, name, monkeypatch):
    calls = itertools.count()
    spoil(monkeypatch, lambda out: out.mul_(1.01 if next(calls) == 3 else 1))
    with pytest.raises(QmoeError, match="differ between repeats"):
        trial(op, name).verify(3)


@pytest.mark.parametrize("value", [0.0, 1e3, float("nan")])
def test_one_wrong_row_in_a_large_batch(value):
    expected = torch.randn(7, 512)
    found = expected.repeat(600, 1)
    found[4000, : 512 if value == 0 else 1] = value
    assert selfcheck.bounds.wrong_rows(found, expected).nonzero().tolist() == [[4000]]


@pytest.fixture
def wrong_kernels(monkeypatch):
    monkeypatch.setattr(selfcheck, "_checked", set())
    monkeypatch.setattr(weight, "_uses", set())
    spoil(monkeypatch, lambda out: out.mul_(1.1))
    with use_backend("triton"):
        yield pytest.raises(QmoeError, match=r"disagrees with the reference .* no other kernel passes")


def test_a_layer_checks_at_its_first_call(wrong_kernels):
    layer = QuantLinear(64, 32, device=DEVICE)
    with wrong_kernels:
        layer(torch.randn(1, 64, device=DEVICE))


def test_from_pretrained_checks(wrong_kernels, tiny):
    from qmoe_plugin import from_pretrained

    with wrong_kernels:
        from_pretrained(tiny("qwen3_moe", "mxfp8"), device=DEVICE)


def test_quantize_model_checks_before_it_changes_the_model(wrong_kernels):
    from qmoe_plugin import quantize_model

    model = nn.Sequential(nn.Linear(64, 32, device=DEVICE))
    with wrong_kernels:
        quantize_model(model, "int4-g64")
    assert type(model[0]) is nn.Linear
