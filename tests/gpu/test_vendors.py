"""Vendors' kernels on our packed bytes."""

import pytest
import torch

from qmoe_kernels import quantize, quantize_activations, swizzle_scales
from qmoe_kernels.coded import Coded
from qmoe_kernels.options import Epilogue, Options
from qmoe_kernels.triton import vendor
from qmoe_kernels.triton.launch import INTERPRETED
from tests.kernels.oracle import assert_near, real

DEVICE = "cpu" if INTERPRETED else "cuda"
interpreted = pytest.mark.skipif(not INTERPRETED, reason="pretends to be another device")


def doubled(value, row, column):
    return value * 2 + column


def test_torchs_grouped_matmul_keeps_our_contract():
    x, w, offsets = (
        torch.randn(12, 32).bfloat16(),
        torch.randn(2, 16, 32).bfloat16(),
        torch.tensor([1, 4, 10]),
    )
    options = Options(epilogue_key=Epilogue(doubled).key)
    found = vendor.grouped_matmul(x.to(DEVICE), w.to(DEVICE), offsets.to(DEVICE), options)
    products = real(x) @ real(w).mT * 2 + torch.arange(16)
    assert_near(
        found, torch.nn.functional.pad(torch.cat([products[0, 1:4], products[1, 4:10]]), (0, 0, 1, 2))
    )


@interpreted
def test_cublas_gets_nvfp4_operands_that_torch_accepts(monkeypatch):
    """Torch checks the arguments on its meta device, and float64 stands in for the product."""
    x, w, bias, checked = (
        torch.randn(8, 64),
        quantize(torch.randn(16, 64), "nvfp4"),
        torch.randn(16),
        torch._scaled_mm,
    )
    a, b = quantize_activations(x, "nvfp4"), Coded(w.codes, swizzle_scales(w.scale), w.row_scale)
    left, right = (real(part._replace(row_scale=None).as_tensor(w.scheme, 64)) for part in (a, b))

    def scaled_mm(*operands, out_dtype):
        assert checked(*(part.to("meta") for part in operands), out_dtype=out_dtype).shape == (8, 16)
        return (left @ right.T).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    found = vendor.nvfp4_matmul(a, b, bias, Options(epilogue_key=Epilogue(doubled).key))
    assert_near(found, (real(a.as_tensor(w.scheme, 64)) @ real(w).T + bias) * 2 + torch.arange(16))
