"""Tensor and expert parallel shares of a layer add up to the whole, wherever the split falls."""

from dataclasses import dataclass

import pytest
import torch

from qmoe_kernels import QuantizedTensor, get_scheme, quantize
from qmoe_kernels.schemes import Shift, affine
from qmoe_kernels.shards import from_grouped_columns, take_columns, take_rows
from qmoe_plugin.checkpoint.stored import StoredExperts, StoredProjection
from qmoe_plugin.loading.builder import Builder
from tests.kernels.oracle import assert_near, moe, real, routing

EXPERTS, HIDDEN = 4, 128


@dataclass
class Matrix:
    name: str
    weight: QuantizedTensor
    elements_read: int = 0

    def __post_init__(self):
        self.shape, self.scheme, self.act_order = (
            self.weight.shape,
            self.weight.scheme,
            self.weight.columns is not None,
        )

    def read(self, rows, columns):
        self.elements_read += len(rows) * len(columns)
        return take_columns(take_rows(self.weight, rows), columns)


@dataclass
class Bias:
    values: torch.Tensor
    name: str = "bias"

    def read(self):
        return self.values


def make(rows, columns, scheme):
    if scheme != "act-order":
        return quantize(torch.randn(rows, columns) / columns**0.5, scheme)
    codes, scale = torch.randint(16, (rows, columns), dtype=torch.uint8), torch.rand(rows, columns // 32) / 32
    return from_grouped_columns(
        affine(4, 32, Shift.SYMMETRIC), codes, torch.randperm(columns) // 32, scale=scale
    )


def stored_experts(intermediate, scheme):
    def projection(name, rows, columns):
        weights = [Matrix(f"{name}.{e}", make(rows, columns, scheme)) for e in range(EXPERTS)]
        return StoredProjection(name, weights, Bias(torch.randn(EXPERTS, rows)))

    inward = intermediate, HIDDEN
    return StoredExperts(
        "experts", projection("gate", *inward), projection("up", *inward), projection("down", *inward[::-1])
    )


def check_shares(stored, shares, requantize=None):
    def values(part):
        weights = (matrix.weight for matrix in part.weights)
        return torch.stack([real(quantize(w.codes, requantize) if requantize else w) for w in weights])

    x, (index, weights) = torch.randn(9, HIDDEN), routing(9, EXPERTS, 2)
    biases = {
        "gate_up_bias": torch.cat([stored.gate.bias.values, stored.up.bias.values], 1),
        "down_bias": stored.down.bias.values,
    }
    gate_up = torch.cat([values(stored.gate), values(stored.up)], 1)
    expected = moe(x, gate_up, values(stored.down), index, weights, **biases)
    assert_near(sum(share(x, index, weights) for share in shares), expected)


BUILDER = Builder(torch.device("cpu"), torch.float32)
CASES = [
    ("fp8-block", 384),
    ("nvfp4", 704),
    ("int3-g64", 200),
    ("fp8-tensor", 72),
    ("act-order", 192),
    ("float", 40),
]


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
@pytest.mark.parametrize(("scheme", "intermediate"), CASES)
def test_tensor_parallel_experts(scheme, intermediate, ranks):
    stored = stored_experts(intermediate, scheme)
    check_shares(stored, [BUILDER.experts(stored, rank=rank, ranks=ranks) for rank in range(ranks)])
    if scheme != "act-order":
        read = {
            matrix.elements_read for part in (stored.gate, stored.up, stored.down) for matrix in part.weights
        }
        assert read == {intermediate * HIDDEN}


@pytest.mark.parametrize("placement", [[[0, 1], [2, 3]], [[0, 2], [1, 3]], [[3], [2], [0, 1], []]])
def test_expert_parallel(placement):
    stored = stored_experts(64, "mxfp4")
    check_shares(stored, [BUILDER.experts(stored, members=members) for members in placement])


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-channel", "fp8-block", "nvfp4", "int4-g64"])
def test_quantizing_on_load_does_not_depend_on_the_split(scheme, ranks):
    stored = stored_experts(320, "float")
    builder = Builder(
        BUILDER.device, BUILDER.dtype, dict.fromkeys(("gate", "up", "down"), get_scheme(scheme))
    )
    check_shares(stored, [builder.experts(stored, rank=rank, ranks=ranks) for rank in range(ranks)], scheme)

    matrix, width = stored.down.weights[0], 320 // ranks
    parts = [
        builder.weight(matrix, columns=range(at, at + width), name="down") for at in range(0, 320, width)
    ]
    assert torch.equal(torch.cat([*map(real, parts)], 1), real(quantize(matrix.weight.codes, scheme)))
