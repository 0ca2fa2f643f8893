"""Copies and arithmetic in C++ have torch's bits, or are left to torch."""

import itertools

import pytest
import torch

from qmoe_kernels.compat import TorchDispatchMode
from qmoe_kernels.cpu.host_ops import row_means
from qmoe_kernels.cpu.small_ops import as_calls
from qmoe_kernels.tensor import FLOAT_DTYPES

COMMON = {
    "sum": lambda a, b: a + b,
    "difference of rows": lambda a, b: a - b[0, 0],
    "product by columns": lambda a, b: a * b[..., :1],
    "quotient": lambda a, b: a / b,
    "scaled": lambda a, b: a * 0.22 / 6.1,
    "in place": lambda a, b: a.clone().mul_(0.37).add_(b).div_(b).sub_(b[:1]),
    "rotated": lambda a, b: torch.cat([-a[..., 150:], a[..., :150]], -1),
    "stacked": lambda a, b: torch.cat([a, b], 1),
    "transposed": lambda a, b: a.transpose(0, 1).contiguous().to(b.dtype),
    "normalized": lambda a, b: (b * torch.rsqrt(a.float().pow(2) + 1e-6)).to(a.dtype),
    "squared": lambda a, b: a**2,
}
ODD = {
    "a number that 16 bits do not hold": lambda a, b: a + 0.1234 - 1001,
    "a tensor of one number": lambda a, b: a * b[0, 0, 0] + b[0, 0, :1] + b[0, 0, 0] / a,
    "alpha": lambda a, b: torch.add(a, b, alpha=3),
    "floor": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "gaps": lambda a, b: a[..., ::2] * b[..., 1::2],
    "columns first": lambda a, b: a.mT.contiguous(),
    "other powers": lambda a, b: a**3 + torch.rsqrt(b),
    "integers": lambda a, b: (a > 0).long() * 2**40 + 1,
    "doubles": lambda a, b: a.double() * 0.1,
    "nothing": lambda a, b: torch.cat([a, b[:0]]) + torch.cat([a.new_empty(0), b]),
    "five axes": lambda a, b: a.view(2, 3, 5, 3, 20).permute(3, 2, 1, 0, 4).contiguous(),
}


class Compared(TorchDispatchMode):
    """Runs each op that has C++ calls a second time, through them. Lists the ops that make no view."""

    def __init__(self):
        super().__init__()
        self.left_to_torch = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        first = args[0].clone() if torch.is_tensor(args[0]) else None
        result = op(*args, **kwargs or {})
        expected, calls = result.clone(), as_calls(op, args, kwargs or {}, result)
        if calls:
            result.copy_(first) if result is args[0] else result.fill_(7)
            for call in calls:
                call()
            torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
        elif not op.is_view:
            self.left_to_torch.append(op)
        return result


@pytest.mark.parametrize("name", COMMON | ODD)
def test_the_same_bits_as_torch(isa, name):
    for dtypes in itertools.product(FLOAT_DTYPES, repeat=2):
        a, b = ((torch.randn(2, 3, 300) * torch.randn(300).exp()).to(dtype) for dtype in dtypes)
        a[1, 1, :4] = torch.tensor([0, -0.0, torch.inf, torch.nan])
        with Compared() as compared:
            (COMMON | ODD)[name](a, b)
        assert name in ODD or not compared.left_to_torch


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_row_means(isa, size):
    x = torch.rand(3, 2, size).transpose(0, 1)
    torch.testing.assert_close(row_means(x).double(), x.double().mean(-1, keepdim=True), rtol=1e-6, atol=0)
