"""`QuantizedTensor`: its bit stream, its checks, and exact cutting and joining."""

import random

import pytest
import torch

from qmoe_kernels import QmoeError, QuantizedTensor, get_scheme, matmul, quantize
from qmoe_kernels.codes import pack_bits, unpack_bits
from qmoe_kernels.schemes import Shift, affine
from qmoe_kernels.shards import from_grouped_columns, join_rows, stack, take_columns, take_rows
from tests.kernels.oracle import assert_near, real

SCHEMES = ["fp8-tensor", "fp8-block", "mxfp4", "nvfp4", "int3-g64", "int6-g128-zp", affine(5, 0), "float"]


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_a_row_is_one_little_endian_integer(bits):
    codes = torch.randint(2**bits, (37,), dtype=torch.uint8)
    number = sum(code << bits * position for position, code in enumerate(codes.tolist()))
    stream = pack_bits(codes, bits)
    assert bytes(stream.tolist()) == number.to_bytes((37 * bits + 7) // 8, "little")
    assert torch.equal(unpack_bits(stream, bits, 37), codes)


def test_the_formula():
    codes, ones = torch.tensor([[0x21] * 16], dtype=torch.uint8), torch.ones(1, 1)
    pattern = torch.tensor([[1.0, 2.0] * 16])
    for name, fields, expected in [
        ("int4-g32", {"offset": ones * 5}, pattern * 3 + 5),
        ("int4-g32-sym", {}, (pattern - 8) * 3),
        ("int4-g32-zp", {"zero": ones.byte() * 6, "row_scale": ones[0] / 2}, (pattern - 6) * 3 / 2),
    ]:
        assert torch.equal(
            QuantizedTensor(get_scheme(name), (1, 32), codes, ones * 3, **fields).dequantize(), expected
        )


def test_size():
    assert quantize(torch.randn(64, 128).bfloat16(), "int4-g64").nbytes * 8 == 4.5 * 64 * 128


def test_bad_input_names_its_cause():
    weight = torch.randn(2, 4, 64)
    with pytest.raises(QmoeError, match="unknown scheme 'int7-g64'"):
        quantize(weight, "int7-g64")
    with pytest.raises(QmoeError, match=r"\[\.\.\., N, K\], found \[64\]"):
        quantize(weight[0, 0], "mxfp4")
    good = quantize(weight, "mxfp4")
    with pytest.raises(
        QmoeError, match=r"`scale` to be torch.uint8 \[2, 4, 2\], found torch.uint8 \[2, 2, 4\]"
    ):
        QuantizedTensor(good.scheme, good.shape, good.codes, good.scale.mT)
    weight[1, 2, 3] = torch.nan
    with pytest.raises(QmoeError, match=r"NaN at index \[1, 2, 3\]"):
        quantize(weight, "mxfp4")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_cut_and_join_is_exact(scheme):
    weight, rng = quantize(torch.randn(2, 300, 272), scheme), random.Random(0)
    values = weight.dequantize()
    for step in (1, 1, 8, 16, 64):
        rows, columns = (range(*sorted(rng.sample(range(0, size + 1, step), 2))) for size in (300, 272))
        part = take_columns(take_rows(weight, rows), columns)
        assert torch.equal(part.dequantize(), values[:, rows][..., columns])
        (joined,) = join_rows([take_rows(weight, rows), weight])
        assert torch.equal(joined.dequantize(), torch.cat([values[:, rows], values], 1))
    order = torch.randperm(300)
    assert torch.equal(take_rows(weight, order).dequantize(), values[:, order])
    assert torch.equal(stack([weight[1], weight[0]]).dequantize(), values.flip(0))


@pytest.mark.parametrize("columns", [range(128), range(64, 128), range(5, 50)])
def test_act_order_weights_run_and_split(target, columns):
    codes, groups, scale = (
        torch.randint(16, (9, 128), dtype=torch.uint8),
        torch.randperm(128) // 32,
        torch.rand(9, 4),
    )
    weight = take_columns(
        from_grouped_columns(affine(4, 32, Shift.SYMMETRIC), codes, groups, scale=scale), columns
    )
    expected, x = ((codes.double() - 8) * scale[:, groups])[:, columns], torch.randn(3, len(columns))
    assert torch.equal(real(weight), expected)
    assert_near(target(matmul, x, weight), real(x) @ expected.T)
