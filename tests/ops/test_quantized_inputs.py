"""Weights that declare quantized activations, on the back ends that can follow the declaration."""

from dataclasses import replace

import pytest
import torch

from qmoe_kernels import fused_moe, grouped_matmul, matmul, pack, quantize
from qmoe_kernels.protocol.operands import FP8_GROUP
from qmoe_kernels.schemes import FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, NVFP4
from tests.kernels.oracle import assert_near, real, routing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

PAIRS = {
    "fp8-block": ("fp8-block", FP8_GROUP, None),
    "fp8-channel": ("fp8-channel", FP8_CHANNEL, None),
    "fp8-static": ("fp8-tensor", FP8_TENSOR, [0.004, 0.0, 0.02]),
    "mxfp8": ("mxfp8", MXFP8, None),
    "mxfp4": ("mxfp4", MXFP4, None),
    "mxfp4-mxfp8": ("mxfp4", MXFP8, None),
    "nvfp4": ("nvfp4", NVFP4, [0.002, 0.0, 0.0005]),
}


def declared(name, rows, width):
    scheme, inputs, static = PAIRS[name]
    values = torch.randn(3, rows, width) * torch.linspace(0.3, 2, rows)[:, None] / width**0.5
    return replace(quantize(values, scheme), input_scheme=inputs, input_scale=static and torch.tensor(static))


def on_triton(op, *arguments, **keywords):
    moved = [part.to(DEVICE) for part in arguments]
    return op(
        *(pack(part, "triton", True) if hasattr(part, "scheme") else part for part in moved), **keywords
    )


def on_reference(op, *arguments, **keywords):
    return op(
        *(pack(part, "reference", True) if hasattr(part, "scheme") else part for part in arguments),
        **keywords,
    )


@pytest.mark.parametrize("run", [on_reference, on_triton])
@pytest.mark.parametrize("name", ["fp8-block", "fp8-channel", "mxfp4-mxfp8", "nvfp4"])
def test_each_token_is_quantized_on_its_own(run, name):
    """The second expert has no static scale."""
    w, x = declared(name, 24, 160)[1], (torch.randn(4, 160) * 10 ** torch.arange(-2, 2.0)[:, None]).half()
    rounded = torch.cat([real(quantize(row[None], w.input_scheme)) for row in x])
    assert_near(run(matmul, x, w), rounded @ real(w).T)
    assert pack(w.to(DEVICE), "triton", True).spec.quantize_activations


@pytest.mark.parametrize("rows", [5, 100], ids=["as-read", "beforehand"])
@pytest.mark.parametrize("name", PAIRS)
def test_grouped(name, rows):
    x, offsets = torch.randn(rows, 144).half(), torch.tensor([0, 1, 3, rows - 1])
    arguments = (x, declared(name, 24, 144), offsets, torch.tensor([1, 2, 0]), torch.randn(3, 24))
    assert_near(on_triton(grouped_matmul, *arguments), on_reference(grouped_matmul, *arguments))


@pytest.mark.parametrize(("tokens", "weight_on_input"), [(3, False), (3, True), (45, False), (45, True)])
@pytest.mark.parametrize("name", ["fp8-block", "fp8-static", "nvfp4"])
def test_experts(name, tokens, weight_on_input):
    intermediate = 128 if name == "fp8-block" else 40
    index, weights = routing(tokens, 3, 2)
    index[0, 0] = -1
    weights = (declared(name, 2 * intermediate, 64), declared(name, 64, intermediate), index, weights)
    x = torch.randn(tokens, 64).bfloat16()
    found, expected = (
        run(fused_moe, x, *weights, weight_on_input=weight_on_input).cpu()
        for run in (on_triton, on_reference)
    )
    # FP8 tensor cores keep few bits, so now and then a value between the projections takes the next code.
    # That moves it by an eighth at most, and it is one term of many.
    errors = (found - expected).abs().amax(1) / expected.abs().amax(1)
    assert (errors < 0.02).float().mean() >= (0.9 if DEVICE == "cuda" else 1)
    assert errors.max() < 0.125


@pytest.mark.parametrize("name", PAIRS)
def test_packing_loses_nothing(name):
    w = declared(name, 130, 144).to(DEVICE)
    torch.testing.assert_close(pack(w, "triton", True).unpack().tensors(), w.tensors(), rtol=0, atol=0)


def test_a_declaration_with_no_kernel_stays_weight_only():
    w = replace(quantize(torch.randn(8, 64), "int4-g32"), input_scheme=FP8_CHANNEL)
    assert not pack(w.to(DEVICE), "triton", True).spec.quantize_activations
