"""What only a GPU runs, and its portable twin, each against exact arithmetic or torch."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from qmoe_kernels import QuantizedTensor, get_scheme, matmul, pack, quantize
from qmoe_kernels.codes import encode_e2m1, encode_e4m3
from qmoe_kernels.triton.launching.launch import INTERPRETED, device_function, target_of
from qmoe_kernels.triton.primitives import codes, intrinsics
from tests.gpu import ptx

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
TARGET = target_of(DEVICE)

pytestmark = pytest.mark.skipif(not TARGET.capability, reason="the assembly is NVIDIA's")


@pytest.fixture(autouse=True)
def faithful_interpreter(monkeypatch):
    def fma(builder, a, b, c):
        exact = ptx.fused(*(part.data.astype(np.float64) for part in (a, b, c)), 24, -126)
        return TensorHandle(exact.astype(np.float32), c.dtype)

    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", ptx.run)
    monkeypatch.setattr(InterpreterBuilder, "create_fma", fma)


@triton.jit
def elementwise(operands, out, FUNCTION: tl.constexpr, COUNT: tl.constexpr, EXTRA: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(out + at, FUNCTION(*[tl.load(operand + at) for operand in operands], *EXTRA))


def apply(function, dtype, *operands, extra=()):
    out = torch.empty(len(operands[0]), dtype=dtype, device=DEVICE)
    with np.errstate(all="ignore"):
        elementwise[(1,)](tuple(part.to(DEVICE) for part in operands), out, function, len(out), extra)
    return out.cpu()


@pytest.mark.parametrize("function", [intrinsics.fma_assembly, intrinsics.fma_portable])
@pytest.mark.parametrize("kind", ptx.FORMATS)
def test_paired_fma(function, kind):
    dtype, *precision = ptx.FORMATS[kind]
    a, b, c = torch.randn(3, 512).to(dtype)
    a[:256], b[:256] = torch.arange(256, dtype=torch.int16).view(dtype), torch.finfo(dtype).max  # Subnormals.
    exact = ptx.fused(*(part.double().numpy() for part in (a, b, c)), *precision)
    assert apply(function, dtype, a, b, c).tolist() == exact.tolist()


@pytest.mark.parametrize("function", [intrinsics.mask_assembly, intrinsics.mask_portable])
def test_mask(function):
    words = torch.randint(2**32, (256,))
    found = apply(function, torch.uint32, words.to(torch.uint32), extra=(0x81C0F00F, 0xC3000064))
    assert torch.equal(found.long(), words & 0x81C0F00F ^ 0xC3000064)


@device_function
def _uniform_sum(values):
    return values * 0 + intrinsics.uniform_assembly(tl.sum(values, 0))


def test_uniform():
    assert apply(_uniform_sum, torch.int32, torch.arange(256, dtype=torch.int32)).tolist() == [32640] * 256


def test_refined_division_is_the_nearest_quotient():
    values = torch.randn(2048).bfloat16().float()
    values[:4] = torch.tensor([0.0, -0.0, torch.inf, 3e-30])
    divisors = torch.rand(2048).bfloat16().float().add(0.01) / 448
    found = apply(intrinsics.divide_refined, torch.float32, values, divisors)
    assert torch.equal(found.view(torch.int32), (values / divisors).view(torch.int32))


def near_ties():
    """Every bfloat16 but NaN, and its neighbours in float32, and halfway to the next."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    return (
        (bits + torch.tensor([0, 1, 0x8000, 0xFFFF], dtype=torch.int32))
        .view(torch.float32)
        .flatten()
        .nan_to_num()
    )


@pytest.mark.parametrize(
    ("function", "extra", "expected"),
    [
        (intrinsics.convert_portable, (tl.bfloat16,), torch.Tensor.bfloat16),
        (codes.encode_e4m3_portable, (), encode_e4m3),
        (codes.encode_e4m3, (TARGET,), encode_e4m3),
        (codes.encode_e2m1, (TARGET,), encode_e2m1),
    ],
)
def test_rounding_is_torchs(function, extra, expected):
    for values in near_ties().split(2**16 if INTERPRETED else 2**11):
        wanted = expected(values)
        assert torch.equal(apply(function, wanted.dtype, values, extra=extra), wanted)


@pytest.mark.parametrize("assembly", [False, True] if INTERPRETED else [False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name",
    [
        "int2-g32",
        "int3-g64-zp",
        "int4-g32",
        "int4-g128-sym",
        "int5-g64",
        "int6-g64",
        "int8-g64-zp",
        "mxfp4",
        "nvfp4",
        "mxfp8",
    ],
)
def test_each_weight_is_decoded_with_one_rounding(name, dtype, assembly, monkeypatch):
    """An identity matrix reads the decoded weights out of the tensor cores, bit for bit."""
    if assembly:
        twins = {tl.float32: intrinsics.fma_portable}
        monkeypatch.setattr(
            intrinsics, "fma_portable", lambda *abc: twins.get(abc[0].dtype, intrinsics.fma_assembly)(*abc)
        )
        monkeypatch.setattr(intrinsics, "mask_portable", intrinsics.mask_assembly)
    scheme = get_scheme(name)
    fields = quantize((torch.randn(9, 128) * torch.rand(128)).to(dtype), scheme).tensors()
    fields.pop("row_scale", None)
    stream = torch.randint(256, fields["codes"].shape, dtype=torch.uint8)
    fields["codes"] = stream.where(stream & 0x7F != 0x7F, 0) if scheme.bits == 8 else stream
    weight = QuantizedTensor(scheme, (9, 128), **fields)
    found = matmul(torch.eye(128, dtype=dtype, device=DEVICE)[::3], pack(weight.to(DEVICE), "triton"))
    assert torch.equal(found.T.cpu(), weight.dequantize(torch.float64).to(dtype)[:, ::3])
